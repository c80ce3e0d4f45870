"""`unused`: work that reaches no result, such as a gradient, an update or a mask."""

from collections import defaultdict
from collections.abc import Iterator

from jax_course.doctor.checks import Case, Remark, check, fact
from jax_course.doctor.checks.updates import sounds_in_place
from jax_course.doctor.running.tape import downstream, upstream

MOST_FACTS = 2


@check("unused")
def unused(case: Case) -> Iterator[Remark]:
    needed, by_site = upstream(case.tape.outcomes), defaultdict(list)
    used = {g.source for g in case.taken if any(leaf.gradient in needed for leaf in g.leaves)}
    for source in {gradient.source for gradient in case.taken} - used:
        yield fact("unused", "The gradient that is taken here reaches no result.", source.sites)

    for step in case.tape.steps:
        by_site[case.inside(step.source.sites)].append(step)
    # In a loop, everything comes of an earlier gradient.
    gradients = [x.gradient for g in case.taken for x in g.leaves if len(case.taken) <= len(used)]
    learned, found = downstream(gradients), []
    for sites, steps in by_site.items():
        values = [value for step in steps for value in step.outputs]
        readers = {case.inside(step.source.sites) for value in values for step in value.readers}
        is_an_end = readers <= {sites} and all(step.outputs for step in steps)
        if sites and is_an_end and needed.isdisjoint(values):
            dropping = [site for site in sites if site.throws_result_away()]
            if dropping and any(map(sounds_in_place, steps)):
                continue  # that is a `discarded-update`
            # A helper often returns more than one of its callers wants.
            if dropping or not sites[0].is_returned() or not learned.isdisjoint(values):
                found.append((*dropping[:1], *sites))
    for sites in found[:MOST_FACTS]:
        more = f" That is so in {len(found)} places." if len(found) > MOST_FACTS else ""
        yield fact("unused", f"What is computed here reaches no result.{more}", sites)
