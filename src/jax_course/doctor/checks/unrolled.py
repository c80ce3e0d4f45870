"""`unrolled-loop`: a Python loop leaves a copy of its body in the jaxpr for each iteration."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from jax_course.doctor.checks import Case, Remark, check, fact, finding
from jax_course.doctor.running.jaxprs import Jaxpr, SourceInfo, holds_users_code, inner, walk
from jax_course.doctor.running.numpy_rules import MOVES
from jax_course.doctor.source import CallSite

MANY_ITERATIONS = 200
SOME_ITERATIONS, MANY_EQUATIONS = 64, 2_000  # fewer count, if they come to this many equations


def _loops(jaxpr: Jaxpr, leaves: int, is_outermost: bool) -> Iterator[Remark]:
    made: dict[tuple[CallSite, ...], Counter] = defaultdict(Counter)
    calls_jit = False
    for eqn in jaxpr.eqns:
        source, name = SourceInfo().then(eqn), eqn.primitive.name
        if source.sites and not source.backward:
            made[tuple(dict.fromkeys(source.sites))][name] += 1  # a recursion repeats its sites
            calls_jit = calls_jit or name == "jit" and holds_users_code(inner(eqn)[0])

    repeated: dict[int, list[tuple[CallSite, int]]] = defaultdict(list)
    for sites, counts in made.items():
        sums = [n for name, n in counts.items() if name not in MOVES | {"convert_element_type"}]
        iterations = min(sums or counts.values())  # one call makes several, so go by the rarest
        if iterations >= SOME_ITERATIONS:
            # With no `for` or `while`, the loop is in `sum` or `reduce`, or is a recursion.
            others = sites if sums and leaves < SOME_ITERATIONS else ()
            for site in [*filter(CallSite.is_in_a_loop, sites), *others][:1]:
                repeated[iterations].append((site, counts.total()))

    for iterations, found in repeated.items():
        sites, size = [site for site, _ in found], sum(count for _, count in found)
        if iterations < MANY_ITERATIONS and size < MANY_EQUATIONS:
            continue
        if iterations <= leaves <= 4 * iterations:
            evidence = f"A Python loop runs this line {iterations:,} times during tracing,"
            yield fact("unrolled-loop", f"{evidence} perhaps over the {leaves:,} leaves.", sites)
        elif calls_jit and is_outermost:
            evidence = f"A Python loop calls a jitted function {iterations:,} times."
            yield fact("unrolled-loop", f"{evidence} Keep it outside jit.", sites)
        else:
            evidence = f"A Python loop runs this line {iterations:,} times during tracing"
            yield finding("unrolled-loop", f"{evidence}, and leaves {size:,} operations.", sites)


@check("unrolled-loop", needs_values=False)
def unrolled_loops(case: Case) -> Iterator[Remark]:
    whole = case.trace.jaxpr
    for jaxpr in [whole, *(part for eqn, _ in walk(whole) for part in inner(eqn))]:
        if len(jaxpr.eqns) >= SOME_ITERATIONS and not (case.history and jaxpr is whole):
            yield from _loops(jaxpr, len(case.call.traced), jaxpr is whole)
