"""All that a check is given about one call."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
from jax.tree_util import keystr

from jax_course.doctor.report import first_line
from jax_course.doctor.running import loops, shards
from jax_course.doctor.running.call import Call, Trace
from jax_course.doctor.running.captured import Thing
from jax_course.doctor.running.gradients import Gradient, gradients_on
from jax_course.doctor.running.history import History
from jax_course.doctor.running.interpreter import Interpreter
from jax_course.doctor.running.jaxprs import SourceInfo, walk
from jax_course.doctor.running.operations import is_float
from jax_course.doctor.running.state import Pair, pairs
from jax_course.doctor.running.tape import Tape, Value
from jax_course.doctor.source import CallSite

RULES = {"scan": loops.scan, "while": loops.while_loop, "shard_map": shards.shard_map}


class DoesNotApply(Exception):
    """A check has nothing to look at. The report lists this, and it is no failure."""


@dataclass
class Case:
    call: Call
    trace: Trace
    changed: list[Thing]  # the captured state that tracing changes
    outer: SourceInfo = field(default_factory=SourceInfo)  # where a program makes the call
    history: History | None = None  # in a run, and not in `diagnose`
    memory: dict[str, Any] = field(default_factory=dict)  # which all the cases of a run share
    second_trace: Trace | None = None  # in `diagnose`

    def run(self, trace: Trace) -> Tape:
        values = list(self.call.traced.values())
        if self.history and any(
            e.primitive.name == "io_callback" and e.outvars for e, _ in walk(trace.jaxpr)
        ):
            raise DoesNotApply("its `io_callback` would be called again")
        return Interpreter(RULES).whole(trace.jaxpr, values, self.call.names, self.outer)

    def inside(self, sites: tuple[CallSite, ...]) -> tuple[CallSite, ...]:
        """Of a step's call sites, those that are within the function."""
        return sites[: len(sites) - len(self.outer.sites)]

    @cached_property
    def tape(self) -> Tape:
        return self.run(self.trace)

    @cached_property
    def pairs(self) -> list[Pair]:
        """Each leaf of the arguments for which a result is the next value."""
        return pairs(self.call, self.trace, self.tape)

    @cached_property
    def since(self) -> dict[Value, int]:
        """In a run, the call from which each leaf of the arguments has stood still."""
        if not self.history:
            return {}
        return dict(zip(self.tape.arguments, self.history.since, strict=True))

    @cached_property
    def taken(self) -> list[Gradient]:
        """The gradients that the function takes."""
        return gradients_on(self.tape)

    @cached_property
    def gradients(self) -> list[Gradient]:
        """Those, and in `diagnose` the one that `grad` would take, if it looks like a loss."""
        if self.history and not self.taken:
            unmarked = [step.source for step in self.tape.steps if step.source.backward][:1]
            raise DoesNotApply(*(f"The derivative at {s.where}, but for NaNs." for s in unmarked))
        if self.history:
            return self.taken
        first: Any = self.tape.results[0].data if self.trace.returned else None
        paths = [[getattr(key, "idx", key) for key in path] for path in self.trace.returned]
        has_aux = paths[:1] == [[0]] and not self.taken
        if not (is_float(first) and first.shape == () and (has_aux or paths == [[]])):
            why = "its result is not one float"
        elif not (chosen := self._parameters()):
            why = "its first argument holds no floats"
        else:
            try:
                return [*self.taken, *self._supposed(chosen, has_aux)[-1:]]
            except Exception as error:
                why = f"`grad` does not take it: {first_line(error)}"
        if self.taken:
            return self.taken
        raise DoesNotApply(f"Its gradient, since {why}.")

    def _parameters(self) -> list[Any]:
        """The paths of the leaves that would be trained: no counters, statistics or moments."""
        chosen = {}
        for path, value in zip(self.call.traced, self.tape.arguments, strict=True):
            box = self.call.variables.get(path[:-1])
            trained = box is None or any(cls.__name__ == "Param" for cls in type(box).__mro__)
            if path[0].idx == 0 and is_float(value.data) and value.data.size and trained:
                chosen.setdefault(path if box is None else id(box), path)
        under_params = [p for p in chosen.values() if keystr(p[1:2], simple=True) == "params"]
        if 0 < len(under_params) < len(chosen):
            first = self.call.argument_names[0]
            self.tape.gaps.append(f"Its gradient by the parts of `{first}` other than `params`.")
        return under_params or list(chosen.values())

    def _supposed(self, chosen: list[Any], has_aux: bool) -> list[Gradient]:
        call = self.call

        def gradient(arguments: tuple) -> Any:
            leaves = dict(jax.tree.leaves_with_path(arguments))

            def loss(parameters: list[Any]) -> Any:
                new = leaves | dict(zip(chosen, parameters, strict=True))
                result = call.apply(call.arguments(new[path] for path in call.traced))
                return result[0] if has_aux else result

            return jax.grad(loss)([leaves[path] for path in chosen])

        with call.undoing_changes():
            return gradients_on(self.run(call.trace(fresh=True, apply=gradient)))
