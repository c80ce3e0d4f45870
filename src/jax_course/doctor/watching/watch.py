"""Make each watched call as the script would have, and examine some of them."""

from collections.abc import Generator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, TextIO

import jax

from jax_course.doctor.case import Case, DoesNotApply
from jax_course.doctor.examination import NO_VALUES, note_what_was_left, put_checks
from jax_course.doctor.report import Enough, Gap, Notes, finding, first_line, printable
from jax_course.doctor.running.captured import code_of
from jax_course.doctor.running.gradients import marking_gradients
from jax_course.doctor.running.jaxprs import SourceInfo, holds_users_code
from jax_course.doctor.running.quiet import quietly
from jax_course.doctor.source import sites_of
from jax_course.doctor.watching.patient import Function, Patient, not_finite

LARGE_STEPS, LARGE_BYTES = 4_000, 1e8  # beyond these, only the first and last calls are examined
SPARE_STEPS = 12_000  # for more of the first calls, since an index may overrun in only one of them
SURE_STEPS = 100  # before a finding that later calls could withdraw is printed


class Watch:
    def __init__(self, notes: Notes, most_calls: int | None, stream: TextIO) -> None:
        self.notes, self.most_calls, self.stream = notes, most_calls, stream
        self.patients: dict[Any, Patient] = {}
        self.doing = ""  # "doctor", or the `how` of the watched call that is under way
        self.compiles = self.steps = 0
        self.shown: set[Any] = set()  # the keys of the findings that have been printed
        self.memory: dict[str, Any] = {}

    def call(self, f: Function, args: tuple, kwargs: dict[str, Any], frame: FrameType) -> Any:
        __tracebackhide__ = True
        code = code_of(f.inside)  # so that a function that is made anew at each call is one patient
        name = getattr(f.inside, "__name__", None) or getattr(code, "co_name", "a function")
        key = f.how, name, id(code)
        patient = self.patients.get(key) or Patient(f, name, follows_training=self.steps > 0)
        if patient.ignored:
            return f.real(*args, **kwargs)
        if patient.history.calls == self.most_calls:
            self.notes.add([Gap(f"All after call {self.most_calls:,} of `{name}`.")])
            raise Enough
        with self.aside():
            patient.before(f, args, kwargs, frame)
        try:
            self.doing, compiles = f.how, self.compiles
            with marking_gradients():
                result = f.real(*args, **kwargs)
        finally:
            self.doing = ""
        with self.aside():
            self.patients[key] = patient
            if patient.after(result, has_compiled=self.compiles > compiles):
                patient.sites = sites_of(frame)
                self.examine(patient)
            self.steps += bool(patient.history.fed_back or patient.history.trains)
        return result

    @contextmanager
    def aside(self) -> Generator[None]:
        """For the doctor's own work. Nothing that goes wrong there may stop the script."""
        try:
            self.doing = "doctor"
            with jax.log_compiles(False), jax.transfer_guard("allow"), quietly():
                yield
        except Exception as error:
            self.notes.fail("a check crashed", f"Some calls, since {first_line(error)}")
        finally:
            self.doing = ""
        for key, remark in self.notes.remarks.items():
            is_sure = not remark.unless or (self.steps >= SURE_STEPS and not remark.is_withdrawn)
            if remark.is_a_finding and is_sure and key not in self.shown:
                self.shown.add(key)
                line = f"doctor: {self.notes.finding(remark).heading}: {remark.evidence}"
                print(printable(line), file=self.stream, flush=True)

    def examine(self, patient: Patient) -> None:
        """Put the checks to a function's latest call."""
        call, history = patient.latest(), patient.history
        patient.examined_at = history.calls
        history.sample(call)
        if "nan" in self.memory and not_finite(call.given)[0]:
            return  # there is nothing left to see but that NaN
        try:
            if history.how == "eager" and not call.can_run_again(history.changed_by_first_call):
                raise DoesNotApply("what it changes could not be put back")
            with call.undoing_changes():
                trace = call.trace(fresh=False)
        except Exception as error:
            why = f"it cannot be traced: {first_line(error)}"
        else:
            patient.ignored = not (patient.f.by_user or holds_users_code(trace.jaxpr))
            if patient.ignored:
                return
            outer = SourceInfo(patient.sites)
            case = Case(call, trace, history.changed_by_tracing, outer, history, self.memory)
            if not (why := put_checks(case, self.notes)):
                patient.examinations += 1
                tape = case.tape
                patient.is_large = len(tape.steps) > LARGE_STEPS or tape.bytes > LARGE_BYTES
                if tape.named("gather", "scatter", "dynamic_slice", "dynamic_update_slice"):
                    cost = 300 + len(tape.steps) + tape.bytes // 10**5
                    patient.spare_calls = SPARE_STEPS // cost
                history.trains |= any(leaf.given.name for g in case.taken for leaf in g.leaves)
                tape.release()
        note_what_was_left(call, self.notes)
        if why and not patient.examinations:
            patient.is_large = True
            self.notes.add([Gap(f"The values in `{patient.name}`, except for NaNs, since {why}.")])
        if why and patient.nans and "nan" not in self.memory:
            self.memory["nan"] = f"Call {history.calls:,} of `{patient.name}` gives a NaN."
            self.notes.add([finding("nan", self.memory["nan"], patient.sites)])

    def finish(self) -> None:
        """Examine the last calls. Of an eager one, what it captured may have changed by now."""
        patients = [patient for patient in self.patients.values() if not patient.ignored]
        for patient in patients:
            if patient.examined_at < patient.history.calls and patient.f.how != "eager":
                with suppress(KeyboardInterrupt), self.aside():
                    self.examine(patient)
        calls = sum(patient.history.calls for patient in patients)
        unseen = sum(patient.history.calls for patient in patients if not patient.examinations)
        if skipped := calls - sum(patient.examinations for patient in patients):
            self.notes.add([Gap(f"{skipped:,} of the {calls:,} calls, except for NaNs.")])
        if not patients:
            gap = "Anything, since no call of a jit, grad, vmap or lax loop that it made was seen."
            self.notes.fail(NO_VALUES, gap)
        elif unseen > calls / 2 and "nan" not in self.memory:
            self.notes.failures["most of its calls could not be examined"] = None
