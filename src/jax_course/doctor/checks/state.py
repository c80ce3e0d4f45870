"""`unchanged` and `not-fed-back`: a step's new state is dropped, inside the step or after it."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from jax_course.doctor.checks import Case, Remark, check, fact, listing
from jax_course.doctor.running.history import ENOUGH_CALLS
from jax_course.doctor.running.operations import key_contents
from jax_course.doctor.running.tape import downstream, identical


def _summary(case: Case, indices: list[int]) -> str:
    """The names of some leaves. If they are many, one name stands for all that are under it."""
    names = case.call.names
    if len(indices) <= 3:
        return listing(names[i] for i in indices)
    others = [name for i, name in enumerate(names) if i not in indices]
    groups = defaultdict(list)
    for name in (names[i] for i in indices):
        stems = [name[:end] for end, sign in enumerate(name) if sign in ".["]
        whole = (s for s in stems if not any(o.startswith((f"{s}.", f"{s}[")) for o in others))
        groups[next(whole, name)].append(name)
    return listing(sorted(groups, key=lambda stem: -len(groups[stem])))


@check("unchanged")
def unchanged(case: Case) -> Iterator[Remark]:
    same = [pair for pair in case.pairs if identical(pair.old.data, pair.new.data)]
    if history := case.history:  # where other checks follow keys, and what is only still for now
        is_a_step = history.calls == 1 and (case.taken or case.call.names == case.call.own_names)
        is_a_step = is_a_step and len(same) < len(case.pairs)
        same = [p for p in same if is_a_step and p.old is p.new and not key_contents(p.old.data)]
    readers = [step for pair in same for step in pair.old.readers if case.inside(step.source.sites)]
    if readers or same and not history:
        readers.sort(key=lambda s: s.name not in ("add", "mul") or bool(s.source.transforms))
        evidence = f"Came back unchanged: {_summary(case, [pair.index for pair in same])}."
        yield fact("unchanged", evidence, readers[0].source.sites if readers else ())


@check("not-fed-back", needs_a_run=True)
def not_fed_back(case: Case) -> Iterator[Remark]:
    history = case.history
    if not history:
        return
    updated = [pair for pair in case.pairs if not identical(pair.old.data, pair.new.data)]
    earlier = history.memory.setdefault("updated", {pair.index for pair in updated})
    kept = {x for index, x in enumerate(case.tape.results) if index in history.fed_back}
    dropped = [p for p in updated if p.index in earlier and p.new not in kept]
    dropped = [p for p in dropped if case.since[p.old] == 1 and history.calls >= ENOUGH_CALLS]
    learned = downstream(leaf.gradient for each in case.taken for leaf in each.leaves)
    unless = None
    if any(pair.new in learned for pair in dropped):
        # A loop that times a step, or adapts a trained model to each task, looks much the same.
        is_a_fault = history.fed_back or max(history.since) > 1 and not history.follows_training
    else:  # and so does a rollout, or a recurrent network, that starts afresh
        is_a_fault = history.fed_back and not case.taken
        unless = partial(history.has_moved, [pair.index for pair in dropped], 1)  # then it is data
    if dropped:
        evidence = f"It returns a new value for {_summary(case, [p.index for p in dropped])},"
        evidence += " and every call is given the first one again."
        yield Remark("not-fed-back", evidence, case.outer.sites, bool(is_a_fault), unless)
