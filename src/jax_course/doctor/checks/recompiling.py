"""`recompiles` and `compiles-twice`: a function is compiled more than once."""

from collections.abc import Iterator

from jax_course.doctor.checks import Case, Remark, check, fact, finding, first
from jax_course.doctor.running.history import type_of
from jax_course.doctor.running.jaxprs import bare

SOME_COMPILES, MANY_COMPILES = 4, 8


@check("recompiles", needs_values=False, needs_a_run=True)
def again_and_again(case: Case) -> Iterator[Remark]:
    if (history := case.history) and history.compiles >= SOME_COMPILES:
        (what, _), *_ = history.reasons.most_common() or [("a function inside it", 0)]
        evidence = f"It compiled in {history.compiles:,} of its first {history.calls:,} calls,"
        evidence += f" since {what} {history.example or 'is a new one'}."
        is_a_fault = history.compiles >= max(MANY_COMPILES, history.calls / 2)
        yield (finding if is_a_fault else fact)("recompiles", evidence, case.outer.sites)


def _retyped(case: Case) -> Iterator[Remark]:
    """It is a finding once a run has shown the second compilation, for another dtype."""
    history, jaxpr = case.history, bare(case.trace.jaxpr)
    avals = dict(zip(case.tape.results, (var.aval for var in jaxpr.outvars), strict=True))
    given = list(case.call.traced.values())
    for index, old, new in case.pairs:
        if new is not old and not isinstance(given[index], int | float):
            before, after = jaxpr.invars[index].aval, avals[new]
            if type_of(before) != type_of(after):
                evidence = (
                    f"`{old.name}` goes in as {type_of(before)}, and its update comes back as "
                    f"{type_of(after)}. Passed in again, that makes jit compile again."
                )
                say = finding if history and before.dtype != after.dtype else fact
                reason = f"the type of `{old.name}`"
                unseen = lambda reason=reason: history is not None and not history.reasons[reason]
                yield say("compiles-twice", evidence, new.source.sites)._replace(unless=unseen)


@check("compiles-twice")
def retyped(case: Case) -> list[Remark]:
    return first(_retyped(case))
