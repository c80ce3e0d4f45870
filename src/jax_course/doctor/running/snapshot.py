"""See what has changed in captured state, and undo it where that can lose no one else's work."""

import signal
import sys
import threading
import traceback
from array import array
from collections import deque
from collections.abc import Callable
from copy import copy
from functools import partial
from itertools import accumulate
from operator import setitem
from types import CellType, FrameType
from typing import Any

import jax
import jax.core
import numpy as np

from jax_course.doctor import internals
from jax_course.doctor.running import captured
from jax_course.doctor.running.captured import MISSING, Attribute, Global, Thing, identity
from jax_course.doctor.user_code import is_users

# Threads of these packages keep a notebook or a test run going, and touch nothing of the user's.
BYSTANDERS = {"ipykernel", "IPython", "execnet", "tqdm", "jax_course"}

MOST_BYTES = 1e8  # of NumPy arrays that are copied, the smallest first


def other_threads() -> dict[int, FrameType]:
    """The innermost frame of each thread but this one."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def is_alone() -> bool:
    """Whether no other thread could be changing the user's objects."""
    for top in other_threads().values():
        frames = [frame for frame, _ in traceback.walk_stack(top)]
        packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
        in_users_code = any(is_users(frame.f_code.co_filename) for frame in frames[:-1])
        if not internals.is_in_an_idle_pool(top) and (in_users_code or not packages & BYSTANDERS):
            return False
    return True


def is_private(thing: Thing) -> bool:
    """Whether no other thread, and no signal handler of the user's, could be changing this."""
    handlers = {str(number): signal.getsignal(number) for number in signal.valid_signals()}
    shared = {identity(each.value) for each in captured.reachable(handlers)}
    return is_alone() and identity(thing.value) not in shared


def _put(mapping: dict, key: Any, value: Any) -> None:
    if value is MISSING:
        del mapping[key]
    else:
        mapping[key] = value


def _put_all(mapping: dict, old: dict) -> None:
    mapping.clear()
    for key, value in old.items():  # a Counter's `update` would add
        mapping[key] = value


def _access(x: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """For a thing that can change: a function that copies its state, and one that puts it back."""
    if isinstance(rng := captured.generator_of(x), np.random.Generator):
        return lambda: rng.bit_generator.state, partial(setattr, rng.bit_generator, "state")
    if isinstance(rng, np.random.RandomState):
        return partial(rng.get_state, legacy=False), rng.set_state
    if rng:
        return rng.getstate, rng.setstate
    if isinstance(x, Global):
        return partial(x.namespace.get, x.name, MISSING), partial(_put, *x)
    if isinstance(x, Attribute):
        put = lambda old: delattr(*x) if old is MISSING else setattr(*x, old)
        return partial(getattr, *x, MISSING), put
    if isinstance(x, CellType):
        return partial(captured.content, x), partial(setattr, x, "cell_contents")
    if captured.is_variable(x):
        return x.get_raw_value, x.set_raw_value
    if isinstance(x, np.ndarray) and x.flags.writeable and x.dtype != object:
        return x.copy, partial(np.copyto, x)
    if isinstance(x, list | bytearray | array):
        return partial(copy, x), partial(setitem, x, slice(None))
    if isinstance(x, deque):
        return x.copy, lambda old: (x.clear(), x.extend(old))
    if isinstance(x, set):
        return x.copy, lambda old: (x.clear(), x.update(old))
    if isinstance(x, dict):
        return partial(dict, x), partial(_put_all, x)
    return _access(getattr(x, "__dict__", None)) if captured.has_attributes(x) else None


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, dict):
        return list(a) == list(b) and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray):
        return a.tobytes() == b.tobytes()
    return isinstance(a, int | float | str | set | bytearray | array) and a == b


def _tracers(x: Any) -> set[int]:
    parts = list(x.values() if isinstance(x, dict) else x if isinstance(x, deque) else [x])
    return {id(leaf) for leaf in jax.tree.leaves(parts) if isinstance(leaf, jax.core.Tracer)}


def holds_a_tracer(thing: Thing) -> bool:
    return bool((way := _access(thing.value)) and _tracers(way[0]()))


class Snapshot:
    """The state of some things at one moment."""

    def __init__(self, things: list[Thing], most_bytes: float = MOST_BYTES) -> None:
        arrays = sorted((t.value for t in things if isinstance(t.value, np.ndarray)), key=np.size)
        totals = zip(arrays, accumulate(x.nbytes for x in arrays), strict=True)
        too_large = {id(x) for x, total in totals if total > most_bytes}
        ways = [(t, _access(t.value)) for t in things if id(t.value) not in too_large]
        self.saved = [(thing, *way, way[0]()) for thing, way in ways if way]
        self.alone = is_alone()

    def _changes(self) -> list[tuple[Thing, Any, Any, Any]]:
        return [each for each in self.saved if not _same(each[1](), each[3])]

    def changed(self) -> list[Thing]:
        return [thing for thing, *_ in self._changes()]

    def _is_ours(self, thing: Thing) -> bool:
        """Whether nothing but the function can have changed it."""
        return self.alone and is_private(thing)

    def changed_by_us(self) -> list[Thing]:
        return [
            thing
            for thing, get, _, old in self._changes()
            if self._is_ours(thing) or _tracers(get()) - _tracers(old)
        ]

    def holding_tracers(self) -> list[Thing]:
        """The things in which a trace has left a value that is of no use outside it."""
        return [thing for thing, get, _, old in self._changes() if _tracers(get()) - _tracers(old)]

    def restore(self) -> list[Thing]:
        """Undo the changes, and return the things that had to be left as they are.

        Where other code may have written, only tracers are taken out: only those are surely ours.
        """
        for thing, get, put, old in self._changes():
            x = vars(thing.value) if captured.has_attributes(thing.value) else thing.value
            if self._is_ours(thing):
                put(old)
            elif isinstance(x, list | deque):
                for index in reversed([i for i, item in enumerate(x.copy()) if _tracers(item)]):
                    del x[index]
            elif isinstance(x, dict):
                for key in [key for key, item in dict(x).items() if _tracers(item)]:
                    _put(x, key, old.get(key, MISSING))
            elif _tracers(get()):
                put(old)
        return self.changed()
