"""`nan-gradient` and `no-gradient`: a gradient that is not finite, or is zero."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from jax_course.doctor.checks import Case, Remark, check, first, listing, nans
from jax_course.doctor.running.gradients import Gradient, Leaf
from jax_course.doctor.running.operations import is_float
from jax_course.doctor.running.tape import Step, Value, downstream, upstream
from jax_course.doctor.source import CallSite

STEPWISE = {"round", "floor", "ceil", "sign", "stop_gradient"}
WORDS = dict.fromkeys(["lt", "le", "gt", "ge", "eq", "ne"], "a comparison") | {
    "convert_element_type": "a conversion to whole numbers",
    "draw": "a random choice",
}


def _not_finite(case: Case) -> Iterator[Remark]:
    """One that reaches a result is found by `nan`. Here it was removed, or is only supposed."""
    reported = any(nans.faulty_trails(case))
    for gradient in case.gradients:
        is_supposed = gradient.tape is not case.tape
        if np.isfinite(gradient.loss.data).all() and (is_supposed or not reported):
            for leaf in gradient.leaves:
                for trail in nans.trails(leaf.gradient):
                    where = f"the gradient of `{leaf.name}`"
                    remark = nans.describe(case, "nan-gradient", trail, where)
                    yield remark._replace(is_a_finding=is_supposed)


@check("nan-gradient")
def not_finite(case: Case) -> list[Remark]:
    return first(_not_finite(case))


def _is_smooth(step: Step) -> bool:
    return step.name not in STEPWISE and any(is_float(value.data) for value in step.outputs)


def _clipping(parameter: Value) -> list[Step]:
    """Each `max` or `min` that puts a limit in place of every number of a parameter."""
    kept = downstream([parameter], lambda s: s.name in ("max", "min", "convert_element_type"))
    limits = [(step, v) for v in kept for step in v.readers if step.name in ("max", "min")]
    return [step for step, value in limits if np.all(step.outputs[0].data != value.data)]


def _cause(gradient: Gradient, leaf: Leaf) -> tuple[str, tuple[CallSite, ...]] | None:
    """Why a gradient would be zero whatever the numbers, if it would."""
    if flat := _clipping(leaf.parameter):
        around = downstream([leaf.parameter], lambda s: _is_smooth(s) and s not in flat)
        if gradient.loss not in around:
            first_flat = min(flat, key=gradient.tape.steps.index)
            return "it is outside the range that it is clipped to", first_flat.source.sites

    smooth = downstream([leaf.parameter], _is_smooth)
    readers = {step for value in smooth for step in value.readers}
    # A branch that was not taken may use it.
    if gradient.loss in smooth or any(step.name == "decide" for step in readers):
        return None
    decisions = [step.inputs[0] for step in gradient.tape.named("decide")]
    needed = upstream([gradient.loss, *decisions])
    jumps = [s for s in gradient.tape.steps if s in readers and not _is_smooth(s)]
    jumps = [step for step in jumps if not needed.isdisjoint(step.outputs)]
    if not jumps:
        sites = gradient.source.sites or gradient.loss.inputs[0].source.sites
        return "the result does not depend on it", sites
    step = next((step for step in jumps if step.name == "stop_gradient"), jumps[-1])
    if step.name == "stop_gradient" and any(each.gradient.data.any() for each in gradient.leaves):
        return None  # a part is frozen
    through = WORDS.get(step.name, f"`{step.name}`")
    return f"it reaches the result only through {through}, whose derivative is 0", step.source.sites


@check("no-gradient")
def zero(case: Case) -> Iterator[Remark]:
    """A gradient that is zero only here, as at a minimum or behind a dead ReLU, is a fact."""
    moving = case.memory.setdefault("moving", set())  # another gradient may train the same leaf
    identity = lambda each, leaf: (leaf.path or each.source, leaf.gradient.data.shape)
    moving |= {identity(g, x) for g in case.gradients for x in g.leaves if x.gradient.data.any()}
    for gradient in {each.source: each for each in case.gradients}.values():
        causes, needed = defaultdict(list), upstream(gradient.tape.outcomes)
        for leaf in gradient.leaves:
            if leaf.gradient in needed and leaf.gradient.data.size:
                if identity(gradient, leaf) not in moving:
                    causes[_cause(gradient, leaf)].append(leaf)
        # With more results than one, it is only a guess that the first is a loss.
        is_a_guess = gradient.tape is not case.tape and len(case.trace.returned) > 1
        for cause, leaves in causes.items():
            why, sites = cause or ("that is so at these arguments", gradient.source.sites)
            evidence = f"The gradient is zero for {listing(leaf.name for leaf in leaves)}: {why}."
            moves_later = partial(moving.issuperset, [identity(gradient, x) for x in leaves])
            moves_later = None if cause and len(leaves) == len(gradient.leaves) else moves_later
            sites, is_a_fault = (*sites, *gradient.source.sites), bool(cause) and not is_a_guess
            yield Remark("no-gradient", evidence, sites, is_a_fault, moves_later)
