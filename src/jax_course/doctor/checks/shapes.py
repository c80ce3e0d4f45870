"""`broadcast`: two arrays of the same length are combined as all pairs, and not item by item."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_course.doctor.checks import Case, Remark, check, fact, finding
from jax_course.doctor.running.numpy_rules import ONE_TO_ONE
from jax_course.doctor.running.tape import Step, Value, upstream

# Two arrays of indices are broadcast together too, and then concatenated.
COMBINING = "add sub mul div pow max min eq ne lt le gt ge and or select_n concatenate".split()


class Operand(NamedTuple):
    """An operand as the user wrote it, before the operator gave it more axes."""

    value: Value
    axes: tuple[int, ...]  # the axis of the result that each of its own becomes

    def size(self, axis: int) -> int | None:
        return self.value.data.shape[self.axes.index(axis)] if axis in self.axes else None


def _as_written(value: Value, step: Step) -> Operand:
    axes = tuple(range(value.data.ndim))
    while (maker := value.maker) and maker.source.sites == step.source.sites:
        if maker.name == "broadcast_in_dim":
            axes = tuple(axes[i] for i in maker.params["broadcast_dimensions"])
        elif maker.name not in ONE_TO_ONE or len(maker.inputs) > 1:
            break
        value = maker.inputs[0]
    return Operand(value, axes)


def _sources(value: Value) -> set[Value]:
    """What a value was made from, going back through operations that keep its shape."""
    keeps = lambda s: s.name in ONE_TO_ONE and s.outputs[0].data.shape == value.data.shape
    found = upstream([value], keeps)
    return {
        v for v in found if v.data.shape == value.data.shape and not (v.maker and keeps(v.maker))
    }


def _was_given_its_axis(value: Value) -> bool:
    """Whether an axis of length 1 was asked for, as with `None`, `reshape` or `keepdims`."""
    adding = ("broadcast_in_dim", "reshape")
    return all(
        any(map(_was_given_its_axis, v.inputs)) if v.made_by == "transpose" else v.made_by in adding
        for v in _sources(value)
    )


def _all_pairs(step: Step, operands: list[Operand]) -> Iterator[Remark]:
    shape = step.outputs[0].data.shape[: -1 if step.name == "concatenate" else None]
    for column, row in itertools.permutations(operands, 2):
        for i, j in itertools.permutations(range(len(shape)), 2):
            square = shape[i] == shape[j] == column.size(i) == row.size(j) and shape[i] > 1
            if square and column.size(j) == 1 and row.size(i) in (None, 1):
                with_an_axis = [column, row] if row.size(i) else [column]
                asked = [_was_given_its_axis(each.value) for each in with_an_axis]
                inside = any(v.source.sites == step.source.sites for v in _sources(column.value))
                if asked != [True, True] and not (asked[0] and inside):  # a library's own affair
                    a, b = [o.value.data.shape for o in operands if o in (column, row)][:2]
                    evidence = f"Shapes {a} and {b} give {shape}: each item meets all the others."
                    say = fact if any(asked) else finding
                    yield say("broadcast", evidence, step.source.sites)


def _wrong_way_round(step: Step, table: Operand, summary: Operand) -> Iterator[Remark]:
    """A square array that is combined with something of each of its rows, with no keepdims."""
    x = table.value.data
    if x.ndim < 2 or x.shape[-2] != x.shape[-1] or summary.value.data.shape != x.shape[:-1]:
        return
    for value in _sources(summary.value) if summary.size(x.ndim - 1) else ():
        of_rows = value.maker and value.maker.params.get("axes") == (x.ndim - 1,)
        if of_rows and _sources(value.inputs[0]) & _sources(table.value):
            evidence = (
                f"Shape {x.shape[:-1]} has a number for each row of {x.shape}, but is lined "
                "up with the columns. `keepdims=True` would line it up with the rows."
            )
            summed = value.inputs[0].data  # if it is symmetric, rows and columns give the same
            uses = [out.data.shape for s in summary.value.readers for out in s.outputs]
            also_by_rows = (*x.shape[:-1], 1) in uses  # as in d[:, None] * a * d
            say = fact if also_by_rows or np.allclose(summed, summed.swapaxes(-1, -2)) else finding
            yield say("broadcast", evidence, step.source.sites)


@check("broadcast")
def broadcasts(case: Case) -> Iterator[Remark]:
    first = {id(step.source): step for step in reversed(case.tape.named(*COMBINING))}
    for step in case.tape.steps:
        if first.get(id(step.source)) is step and step.source.sites and not step.source.backward:
            shape, said = step.outputs[0].data.shape, []
            if len(set(shape)) < len(shape) and len(step.inputs) <= 3:
                operands = [_as_written(value, step) for value in step.inputs]
                said = list(_all_pairs(step, operands))
                if step.name in ("add", "sub", "mul", "div"):
                    said += _wrong_way_round(step, *operands)
                    said += _wrong_way_round(step, *reversed(operands))
            yield from said
            if any(remark.is_a_finding and not remark.is_ignored for remark in said):
                return  # what follows from it has the wrong shape too
