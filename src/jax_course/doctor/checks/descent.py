"""`uphill`, `stalled` and `not-fed-back`: what an optimiser makes of a gradient."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jax_course.doctor.checks import Case, Remark, check, fact, finding, listing
from jax_course.doctor.running.gradients import Gradient, Leaf
from jax_course.doctor.running.history import ENOUGH_CALLS
from jax_course.doctor.running.tape import Step, Value, closure, downstream, identical, upstream

STILL_CALLS = 8  # and a fifth of the run


class Move(NamedTuple):
    leaf: Leaf
    step: Step
    gradient: np.ndarray
    change: np.ndarray

    @property
    def is_lost(self) -> bool:
        old = self.leaf.given.data
        return np.array_equal((old.ravel() + self.change).astype(old.dtype), old.ravel())


def _other(step: Step, value: Value) -> Value:
    return step.inputs[1] if step.inputs[0] is value else step.inputs[0]


def _nearly_the_same(value: Value) -> Iterator[Value]:
    """A parameter in another dtype, or after weight decay."""
    for step in value.readers:
        factor = _other(step, value).data if step.name == "mul" else None
        shrinks = factor is not None and factor.ndim == 0 and 0.9 <= factor.real <= 1
        if shrinks or step.name == "convert_element_type":
            yield step.outputs[0]


def _moves(gradient: Gradient) -> Iterator[Move]:
    """For each parameter, the addition to it of something that was made from its gradient."""
    for leaf in gradient.leaves:
        alike, slope = closure([leaf.given], _nearly_the_same), leaf.gradient.data
        sums = [(s, _other(s, v)) for v in alike for s in v.readers if s.name in ("add", "sub")]
        for step, change in sums:
            if slope.dtype.kind != "c" and change.data.shape == slope.shape:
                if leaf.gradient in upstream([change], lambda s: s.name != "mark"):
                    by = change.data.astype(float).ravel() * (-1 if step.name == "sub" else 1)
                    yield Move(leaf, step, slope.astype(float).ravel(), by)
                    break


def _cosine(moves: list[Move]) -> float:
    a, b = np.hstack([(move.gradient, move.change) for move in moves])
    return a @ b / np.sqrt((a @ a) * (b @ b))


@check("uphill")
def uphill(case: Case) -> Iterator[Remark]:
    """Momentum may carry a later step uphill, but hardly straight along the gradient."""
    calls = case.history.calls if case.history else 1
    for number, gradient in enumerate(case.taken[: 6 if calls <= 2 else 0]):
        moves = list(_moves(gradient))
        is_first = calls == 1 and all(g.source != gradient.source for g in case.taken[:number])
        if not (moves and is_first and _cosine(moves) > 0.3):
            moves = [m for m in moves if np.count_nonzero(m.change) > 2 and _cosine([m]) > 0.9999]
        if moves:
            names, sites = listing(move.leaf.name for move in moves), moves[0].step.source.sites
            yield fact("uphill", f"This moves {names} up the gradient, and not down it.", sites)


class Rest(NamedTuple):
    """Some arguments have not changed for long."""

    since: int
    has_ended: Callable[[], bool]


def _rest(case: Case, leaves: list[Leaf]) -> Rest | None:
    if not (history := case.history):
        return None
    indices, arguments = [], list(enumerate(case.tape.arguments))
    for given in (leaf.given for leaf in leaves):  # which inside a loop is only like an argument
        same = [i for i, x in arguments if x is given]
        if not (same := same or [i for i, x in arguments if identical(x.data, given.data)]):
            return None
        indices += same
    since = max(history.since[index] for index in indices)
    is_long = history.calls - since >= max(STILL_CALLS, history.calls / 5)
    return Rest(since, partial(history.has_moved, indices, since)) if is_long else None


def _why_still(moves: list[Move], has_a_gradient: bool) -> tuple[str, bool]:
    """The reason, and whether it is nearly always a fault."""
    if not (moves and has_a_gradient):
        return "the gradient is not zero" if has_a_gradient else "the gradient is zero", False
    if not any(move.change.any() for move in moves):
        return "the update is zero, but not the gradient", True
    if all(move.is_lost for move in moves):  # which is how a descent in 32 bits ends
        return "the update is lost in rounding", moves[0].leaf.given.data.itemsize <= 2
    return f"the update is at most {max(abs(m.change).max(initial=0) for m in moves):.1g}", False


@check("stalled")
def stalled(case: Case) -> Iterator[Remark]:
    for source, gradient in {each.source: each for each in case.taken}.items():  # the last of each
        moves = list(_moves(gradient))
        sites = moves[0].step.source.sites if moves else (*case.outer.sites[:1], *source.sites)
        pulled = [leaf for leaf in gradient.leaves if leaf.gradient.data.any()]
        why, is_a_fault = _why_still(moves, bool(pulled))
        if case.history and (rest := _rest(case, gradient.leaves)):
            earlier = case.history.memory.setdefault("rest", rest)
            is_a_fault = is_a_fault and not earlier.has_ended()  # as when gradients accumulate
            evidence = f"The parameters have not moved since call {rest.since}: {why}."
            yield Remark("stalled", evidence, sites, is_a_fault, rest.has_ended)
        elif frozen := [x for x in pulled if (rest := _rest(case, [x])) and rest.since == 1]:
            evidence = f"{listing(leaf.name for leaf in frozen)} had a gradient, and never moved."
            rest = _rest(case, frozen)
            yield Remark("stalled", evidence, sites, False, rest.has_ended if rest else None)
        elif is_a_fault and sum(each.source == source for each in case.taken) > 1:
            yield fact("stalled", f"At the loop's last iteration {why}.", sites)


def _decaying(update: set[Value], learned: set[Value]) -> list[Value]:
    """The old averages in an update, as in `0.9 * mean + ...` and `mean + 0.1 * (g - mean)`."""
    terms = [x for v in update if v.made_by in ("add", "sub") for x in v.inputs if x not in learned]
    terms = [x.inputs[0] if x.made_by == "neg" else x for x in terms]
    is_a_decay = lambda v: not (v.maker or v.name or v.data.ndim) and 0.5 <= v.data < 1
    scaled = [x for x in terms if x.made_by == "mul" and any(map(is_a_decay, x.inputs))]
    twice = [x for x, count in Counter(terms).items() if count == 2 and x.data.ndim]
    return scaled or twice


@check("not-fed-back")
def no_momentum(case: Case) -> Iterator[Remark]:
    """However an optimiser's state was lost, its running averages start from zero again."""
    for source, gradient in {each.source: each for each in case.taken}.items():
        calls = case.history.calls if case.history and case.history.fed_back else 1
        count = calls * sum(each.source == source for each in case.taken)
        moves = list(_moves(gradient)) if count >= ENOUGH_CALLS else []
        after = downstream(move.leaf.gradient for move in moves)
        update = after & upstream([m.step.outputs[0] for m in moves], lambda s: s.name != "mark")
        updated = {pair.old for pair in case.pairs if pair.new is not pair.old}  # said elsewhere
        decayed = [x for x in _decaying(update, after) if updated.isdisjoint([x, *x.inputs])]
        is_moving = any(move.change.any() for move in moves)
        if decayed and is_moving and not any(x.data.any() for x in decayed):
            evidence = f"After {count:,} steps, the optimiser's running averages are still zero."
            yield finding("not-fed-back", evidence, decayed[0].readers[0].source.sites)
