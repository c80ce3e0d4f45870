"""`nan`: a NaN or an infinity in the result, followed back to the operation that made it.

One that `where` or a mask throws away never reaches the result, and so is not reported.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_course.doctor.checks import Case, Remark, check, first
from jax_course.doctor.running.call import Call
from jax_course.doctor.running.captured import is_users_function
from jax_course.doctor.running.jaxprs import SourceInfo
from jax_course.doctor.running.numpy_rules import MOVES, ONE_TO_ONE
from jax_course.doctor.running.operations import is_float
from jax_course.doctor.running.tape import Step, Value

SYMBOLS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "rem": "%"}


class Trail(NamedTuple):
    """The path back from a bad number: each value passed, and the position in it."""

    values: list[Value]
    at: tuple[int, ...]

    @property
    def steps(self) -> list[Step]:
        return [value.maker for value in self.values if value.maker]

    @property
    def number(self) -> np.generic:
        return self.values[-1].data[self.at]


def _first(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(mask), mask.shape)))


def _position(x: np.ndarray, at: tuple[int, ...]) -> tuple[int, ...]:
    """The position in an operand that broadcasting takes to a position in the result."""
    return tuple(i if n > 1 else 0 for i, n in zip(at, x.shape, strict=False))


def _sources(step: Step, output: Value, at: tuple[int, ...]) -> Iterator[tuple[Value, np.ndarray]]:
    """The inputs from which one number of the output may come, each with a mask of where in it."""
    floats = [value for value in step.inputs if is_float(value.data)]
    if step.name == "select_n":
        which = step.inputs[0].data
        floats = [step.inputs[1 + int(which[_position(which, at)])]]
    if step.name in ONE_TO_ONE:
        for value in floats:
            mask = np.zeros(value.data.shape, bool)
            mask[_position(value.data, at)] = True
            yield value, mask
    elif step.name in MOVES | {"gather"} and len(floats) < 100:  # move the numbers' own numbers
        starts = np.cumsum([1] + [value.data.size for value in floats])
        numbers = {
            v: np.arange(s, s + v.data.size).reshape(v.data.shape)
            for v, s in zip(floats, starts, strict=False)
        }
        exact = starts[-1] < 2**24 and output.data.itemsize >= 4
        inputs = [numbers[v].astype(v.data.dtype) if v in numbers else v.data for v in step.inputs]
        moved = step.operation(*inputs)[list(step.outputs).index(output)][at]
        yield from ((v, numbers[v] == moved if exact else numbers[v] > 0) for v in floats)
    else:
        yield from ((value, np.ones(value.data.shape, bool)) for value in floats)


def follow(value: Value, at: tuple[int, ...], bad: np.ufunc) -> Trail:
    """Go back for as long as an input is bad too. `bad` is np.isnan or np.isinf."""
    values = [value]
    while step := values[-1].maker:
        masks = ((v, mask & bad(v.data)) for v, mask in _sources(step, values[-1], at))
        source = next(((v, mask) for v, mask in masks if mask.any()), None)
        if source is None:
            break
        values.append(source[0])
        at = _first(source[1])
    return Trail(values, at)


def infinity_behind(trail: Trail) -> Trail | None:
    """If a NaN was made of an infinity, as 0 * inf is, the path back from that."""
    if (step := trail.values[-1].maker) and np.isnan(trail.number):
        for value, mask in _sources(step, trail.values[-1], trail.at):
            if (mask := mask & np.isinf(value.data)).any():
                return follow(value, _first(mask), np.isinf)
    return None


def operation_in_words(trail: Trail) -> str:
    """Such as "log(-1) gives nan"."""
    step = trail.values[-1].maker
    if step is None:
        name = trail.values[-1].name
        if not (name or trail.values[-1].data.ndim):
            return f"{trail.number} is written, by this line or by a function that has no answer"
        return f"{f'`{name}`' if name else 'a constant'} holds {trail.number}"
    if step.name not in ONE_TO_ONE:
        return f"{step.params.get('sampler', step.name)} gives {trail.number}"
    numbers = [f"{complex(v.data[_position(v.data, trail.at)]).real:g}" for v in step.inputs]
    if step.name == "integer_pow":
        return f"({numbers[0]}) ** {step.params['y']} gives {trail.number}"
    if step.name == "convert_element_type":
        return f"{numbers[0]} as {step.params['new_dtype']} gives {trail.number}"
    if step.name in SYMBOLS:
        return f"{numbers[0]} {SYMBOLS[step.name]} {numbers[1]} gives {trail.number}"
    return f"{step.name}({', '.join(numbers)}) gives {trail.number}"


def _mentions_nan(call: Call) -> bool:
    """Whether the user's code writes a NaN of its own."""
    spelled = any(
        "nan" in t.value.__code__.co_consts for t in call.things if is_users_function(t.value)
    )
    return spelled or any(isinstance(t.value, float) and np.isnan(t.value) for t in call.things)


