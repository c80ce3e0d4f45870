"""`impure`: the function does something in Python that a compiled call would not repeat."""

import time
from collections.abc import Iterator

import numpy as np

from jax_course.doctor.checks import Case, Remark, check, fact, finding
from jax_course.doctor.running.call import Trace, is_array
from jax_course.doctor.running.captured import (
    Thing,
    code_of,
    generator_of,
    identity,
    is_jitted,
    is_variable,
    reachable,
)
from jax_course.doctor.running.difference import difference
from jax_course.doctor.running.history import History
from jax_course.doctor.running.jaxprs import Jaxpr, bare, is_literal, walk
from jax_course.doctor.running.snapshot import holds_a_tracer
from jax_course.doctor.user_code import is_users

ONCE = "Under jit, that happens once, during tracing, and not at each call."
CLOCKS = (time.time, time.time_ns, time.perf_counter, time.monotonic)
UNSEEN = (*CLOCKS, np.random.default_rng)  # these leave no change behind in captured state


def _holds_the_time(jaxpr: Jaxpr) -> bool:
    """Two readings of the clock are the same in 32 bits, so look for the time itself."""
    numbers = [v.val for eqn, _ in walk(jaxpr) for v in eqn.invars if is_literal(v)]
    return any(np.ndim(x) == 0 and abs(x - time.time()) < 600 for x in numbers if x != 0)


def _outside_jit(case: Case) -> set[str]:
    """The captured state of a function that is not one to compile.

    It calls a jitted function of the user's that cannot reach this state, or it takes no array.
    """
    call, jitted = case.call, {}
    for name, f, _ in call.things:
        if is_jitted(f) and (code := code_of(f)) and is_users(code.co_filename):
            jitted[name] = f
    if jitted and not is_jitted(getattr(call.f, "__func__", call.f)):
        return {t.name for t in call.things} - {t.name for t in reachable(jitted)}
    given = zip(call.argument_names, call.given, strict=True)
    takes_arrays = any(map(is_array, call.traced.values()))
    return {name for name, x in given if generator_of(x) and not takes_arrays}


@check("impure", needs_values=False)
def impure(case: Case) -> Iterator[Remark]:
    # Each of `np.random`'s functions is a method of one generator.
    named_last = sorted(case.changed, key=lambda thing: bool(thing.sites))
    once = {id(generator_of(thing.value) or thing.value): thing for thing in named_last}
    changed = [thing for thing in once.values() if not is_variable(thing.value)]
    if history := case.history:
        yield from _in_a_run(case, history, changed)
    elif second := case.second_trace:
        yield from _in_two_traces(case, second, changed)


def _does(thing: Thing) -> str:
    verb = "draws random numbers outside JAX, with" if generator_of(thing.value) else "changes"
    return f"It {verb} `{thing.name}`. {ONCE}"


def _in_a_run(case: Case, history: History, changed: list[Thing]) -> Iterator[Remark]:
    """There is only the program's own trace, in which a cache that is filled looks the same."""
    call = case.call
    loops = (eqn.primitive.name in ("scan", "while") for eqn, _ in walk(case.trace.jaxpr))
    is_repeated = history.calls > history.compiles or any(loops)
    if history.how == "eager" or not is_repeated or history.memory.get("impure"):
        return
    history.memory["impure"] = True
    callbacks = [eqn.params.get("callback") for eqn, _ in walk(case.trace.jaxpr)]
    reached = reachable({"callbacks": list(filter(None, callbacks))})
    at_each_call = {identity(thing.value) for thing in reached}
    for thing in changed:
        if identity(thing.value) in at_each_call and not holds_a_tracer(thing):
            continue
        say = finding if generator_of(thing.value) or holds_a_tracer(thing) else fact
        yield say("impure", _does(thing), (*thing.sites, *case.outer.sites))
    for name, value, sites in call.captured:
        if isinstance(value, Iterator) and sites and not hasattr(value, "write"):
            yield fact("impure", f"It reads the iterator `{name}`. {ONCE}", sites)
    is_suspect = any(thing.value is f for thing in call.captured for f in UNSEEN)
    if is_suspect and not changed and call.can_run_again(history.changed_by_first_call):
        with call.undoing_changes():
            traces = call.trace(fresh=True), call.trace(fresh=True)
        yield from _between(case, *traces)


def _between(case: Case, first: Trace, second: Trace) -> Iterator[Remark]:
    differs = difference(first.jaxpr, second.jaxpr, case.outer)
    clocks = [t for t in case.call.captured if any(t.value is f for f in CLOCKS)]
    if clocks and (differs or _holds_the_time(first.jaxpr)):
        yield finding("impure", f"It reads the clock. {ONCE}", clocks[0].sites)
    elif differs:
        evidence = f"Traced twice on the same arguments, {differs.words('one trace', 'the other')}."
        yield finding("impure", f"{evidence} Under jit, the first would be kept.", differs.sites)


def _in_two_traces(case: Case, second: Trace, changed: list[Thing]) -> Iterator[Remark]:
    call, jaxpr = case.call, case.trace.jaxpr
    for thing in changed:
        say = fact if thing.name in _outside_jit(case) else finding
        yield say("impure", _does(thing), thing.sites)
    if not changed:
        yield from _between(case, case.trace, second)

    # NNX's transformations carry such changes back to the caller, and JAX's do not.
    outputs = bare(jaxpr).outvars
    for path, var in zip(case.trace.after, outputs[len(case.trace.returned) :], strict=True):
        read = any(var is v for eqn in jaxpr.eqns for v in eqn.invars)
        if not (path[:-1] in call.variables or read or sum(var is v for v in outputs) > 1):
            evidence = f"It sets `{call.name_of(path)}` in its argument, and does not return it."
            yield finding("impure", f"{evidence} Under jit, the caller's is not changed.")

    if second.printed:
        yield fact("impure", f"It calls `print`. {ONCE}")
