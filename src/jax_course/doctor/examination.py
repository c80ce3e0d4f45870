"""The order of work in `diagnose`: trace twice, run once, and put every check to the result."""

import sys
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np

from jax_course.doctor import untraceable
from jax_course.doctor.case import Case, DoesNotApply
from jax_course.doctor.checks import every_check
from jax_course.doctor.report import Gap, Notes, Report, first_line, listing
from jax_course.doctor.running.call import Call
from jax_course.doctor.running.captured import code_of
from jax_course.doctor.running.quiet import quietly
from jax_course.doctor.source import definition, sites_of
from jax_course.doctor.user_code import claiming

NO_VALUES = "no values were examined"
OLDEST_JAX = (0, 10, 2)


def works_with_this_jax(notes: Notes) -> bool:
    """If the doctor does not, that is noted as a failure."""
    if is_too_old := jax.__version_info__ < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        why = f"the doctor needs JAX {oldest} or later, and this is {jax.__version__}"
        notes.fail(NO_VALUES, f"Anything, since {why}.")
    return not is_too_old


def examine(f: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Report:
    if not callable(f):
        raise TypeError(
            f"diagnose takes a function and then its arguments, and was given {type(f).__name__}. "
            "Write diagnose(f, x), and not diagnose(f(x))."
        )
    notes, code = Notes(), code_of(f)
    with claiming(code.co_filename if code else ""):
        call = Call(f, args, kwargs, numbers=(float,))
        if not works_with_this_jax(notes):
            return notes.report(call.name)
        outer = (*definition(code), *sites_of(sys._getframe()))
        with call.undoing_changes():
            try:
                case = _trace_twice(call)
            except Exception as error:
                case, why = None, first_line(error)
            if case is None:  # a function that fails when it is simply called raises its own error
                notes.add(untraceable.look(call), outer)
                notes.checked = dict.fromkeys(["discarded-update", "impure", "nan"])
                gap = f"All but its results, since it cannot be traced: {why}"
                notes.fail("it cannot be traced, so most checks could not run", gap)
            elif why := put_checks(case, notes, outer):
                notes.fail(NO_VALUES, f"Its values, since {why}.")
        note_what_was_left(call, notes)
        return notes.report(f"{call.name}, on these arguments")


def _trace_twice(call: Call) -> Case:
    """A function may fill a cache when first traced. It is impure if it changes things again."""
    with call.undoing_changes() as start:
        try:
            trace = call.trace(fresh=True)
        except Exception:
            start.restore()
            call.choose_traced(numbers=())  # a float may be static, or be used in an `if`
            trace = call.trace(fresh=True)
        if leaked := start.holding_tracers():
            start.restore()
        with call.undoing_changes() as middle:
            second = call.trace(fresh=True)
            return Case(call, trace, leaked or middle.changed_by_us(), second_trace=second)


@contextmanager
def undisturbed() -> Generator[None]:
    """The user's debugging switches are not meant for what the doctor computes."""
    switches = [jax.debug_nans, jax.debug_infs, jax.debug_key_reuse, jax.log_compiles]
    with ExitStack() as stack, np.errstate(all="ignore"), jax.transfer_guard("allow"), quietly():
        for switch in switches:
            stack.enter_context(switch(False))
        yield


def put_checks(case: Case, notes: Notes, outer: Any = ()) -> str | None:
    """Note what each check says. Return the reason, if the values could not be examined."""
    with undisturbed():
        try:
            gaps, why = case.tape.gaps, None
        except Exception as error:
            gaps, why = [], first_line(error)
        for look, kinds, needs_values, needs_a_run in every_check():
            try:
                if not (why and needs_values) and (case.history or not needs_a_run):
                    notes.add(look(case), outer)
                    notes.checked |= dict.fromkeys(kinds)
            except DoesNotApply as reason:
                notes.add(map(Gap, reason.args))
            except Exception as error:  # what the other checks find is still worth having
                gap = f"{kinds[0]}, whose check crashed: {first_line(error)}"
                notes.fail("a check crashed", gap)
    notes.add(map(Gap, gaps))
    return why


def note_what_was_left(call: Call, notes: Notes) -> None:
    if call.not_undone:
        names = listing(sorted(call.not_undone))
        gap = f"Changes to {names}, which another thread or a signal handler may have made."
        notes.add([Gap(f"{gap} They were not undone.")])
