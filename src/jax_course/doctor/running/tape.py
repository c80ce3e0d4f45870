"""The record of a run: each operation in order, with the values that went in and came out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from jax_course.doctor.running.jaxprs import Equation, SourceInfo
from jax_course.doctor.running.operations import Operation

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Value:
    data: Any
    maker: "Step | None" = None  # None for an argument or a constant
    name: str = ""  # an argument's, such as params['gain']
    readers: list["Step"] = field(default_factory=list)

    @property
    def inputs(self) -> Sequence["Value"]:
        return self.maker.inputs if self.maker else ()

    @property
    def made_by(self) -> str:
        return self.maker.name if self.maker else ""

    @property
    def source(self) -> SourceInfo:
        return self.maker.source if self.maker else SourceInfo()


@dataclass(eq=False, slots=True)
class Step:
    name: str  # a primitive's, or one of the interpreter's own, such as "draw" and "decide"
    params: Mapping[str, Any]
    source: SourceInfo
    operation: Operation
    inputs: Sequence[Value]
    outputs: Sequence[Value] = ()
    eqn: Equation | None = None  # if the step is one primitive
    idling: bool = False  # under vmap, some of the batch has left the loop and is being ignored


@dataclass
class Tape:
    steps: list[Step] = field(default_factory=list)
    arguments: list[Value] = field(default_factory=list)
    constants: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    bytes: int = 0

    def named(self, *names: str) -> list[Step]:
        return [step for step in self.steps if step.name in names]

    @property
    def outcomes(self) -> list[Value]:
        """The results, and each value that a branch, a side effect or a gradient depends on."""
        losses = [s.outputs[0] for s in self.named("mark") if " loss " in s.params["name"]]
        used = [step.inputs[0] for step in self.named("decide")]
        used += [value for step in self.named("effect") for value in step.inputs]
        return [*self.results, *losses, *used]

    def replay(
        self,
        changed: Mapping[Value, Any],
        run: Callable[[Step, list[Any]], Any] | None = None,
        steps: Sequence[Step] | None = None,
    ) -> dict[Value, Any]:
        """Ask "what if": replace some values, and return all that are then computed anew.

        Branches and loops go as they went, and nothing with a side effect is run again.
        """
        new = dict(changed)
        for step in self.steps if steps is None else steps:
            if step.name != "effect" and any(value in new for value in step.inputs):
                inputs = [new.get(value, value.data) for value in step.inputs]
                outputs = run(step, inputs) if run else step.operation(*inputs)
                for value, data in zip(step.outputs, outputs, strict=True):
                    if value not in changed and not identical(data, value.data):
                        new[value] = data
        return new

    def release(self) -> None:
        """Free the values now. They and the steps refer to each other."""
        for step in self.steps:
            step.inputs = step.outputs = ()

    def matters(self, changed: Mapping[Value, Any]) -> bool:
        """Whether other numbers here would change an outcome. A NaN that they cause is no sign."""
        new = self.replay(changed)
        return any(
            np.any((new[v] != v.data) & (new[v] == new[v])) for v in new.keys() & self.outcomes
        )


def closure(values: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    found = set(values)
    waiting = list(found)
    while waiting:
        new = set(neighbours(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def downstream(values: Iterable[Value], through: Callable[[Step], bool] = bool) -> set[Value]:
    """These values, and all that were computed from them, by way of the steps that are chosen."""
    return closure(values, lambda v: (x for s in v.readers if through(s) for x in s.outputs))


def upstream(values: Iterable[Value], through: Callable[[Step], bool] = bool) -> set[Value]:
    """These values, and all that they were computed from, by way of the steps that are chosen."""
    return closure(values, lambda v: v.inputs if v.maker and through(v.maker) else ())


def identical(a: Any, b: Any) -> bool:
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return a is b
    same_type = a.shape == b.shape and a.dtype == b.dtype
    return same_type and bool(np.all((a == b) | (a != a) & (b != b)))
