"""`softmax`: one is taken of probabilities, or down the first axis, where the batch usually is.

It is known by its arithmetic, so that `log_softmax`, `logsumexp` and one written by hand count too.
"""

from collections.abc import Iterator

import numpy as np

from jax_course.doctor.checks import Case, Remark, check, fact, finding
from jax_course.doctor.running.numpy_rules import MOVES, UNCHANGED
from jax_course.doctor.running.tape import Step, Value, downstream, upstream

PASSING = MOVES | UNCHANGED | {"convert_element_type", "select_n", "abs"}
EXPECT_LOGITS = {"categorical", "log_sigmoid"}


def _passes(step: Step) -> bool:
    return step.name in PASSING


def _scales(step: Step) -> bool:
    return step.name in PASSING | {"mul", "div", "integer_pow"}


def _is_a_sigmoid(step: Step) -> bool:
    """JAX's own, or 1 / (1 + exp(-x)), or exp(x) / (1 + exp(x))."""
    if step.name == "logistic":
        return True
    above, below = step.inputs
    powers = [term for term in below.inputs if below.made_by == "add" and term.made_by == "exp"]
    return bool(powers) and (above.made_by == "exp" or bool(np.all(above.data == 1)))


def _taken_for_logits(probabilities: list[Value]) -> Iterator[Remark]:
    for step in (s for value in downstream(probabilities, _passes) for s in value.readers):
        for name in EXPECT_LOGITS.intersection(step.source.library):
            evidence = f"`{name}` expects logits, and is given probabilities."
            yield finding("softmax", evidence, step.source.sites)


def _probabilities(values: set[Value], total: Step) -> list[Value]:
    """Those that are like the terms of this sum, and add up to 1 along its axes."""
    shape, axes = total.inputs[0].data.shape, tuple(total.params["axes"])
    alike = {value: value.data.astype(float) for value in values if value.data.shape == shape}
    return [v for v, x in alike.items() if x.min() >= 0 and np.allclose(x.sum(axes), 1, atol=0.02)]


def _taken_twice(total: Step, logits: Value) -> Iterator[Remark]:
    """Whether the logits are an earlier softmax's probabilities, perhaps shifted or clipped."""
    terms = upstream([logits], lambda step: step.name in ("add", "sub", "neg", "max", "min"))
    for given in _probabilities(terms, total):
        shift = (logits.data - given.data).astype(float)
        first = next((v for v in upstream([given], _scales) if v.made_by == "exp"), None)
        if first and np.ptp(shift, tuple(total.params["axes"])).max() < 0.01:
            evidence = f"It takes a softmax of what the one at {first.source.where} gave."
            yield finding("softmax", evidence, (*total.source.sites, *first.source.sites))


@check("softmax")
def softmax(case: Case) -> Iterator[Remark]:
    for total in {step.source: step for step in reversed(case.tape.named("reduce_sum"))}.values():
        shape, axes, source = total.inputs[0].data.shape, total.params["axes"], total.source
        powers = [value for value in upstream(total.inputs, _passes) if value.made_by == "exp"]
        if len(powers) != 1 or powers[0].data.shape != shape or source.backward:
            continue
        uses = {step.name for value in downstream(total.outputs, _passes) for step in value.readers}
        classes = np.prod([shape[axis] for axis in axes])
        if not uses & {"div", "integer_pow", "log"} or classes < 2:
            continue
        yield from _taken_for_logits(_probabilities(downstream(total.outputs, _scales), total))
        yield from _taken_twice(total, powers[0].inputs[0])
        mixes = 0 in axes and max(shape[1:], default=1) > 1
        if mixes and "vmap" not in source.transforms and "logsumexp" not in source.library:
            evidence = f"This softmax runs down axis 0 of shape {shape}, so it mixes the rows."
            yield fact("softmax", f"{evidence} If they are examples, use `axis=-1`.", source.sites)
    for step in filter(_is_a_sigmoid, case.tape.named("logistic", "div")):
        if EXPECT_LOGITS.isdisjoint(step.source.library):
            yield from _taken_for_logits([step.outputs[0]])
