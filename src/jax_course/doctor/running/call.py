"""A function with its arguments, and the ways to trace it."""

import inspect
import itertools
import random
from collections.abc import Callable, Container, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from jax_course.doctor import internals
from jax_course.doctor.running.captured import Thing, generator_of, identity, is_variable, reachable
from jax_course.doctor.running.gradients import marking_gradients
from jax_course.doctor.running.jaxprs import Jaxpr
from jax_course.doctor.running.quiet import quietly
from jax_course.doctor.running.snapshot import Snapshot, is_private

_unused_names = (f"doctor{number}" for number in itertools.count())


def is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSUMmT" and not x.dtype.names
    return isinstance(x, jax.Array | jax.Ref)


def copy_of(x: Any) -> Any:
    if isinstance(x, jax.Ref):
        return jax.new_ref(x[...])
    return x.copy() if is_array(x) else x


@dataclass
class Trace:
    jaxpr: Jaxpr  # from the traced leaves to the leaves in `returned`, and then those in `after`
    returned: list[KeyPath]  # the arrays and numbers in the result
    after: list[KeyPath]  # the leaves of the arguments that it replaced or added
    printed: str


class Call:
    """Arrays are traced, and so are Python numbers of the types in `numbers`."""

    def __init__(
        self, f: Any, args: tuple, kwargs: dict[str, Any], numbers: tuple, static: Container = ()
    ) -> None:
        """`static` has the positions and the names of arguments that are passed on untouched."""
        every = [*enumerate(args), *kwargs.items()]
        self.static = {number: x for number, (at, x) in enumerate(every) if at in static}
        self.given = tuple(None if at in static else x for at, x in every)
        self.f, self.keywords = f, list(kwargs)
        self.name = getattr(getattr(f, "func", f), "__name__", type(f).__name__)
        self.argument_names = [*parameter_names(f, len(args)), *kwargs]
        self._named = dict(zip(self.argument_names, self.given, strict=True))
        boxes = jax.tree.leaves_with_path(self.given, is_leaf=is_variable)
        self.variables = {path: x for path, x in boxes if is_variable(x)}  # Flax NNX's
        self.not_undone: set[str] = set()
        self.choose_traced(numbers)

    def choose_traced(self, numbers: tuple) -> None:
        leaves = jax.tree.leaves_with_path(self.given)
        self.traced = {path: x for path, x in leaves if is_array(x) or type(x) in numbers}
        self.names = self.own_names = [self.name_of(path) for path in self.traced]

    @cached_property
    def captured(self) -> list[Thing]:
        """What can be reached from the function, and from the arguments that are not traced."""
        static = {self.argument_names[number]: x for number, x in self.static.items()}
        leaves = jax.tree.leaves_with_path(self.given)
        others = {self.name_of(path): x for path, x in leaves if path not in self.traced}
        others |= {f"a field of {name}": jax.tree.structure(x) for name, x in self._named.items()}
        found = reachable({self.name: self.f} | static | others)
        return [*found, Thing("np.random", np.random.get_state), Thing("random", random.getstate)]

    @cached_property
    def things(self) -> list[Thing]:
        """That, and the containers among the arguments."""
        arguments = reachable(self._named)
        return [*{identity(thing.value): thing for thing in (*arguments, *self.captured)}.values()]

    def can_run_again(self, changes: list[Thing]) -> bool:
        """Whether we could put back what its Python uses up, and the `changes` that it makes."""
        named = [thing for thing in self.things if thing.sites]
        changing = [*changes, *(thing for thing in named if generator_of(thing.value))]
        uses_up = any(isinstance(thing.value, Iterator) for thing in named)
        return not uses_up and all(map(is_private, changing))

    def name_of(self, path: KeyPath) -> str:
        """A leaf as the user would write it, such as params['gain']."""
        inside = path[1:-1] if path[:-1] in self.variables else path[1:]
        return self.argument_names[path[0].idx] + keystr(inside)

    def arguments(self, values: Any) -> tuple:
        """New containers like the user's, with these values as the traced leaves."""
        new = dict(zip(self.traced, values, strict=True))
        rebuilt = jax.tree.map_with_path(lambda path, x: new.get(path, x), self.given)
        shared: dict[int, Any] = {}  # an NNX variable that is in two places stays one variable
        share = lambda old, x: shared.setdefault(id(old), x) if is_variable(old) else x
        return jax.tree.map(share, self.given, rebuilt, is_leaf=is_variable)

    def apply(self, arguments: tuple, f: Callable[..., Any] | None = None) -> Any:
        arguments = tuple(self.static.get(number, x) for number, x in enumerate(arguments))
        count = len(arguments) - len(self.keywords)
        keywords = dict(zip(self.keywords, arguments[count:], strict=True))
        return (f or self.f)(*arguments[:count], **keywords)

    @contextmanager
    def undoing_changes(self) -> Generator[Snapshot]:
        snapshot = Snapshot(self.things)
        try:
            yield snapshot
        finally:
            self.not_undone.update(thing.name for thing in snapshot.restore())

    def run_eagerly(self) -> Any:
        """Call the function, on copies that it may change or donate."""
        with quietly():
            return self.apply(self.arguments(map(copy_of, self.traced.values())))

    def trace(self, fresh: bool, apply: Callable[[tuple], Any] | None = None) -> Trace:
        """Trace the function. Unless `fresh`, JAX reuses its earlier traces, as a call would."""
        paths: list[list[KeyPath]] = []

        def flat(*values: Any) -> list[Any]:
            arguments = self.arguments(values)
            before = dict(jax.tree.leaves_with_path(arguments))
            leaves = jax.tree.leaves_with_path((apply or self.apply)(arguments))
            returned = {p: x for p, x in leaves if is_array(x) or isinstance(x, float | int)}
            returned = {p: x for p, x in returned.items() if not isinstance(x, jax.Ref)}
            leaves = jax.tree.leaves_with_path(arguments)
            after = {p: x for p, x in leaves if x is not before.get(p) and is_array(x)}
            paths.extend([list(returned), list(after)])
            return [*returned.values(), *after.values()]

        # JAX keeps apart the traces made under different named axes, so a new name finds none,
        # and what we trace is never mistaken later for a trace of the user's.
        axes = [(next(_unused_names), 1)] if fresh else None
        caches = nullcontext() if fresh else internals.keeping_no_new_trace()
        with quietly() as printed, caches, marking_gradients():
            jaxpr = jax.make_jaxpr(flat, axis_env=axes)(*self.traced.values())
        return Trace(jaxpr, paths[0], paths[1], printed.getvalue())


def parameter_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(f).parameters.values()
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]
