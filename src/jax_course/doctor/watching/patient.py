"""Follow the calls of one watched function, and choose those that are worth examining."""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_course.doctor.names import names_in, values_of
from jax_course.doctor.running.call import Call, copy_of
from jax_course.doctor.running.captured import generator_of
from jax_course.doctor.running.history import History
from jax_course.doctor.running.snapshot import Snapshot
from jax_course.doctor.source import CallSite, call_site, users_frames

AGAIN = {2, 12, *(10**power for power in range(2, 10))}  # the later calls that are examined
MOST_SURPRISES = 6  # further calls that are, for a new NaN or a change in captured state
MOST_PROGRAMS = 8  # and those that compile anew, as for another shape
WATCHED_BYTES = 2e6  # of captured NumPy arrays, which are compared at every call


class Function(NamedTuple):
    """What one of JAX's transformations gave."""

    real: Callable[..., Any]
    how: str  # as in History
    inside: Any  # the function that it was given
    by_user: bool
    static: frozenset[int | str] = frozenset()  # arguments, by position and by name
    donated: frozenset[int | str] = frozenset()


def arrays_in(tree: Any) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]


@jax.jit
def _copies(arrays: list[jax.Array]) -> list[jax.Array]:
    return [x.copy() for x in arrays]


@jax.jit
def _flags(arrays: list[jax.Array]) -> jax.Array:
    floats = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]
    return jnp.array([test(x).any() for test in (jnp.isnan, jnp.isinf) for x in floats], bool)


def not_finite(tree: Any) -> tuple[set[int], set[int]]:
    """Which of the floating-point leaves hold a NaN, and which an infinity."""
    nans, infinities = np.asarray(_flags(arrays_in(tree))).reshape(2, -1)
    return set(np.flatnonzero(nans)), set(np.flatnonzero(infinities))


class Patient:
    def __init__(self, f: Function, name: str, follows_training: bool) -> None:
        self.f, self.name, self.history = f, name, History(f.how, follows_training)
        self.ignored = self.is_large = False
        self.sites: tuple[CallSite, ...] = ()  # of the latest call that was examined
        self.examined_at = self.spare_calls = 0
        self.examinations = 0
        self.nans: set[int] = set()
        self._infinities: set[int] = set()
        self._next_sample, self._surprises = 1, 0
        self._results: list[jax.Array] = []
        self._names: dict[str, str] = {}
        self._given: list[tuple[int | str, Any, Any]] = []  # a place, its leaves, their structure

    def latest(self) -> Call:
        """The latest call, with the arguments as they were before it."""
        args = {at: tree.unflatten(leaves) if tree else leaves for at, leaves, tree in self._given}
        keywords = {at: args.pop(at) for at in list(args) if isinstance(at, str)}
        numbers = (bool, int, float, complex) if self.f.how == "jit" else ()
        call = Call(self.f.real, (*args.values(),), keywords, numbers, self.f.static)
        call.names = [self._names.get(name, name) for name in call.names]
        return call

    def before(self, f: Function, args: tuple, kwargs: dict[str, Any], frame: FrameType) -> None:
        """The call may delete what it is given, and the script may refill a list or a dict."""
        self.f, self._given, history = f, [], self.history
        for at, x in (*enumerate(args), *kwargs.items()):
            self._given.append((at, *((x, None) if at in f.static else jax.tree.flatten(x))))
        ids = {id(x) for _, leaves, tree in self._given if tree and self._results for x in leaves}
        history.fed_back |= {index for index, x in enumerate(self._results) if id(x) in ids}
        if history.calls == 0:
            call = self.latest()
            history.captured = Snapshot(call.captured, WATCHED_BYTES)
            self._names = {} if f.by_user else _names_at(frame, call)
        for at, leaves, tree in self._given:
            if tree and at in f.donated:
                copies = iter(_copies(arrays_in(leaves)))
                leaves[:] = [next(copies) if isinstance(x, jax.Array) else x for x in leaves]
            elif tree:
                leaves[:] = [copy_of(x) if isinstance(x, jax.Ref) else x for x in leaves]

    def after(self, result: Any, has_compiled: bool) -> bool:
        """Bring the history up to date, and say whether to examine this call."""
        history = self.history
        history.calls = calls = history.calls + 1
        self._results = arrays_in(result) if calls < 20 else []
        if calls == 1:
            history.changed_by_first_call = history.captured.changed()
            if history.how != "eager":
                history.changed_by_tracing = history.captured.changed_by_us()
            things = [t for t in self.latest().captured if not generator_of(t.value)]
            history.captured = Snapshot(things, WATCHED_BYTES)
        if has_compiled:
            history.note_compile(self.latest())
        if calls >= self._next_sample:
            history.sample(self.latest())
            self._next_sample = max(calls + 1, calls * 5 // 4)

        # Comparing captured state takes longer, and a change in it usually lasts.
        changed = history.captured.changed() if calls < 200 or calls % 17 == 0 else []
        now = *not_finite(result), {thing.name for thing in changed}
        is_new = False
        for seen, more in zip((self.nans, self._infinities, history.changes), now, strict=True):
            is_new |= not more <= seen
            seen |= more
        self._surprises += is_new
        is_due = calls == 1 or calls in AGAIN and not self.is_large or calls <= self.spare_calls
        is_due = is_due or has_compiled and history.compiles <= MOST_PROGRAMS
        return is_due or is_new and self._surprises <= MOST_SURPRISES


def _names_at(frame: FrameType, call: Call) -> dict[str, str]:
    """The user's names for the leaves, where a library such as Flax has repacked the arguments."""
    named = {}
    for caller in users_frames(frame)[:1]:
        node = next(iter(call_site(caller.f_code, caller.f_lasti).nodes), None)
        named = values_of(caller, *names_in(caller, node))
    by_id = {
        id(x): name + jax.tree_util.keystr(path).removesuffix(".value")
        for name, tree in named.items()
        for path, x in jax.tree.leaves_with_path(tree)
    }
    leaves = zip(call.names, call.traced.values(), strict=True)
    return {name: by_id.get(id(x), name) for name, x in leaves}
