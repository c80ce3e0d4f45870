"""`key-reuse`: two draws from one key, which give the same or related numbers.

Keys are compared by their contents, so it does not matter how they were made or copied. Only
`random.clone` makes a key that counts as another.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jax_course.doctor.checks import Case, Remark, check, fact, finding, listing
from jax_course.doctor.running.history import ENOUGH_CALLS, History
from jax_course.doctor.running.jaxprs import SourceInfo
from jax_course.doctor.running.operations import key_contents
from jax_course.doctor.running.tape import Step, Tape, Value, downstream, upstream

DRAWS = ("draw", "random_bits", "random_gamma")
DERIVES = ("random_split", "random_fold_in")


class Use(NamedTuple):
    step: Step
    key: Value

    @property
    def verb(self) -> str:
        name = self.step.params.get("sampler", self.step.name.removeprefix("random_"))
        return "permutation" if name == "shuffle" else name  # as the user calls it

    @property
    def parent(self) -> Step | None:
        """The split or the fold_in that made the key."""
        key = self.key
        while key.inputs and key.made_by not in DERIVES:
            key = key.inputs[0]
        return key.maker if key.made_by in DERIVES else None


def _last_clones(case: Case) -> dict[Value, Value]:
    """For each key that comes from a clone, the latest such clone. A run sees those outside jit."""
    tape, cloned = case.tape, case.memory.get("cloned", {})
    given = [*tape.arguments, *tape.constants] if cloned else []
    clones = {key: key for key in given if cloned.keys() & key_contents(key.data)}
    for step in tape.steps if clones or tape.named("random_clone") else ():
        inherited = next((clones[value] for value in step.inputs if value in clones), None)
        if clone := step.outputs[0] if step.name == "random_clone" else inherited:
            clones |= dict.fromkeys(step.outputs if step.name not in DRAWS else (), clone)
    return clones


def _uses(case: Case) -> dict[tuple[bytes, Value | None], list[Use]]:
    tape, clones = case.tape, _last_clones(case)
    uses, needed = defaultdict(list), upstream(tape.outcomes)
    for step in tape.named(*DRAWS, "random_split"):
        # A gradient's backward pass may draw again what its forward pass drew.
        if step.source.sites and not (step.source.backward or step.idling):
            for key in [] if needed.isdisjoint(step.outputs) else step.inputs:
                contents = key_contents(key.data) if key.data.dtype.names else []
                for content in dict.fromkeys(contents) if key in clones else contents:
                    uses[content, clones.get(key)].append(Use(step, key))
    return uses


def _are_alternatives(tape: Tape, first: Step, second: Step) -> bool:
    """Whether only one of two draws is kept, as under `vmap` of a `cond`."""
    a, b = downstream(first.outputs), downstream(second.outputs)
    meetings = (s for s in tape.steps if not (a.isdisjoint(s.inputs) or b.isdisjoint(s.inputs)))
    return any(
        s.name == "select_n" and s.inputs[0] not in a | b for s in itertools.islice(meetings, 1)
    )


def _is_one_call(first: SourceInfo, second: SourceInfo) -> bool:
    """Whether one call of the user's made both draws, as against a loop of such calls."""
    if first.sites != second.sites:
        return False
    in_its_own_loop = not {"scan", "while_loop"}.isdisjoint(first.library)
    return in_its_own_loop or first.library != second.library and not first.sites[0].is_in_a_loop()


def _twice(tape: Tape, first: Use, second: Use) -> Remark:
    earlier, later, say = first.step.source, second.step.source, finding
    if first.step is second.step:
        evidence = f"`{first.verb}` is given a batch of keys in which some are the same."
        return finding("key-reuse", evidence, later.sites)
    if _is_one_call(earlier, later):
        return fact("key-reuse", "Inside this one call, a library uses a key twice.", later.sites)
    evidence = f"`{second.verb}` is given a key that `{first.verb}` already used"
    if (a := first.parent) and (b := second.parent) and a is not b:
        if a.name != b.name:
            evidence = f"`fold_in(key, i)` gives the same key as `split(key)[i]`, so {evidence}"
            say = fact
        elif b.name == "random_split" and b.source.sites:
            evidence = "Two splits of one key give the same keys, and this key was already split"
            earlier, later = a.source, b.source
    if _are_alternatives(tape, first.step, second.step):
        say = fact
    where = "on this line" if earlier.where == later.where else f"at {earlier.where}"
    sites = *later.sites, *second.step.source.sites, *first.step.source.sites
    return say("key-reuse", f"{evidence} {where}.", sites)


@check("key-reuse")
def key_reuse(case: Case) -> Iterator[Remark]:
    tape, uses = case.tape, _uses(case)
    pairs = {}  # by their call sites, so that a loop is judged once
    for first, second in itertools.chain(*map(itertools.pairwise, uses.values())):
        if not first.verb == second.verb == "split":  # judged by the draws that follow
            pairs.setdefault((first.step.source.sites, second.step.source.sites), (first, second))
    yield from (_twice(tape, *pair) for pair in itertools.islice(pairs.values(), 20))

    for content in itertools.chain(*(key_contents(value.data) for value in tape.results)):
        for use in uses.get((content, None), [])[:1]:
            children = key_contents(use.step.outputs[0].data)  # which may have a counter folded in
            if use.verb != "split" or any((child, None) in uses for child in children):
                evidence = f"The key that `{use.verb}` uses here is also returned"
                evidence += ", so the next call will use it again."
                yield finding("key-reuse", evidence, use.step.source.sites)
    drawn = {
        key: use for (key, clone), (use, *_) in uses.items() if not clone and use.verb != "split"
    }
    for use in drawn.values():
        if "vmap" in use.step.source.transforms and use.key.data.ndim == 0:
            evidence = f"`{use.verb}` has one key for a whole `vmap`, and gives each item the same."
            yield fact("key-reuse", evidence, use.step.source.sites)
    if case.history:
        yield from _at_every_call(case, case.history, drawn)


def _may_move_on(case: Case, use: Use) -> bool:
    """Whether a changing argument makes the key or picks from its numbers, as in an epoch."""
    changing = downstream(argument for argument, since in case.since.items() if since > 1)
    table = downstream(use.step.outputs) - changing
    picks = (s for s in case.tape.named("gather", "dynamic_slice") if s.inputs[0] in table)
    return use.key in changing or any(not changing.isdisjoint(s.inputs) for s in picks)


def _at_every_call(case: Case, history: History, drawn: dict[bytes, Use]) -> Iterator[Remark]:
    always = history.memory["keys"] = drawn.keys() & history.memory.get("keys", drawn)
    if history.calls < ENOUGH_CALLS:
        return
    for use in {u.step.source.sites: u for key, u in drawn.items() if key in always}.values():
        if _may_move_on(case, use):
            evidence = f"`{use.verb}` has one key for the first {history.calls} calls."
            evidence += " An argument that changes goes into that key, or picks from its numbers."
            yield fact("key-reuse", evidence, use.step.source.sites)
            continue
        sites, given = use.step.source.sites, [x.name for x in upstream([use.key]) if x.name]
        evidence = f"`{use.verb}` is given the same key at every call, and gives the same numbers."
        if given:
            evidence += f" It is at {sites[0]}, and its key comes from {listing(sorted(given))}."
        learns = history.trains and max(history.since, default=1) > 1
        say = finding if learns or history.fed_back and len(history.since) > 1 else fact
        remark = say("key-reuse", evidence, (*case.outer.sites[:1], *sites) if given else sites)
        if not remark.is_ignored:
            yield remark
            return  # the other draws most likely come from the same key
