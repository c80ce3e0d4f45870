"""`integer-wrap`: a whole number leaves its dtype's range, and comes back in at the other end."""

from collections.abc import Iterator

import numpy as np
from jax import lax

from jax_course.doctor.checks import Case, Remark, check, finding
from jax_course.doctor.running.numpy_rules import RULES
from jax_course.doctor.running.tape import Step, Value

# These give the right answer whenever it fits, even from inputs that have wrapped, as in `-b + a`.
MODULAR = """add sub mul neg square integer_pow reduce_sum reduce_prod cumsum cumprod dot_general
    broadcast_in_dim reshape""".split()
BITWISE = {"and", "or", "xor", "shift_right_logical", "shift_right_arithmetic"}


def _outside(exact: np.ndarray, value: Value) -> np.ndarray:
    limits = np.iinfo(value.data.dtype)
    return (exact < limits.min) | (exact > limits.max)


def _exact(step: Step, right: dict[Value, np.ndarray]) -> np.ndarray:
    """A step's result in floats, given the right numbers for the inputs that have wrapped."""
    if step.name in MODULAR:
        floats = [right.get(value, value.data).astype(float) for value in step.inputs]
        return np.asarray(RULES[step.name](*floats, **step.params))
    x, *rest = (value.data for value in step.inputs)
    if step.name == "scatter-add":
        (indices, updates), numbers = rest, step.params["dimension_numbers"]
        x = lax.scatter_add(x.astype("f"), indices, updates.astype("f"), numbers)
    return np.abs(np.asarray(x, float)) if step.name == "abs" else np.asarray(x, float)


def _wrapped(case: Case) -> Iterator[tuple[Value, np.ndarray, Remark]]:
    """Each value that is wrong, with the right numbers, and a remark on where it began."""
    right: dict[Value, np.ndarray] = {}
    began: dict[Value, Remark] = {}
    for step in case.tape.named(*MODULAR, "abs", "scatter-add", "convert_element_type"):
        output, sites = step.outputs[0], step.source.sites
        whole = all(v.data.dtype.kind in "iu" and v.data.size for v in (*step.inputs, output))
        if not (whole and sites):
            continue
        exact = _exact(step, right)
        if (outside := _outside(exact, output)).any():
            dtype, number, kept = output.data.dtype, exact[outside][0], output.data[outside][0]
            evidence = f"{number:,.0f} does not fit in {dtype}, and becomes {kept:,}."
            earlier = (began[value] for value in step.inputs if value in began)
            began[output] = next(earlier, finding("integer-wrap", evidence, sites))
            right[output] = exact
            yield output, exact, began[output]


@check("integer-wrap")
def wrapping(case: Case) -> Iterator[Remark]:
    judged, outcomes = set(), set(case.tape.outcomes)
    for value, exact, remark in _wrapped(case):
        is_used = value in outcomes or any(step.name not in MODULAR for step in value.readers)
        if is_used and value.source not in judged:
            judged.add(value.source)
            limits = np.iinfo(value.data.dtype)
            nearest = np.where(exact < 0, limits.min, limits.max).astype(limits.dtype)
            if case.tape.matters({value: np.where(_outside(exact, value), nearest, value.data)}):
                beside = {*(s.name for s in value.readers), *(v.made_by for v in value.inputs)}
                is_a_hash = limits.dtype in (np.uint32, np.uint64) or beside & BITWISE
                yield remark._replace(is_a_finding=not is_a_hash)
