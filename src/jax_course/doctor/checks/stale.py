"""`stale`: what JAX remembers of a function is not what tracing it now would give."""

from collections.abc import Iterator

import jax
import numpy as np

from jax_course.doctor.checks import Case, Remark, check, finding, listing
from jax_course.doctor.running.call import Call, Trace, is_array
from jax_course.doctor.running.captured import is_jitted
from jax_course.doctor.running.difference import Difference, difference
from jax_course.doctor.running.jaxprs import as_function, inner
from jax_course.doctor.running.operations import is_float, to_numpy
from jax_course.doctor.running.tape import identical


def _frozen_array(call: Call, old: Trace) -> Iterator[Remark]:
    """A trace shares a NumPy array's memory, but the compiled program has a copy of it."""
    arrays = [t for t in call.things if isinstance(t.value, np.ndarray) and t.sites]
    if not (arrays and is_jitted(call.f)) or old.jaxpr.effects or old.after:
        return
    try:
        with jax.no_tracing(True):
            call.apply(call.given, call.f.trace)
    except RuntimeError:  # it has not been called with arguments like these
        return
    compiled = filter(is_array, jax.tree.leaves(call.run_eagerly()))
    traced = jax.jit(as_function(old.jaxpr))(*call.traced.values())
    for x, y in zip(map(to_numpy, compiled), map(to_numpy, traced), strict=True):
        close = is_float(x) and np.allclose(x, y, 1e-3, 1e-3 * np.abs(x).max(initial=0), True)
        if not (close or identical(x, y)):
            words = Difference((), x, y).words("its result", "a new compilation's")
            names = listing(thing.name for thing in arrays)
            evidence = f"It was compiled with a copy of {names}, which has changed since: {words}."
            yield finding("stale", evidence, arrays[0].sites)


@check("stale", needs_values=False)
def stale(case: Case) -> Iterator[Remark]:
    call, history, jaxpr = case.call, case.history, case.trace.jaxpr
    changed = history.captured.changed() if history else []
    if case.changed or not any(map(inner, jaxpr.eqns)):
        return  # it is impure, or there is nothing of which JAX keeps a trace
    if history and not (changed and call.can_run_again(history.changed_by_first_call)):
        return
    if history and not history.changes.issuperset(thing.name for thing in changed):
        return  # the change came after the last call

    def trace(fresh: bool) -> Trace:
        with call.undoing_changes():
            return call.trace(fresh)

    old, new = (case.trace, trace(fresh=True)) if history else (trace(fresh=False), case.trace)
    if not (found := difference(old.jaxpr, new.jaxpr, case.outer)):
        yield from _frozen_array(call, old)
    elif not difference(new.jaxpr, (case.second_trace or trace(fresh=True)).jaxpr, case.outer):
        evidence = f"JAX reuses an earlier trace: {found.words('that trace', 'a new one')}."
        lines = [site.lineno for site in found.sites[:1]]
        here = [t for t in call.things if t.sites and t.sites[0].lineno in lines]
        if changed:
            evidence += f" Since then, {listing(sorted({t.name for t in changed}))} changed."
        elif names := [t.name for t in here if is_array(t.value) or np.isscalar(t.value)]:
            evidence += f" This line reads {listing(names, 3)} from outside the function."
        yield finding("stale", evidence, found.sites)
