"""What a program does outside any transformation: its draws, its indices, and its loops' time."""

import sys
import threading
import traceback
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from jax_course.doctor import internals
from jax_course.doctor.report import Gap, Remark, fact, finding
from jax_course.doctor.running.history import ENOUGH_CALLS
from jax_course.doctor.running.operations import key_contents, to_numpy
from jax_course.doctor.source import CallSite, sites_of
from jax_course.doctor.watching.watch import Watch

MOST_KEYS = 4_096  # that are remembered
INTERVAL, ENOUGH_SECONDS = 0.01, 0.4  # between samples of the stack, and of uncompiled time


class Draw(NamedTuple):
    key: Any
    shape: tuple[int, ...]
    sites: tuple[CallSite, ...]
    steps: int  # that the program had taken
    in_a_row: int


def note_key(watch: Watch, verb: str, args: list[Any], result: Any, frame: FrameType) -> None:
    """One key gives the same numbers at every step, or is drawn from in two places."""
    draws, cloned = (watch.memory.setdefault(name, {}) for name in ("draws", "cloned"))
    for remembered in (draws, cloned):
        while len(remembered) > MOST_KEYS:
            del remembered[next(iter(remembered))]
    content = b"".join(key_contents(to_numpy(args[0])))
    if verb == "clone" or content in cloned:  # what is split from a clone is one too
        cloned |= dict.fromkeys(key_contents(to_numpy(result)))
        return
    if verb in ("split", "fold_in") or not content:
        return
    sites, last = sites_of(frame), draws.pop(content, None)
    is_alike = last and (last.sites, last.shape) == (sites, result.shape)
    in_a_row = last.in_a_row + 1 if is_alike and watch.steps - last.steps <= 2 else 1
    draws[content] = draw = Draw(args[0], result.shape, sites, watch.steps, in_a_row)
    if draw.in_a_row >= ENOUGH_CALLS:
        evidence = f"`{verb}` is given the same key at each iteration, and gives the same numbers."
        watch.notes.add([finding("key-reuse", evidence, sites)])
    elif last:
        # A run that starts again from the same seed, or a key that is made anew, may be meant.
        at_once = last.key is draw.key and last.steps == draw.steps and last.sites != sites
        where = "on this line" if last.sites[0] == sites[0] else f"at {last.sites[0]}"
        evidence = f"`{verb}` is given a key that was already drawn from {where}."
        watch.notes.add([(finding if at_once else fact)("key-reuse", evidence, sites + last.sites)])


def note_index(watch: Watch, _: str, args: list[Any], result: Any, frame: FrameType) -> None:
    array, indices = args
    indices = [i for i in (indices if type(indices) is tuple else [indices]) if i is not None]
    for index, length in zip(indices, array.shape, strict=False):
        if not isinstance(index, slice):
            if (index := np.asarray(index)).dtype.kind not in "iu":
                return  # after a mask or an ellipsis, the axes are others
            for outside in index[(index >= length) | (index < -length)][:1]:
                evidence = f"It uses index {outside}, on an axis of {length}, and JAX"
                evidence += " uses the nearest end instead."
                watch.notes.add([finding("out-of-bounds", evidence, sites_of(frame))])


def note_gap(watch: Watch, verb: str, args: list[Any], result: Any, frame: FrameType) -> None:
    watch.notes.add([Gap(f"The `{verb}` at {sites_of(frame)[0]}, which is outside jit.")])


@contextmanager
def timing(watch: Watch) -> Generator[None]:
    """Count compilations, and sample the stack to see where the time in Python's loops goes."""
    thread, stop, compiling = threading.get_ident(), threading.Event(), 0
    samples: Counter[tuple[tuple[CallSite, ...], bool]] = Counter()

    def on_compiling(change: int, is_the_last_stage: bool) -> None:
        nonlocal compiling
        if threading.get_ident() == thread:
            compiling += change
            watch.compiles += is_the_last_stage and change < 0

    def sample() -> None:
        while not stop.wait(INTERVAL):
            if not compiling and watch.doing != "doctor":
                top = sys._current_frames()[thread]
                modules = [f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(top)]
                in_jax = any(name.startswith("jax.") and "tree" not in name for name in modules)
                samples[sites_of(top), in_jax and watch.doing in ("", "eager")] += 1

    sampler = threading.Thread(target=sample, name="doctor", daemon=True)
    sampler.start()
    try:
        with internals.listening_to_compilation(on_compiling):
            yield
    finally:
        stop.set()
        sampler.join()
        watch.notes.add(_not_compiled(samples))
        watch.notes.checked["not-compiled"] = None


def _not_compiled(samples: Counter[tuple[tuple[CallSite, ...], bool]]) -> Iterator[Remark]:
    total, slow = 0, Counter[CallSite]()
    for (sites, is_eager), count in samples.items():
        if loop := next(filter(CallSite.is_in_a_loop, sites), None):
            total += count
            slow[loop] += count * is_eager
    if slow.total() > max(total / 2, ENOUGH_SECONDS / INTERVAL):
        evidence = f"{slow.total() / total:.0%} of the time in loops goes on operations that are"
        evidence += " not compiled, and the largest part of it on this line."
        yield fact("not-compiled", evidence, [slow.most_common(1)[0][0]])