def _is_made_here(trail: Trail) -> bool:
    """As against one that is only passed along, or an infinity that is written in the code."""
    start, is_nan = trail.values[-1], np.isnan(trail.number)
    if start.maker:
        return start.maker.name != "gather"  # an index out of bounds has its own check
    is_data = start.name or start.data.ndim
    stays_put = all(s.name in ONE_TO_ONE | MOVES | {"gather", "scatter"} for s in trail.steps)
    return is_nan and not (is_data and stays_put)


def _may_be_meant(trail: Trail, call: Call) -> bool:
    """A NaN that the user may have written, or log(0) for what is impossible, but not as a loss."""
    start = trail.values[-1]
    if not (start.maker or start.name or start.data.ndim):
        return _mentions_nan(call)
    in_an_array = trail.values[0].data.ndim > 0 or "logsumexp" in start.source.library
    return start.made_by in ("log", "log1p") and np.isinf(trail.number) and in_an_array


def trails(value: Value) -> Iterator[Trail]:
    """The paths back from the first and the last NaN in a value, and from its infinities."""
    for bad in (np.isnan, np.isinf):
        positions = np.argwhere(bad(value.data))
        for at in dict.fromkeys(map(tuple, [*positions[:1], *positions[-1:]])):
            yield follow(value, at, bad)


def faulty_trails(case: Case) -> list[Trail]:
    bad = [v for v in case.tape.results if is_float(v.data) and not np.isfinite(v.data).all()]
    at_the_ends = bad if len(bad) <= 8 else bad[:4] + bad[-4:]
    return [trail for value in at_the_ends for trail in trails(value) if _is_made_here(trail)]


def describe(case: Case, kind: str, trail: Trail, where: str) -> Remark:
    # Data with a hole in it is blamed on the first step that does more than move it about.
    computing = [step for step in trail.steps if step.name not in MOVES | {"gather", "mark"}]
    start = trail.values[-1].maker or next(reversed(computing or trail.steps), None)
    blamed = start.source if start else SourceInfo()
    evidence = f"{operation_in_words(trail)}, which reaches {where}."
    if (earlier := infinity_behind(trail)) and (maker := earlier.values[-1].maker):
        if kind == "nan-gradient":  # the derivative that is infinite is to blame
            blamed, evidence = maker.source, f"{operation_in_words(earlier)}, and then {evidence}"
        else:
            place = "" if maker.source.where == blamed.where else f", at {maker.source.where}"
            evidence += f" The infinity starts where {operation_in_words(earlier)}{place}."
    lead = "In the derivative of this line, " if kind == "nan-gradient" else "Here "
    return Remark(kind, lead + evidence, blamed.sites, not _may_be_meant(trail, case.call))


def _kind(case: Case, trail: Trail) -> str:
    """It is the gradient's if it comes through a backward pass, from a loss that is finite."""
    losses = {leaf.gradient: each.loss for each in case.taken for leaf in each.leaves}
    passed = [losses[value] for value in reversed(trail.values) if value in losses][:1]
    backward = any(step.source.backward for step in trail.steps)
    return "nan-gradient" if backward and all(np.isfinite(v.data).all() for v in passed) else "nan"


@check("nan")
def not_finite(case: Case) -> Iterator[Remark]:
    remarks = [describe(case, _kind(case, t), t, "the result") for t in faulty_trails(case)]
    for remark in first(sorted(remarks, key=lambda each: (not each.is_a_finding, each.kind))):
        when = f" That is at call {case.history.calls:,}." if case.history else ""
        yield remark._replace(evidence=remark.evidence + when)
        if remark.is_a_finding:
            case.memory["nan"] = remark
