"""Run a jaxpr one equation at a time, going inside calls and branches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_course.doctor.internals import CALLS, is_only_an_effect
from jax_course.doctor.running import jaxprs, operations
from jax_course.doctor.running.gradients import is_a_mark
from jax_course.doctor.running.jaxprs import Equation, Jaxpr, SourceInfo, bare
from jax_course.doctor.running.operations import Operation, to_numpy
from jax_course.doctor.running.tape import Step, Tape, Value

MOST_STEPS = 300_000
MOST_BYTES = 2e9

EFFECTS = {"io_callback", "get", "swap", "addupdate", "new_ref", "freeze"}


class TooLarge(Exception):
    """The run would not fit in the limits."""


class Interpreter:
    """`rules` has a function for each primitive, such as `scan`, that another module goes into."""

    def __init__(self, rules: Mapping[str, Callable[..., list[Value]]]) -> None:
        self.rules = rules
        self.tape = Tape()
        self.idling = False
        self.untaken: dict[tuple[int, SourceInfo], set[Jaxpr]] = {}  # the branches of each cond
        self.cache: dict[Any, Any] = {}  # what is worked out once for an equation in a loop

    def whole(
        self, jaxpr: Jaxpr, arguments: Sequence[Any], names: Sequence[str], outer: SourceInfo
    ) -> Tape:
        """Run a whole function, and return the record."""
        tape = self.tape
        for data, var, name in zip(arguments, bare(jaxpr).invars, names, strict=True):
            tape.arguments.append(Value(self.constant(data, var.aval).data, name=name))
        tape.constants.clear()
        tape.results = self.run(jaxpr, tape.arguments, outer)
        for (_, source), branches in self.untaken.items():
            if any(map(jaxprs.holds_users_code, branches)) and not source.backward:
                tape.gaps.append(f"A branch at {source.where}, which these arguments do not take.")
        return tape

    def constant(self, data: Any, aval: Any) -> Value:
        """A value from outside. A ref is copied, so that the user's is not written to."""
        key = ("constant", id(data), aval)
        if key not in self.cache:
            if isinstance(data, jax.Ref):
                value = Value(jax.new_ref(data[...]))
            elif isinstance(data, jax.Array):
                value = Value(to_numpy(data))
            else:
                value = Value(np.asarray(data).astype(aval.dtype, copy=False))
            self.cache[key] = value, data  # `data` is kept so that its id is not used again
            self.tape.constants.append(value)
        return self.cache[key][0]

    def record(
        self, name: str, do: Operation, inputs: Sequence[Value], source: SourceInfo, **params: Any
    ) -> list[Value]:
        """Do one operation, and put it on the tape."""
        tape, step = self.tape, Step(name, params, source, do, inputs, idling=self.idling)
        step.outputs = [Value(data, step) for data in do(*[x.data for x in inputs])]
        for value in inputs:
            value.readers.append(step)
        tape.steps.append(step)
        if name not in ("broadcast_in_dim", "reshape", "transpose", "mark"):  # these copy nothing
            tape.bytes += sum(getattr(value.data, "nbytes", 0) for value in step.outputs)
        if len(tape.steps) > MOST_STEPS or tape.bytes > MOST_BYTES:
            limits = f"{MOST_STEPS:,} operations or {MOST_BYTES / 1e9:g} GB of values"
            raise TooLarge(f"it takes over {limits}. Try it with smaller arrays")
        return list(step.outputs)

    def decide(self, choice: Value, source: SourceInfo, operands: Sequence[Value] = ()) -> Any:
        """Note that what runs next, on these operands, depends on this value."""
        self.record("decide", lambda *_: [], [choice, *operands], source)
        return choice.data

    def start(self, jaxpr: Jaxpr, inputs: Sequence[Value]) -> dict[Any, Value]:
        known = dict(zip(bare(jaxpr).invars, inputs, strict=True))
        return known | {v: self.constant(x, v.aval) for v, x in jaxprs.constants(jaxpr).items()}

    def read(self, known: dict[Any, Value], atoms: Sequence[Any]) -> list[Value]:
        return [self.constant(v.val, v.aval) if jaxprs.is_literal(v) else known[v] for v in atoms]

    def run(self, jaxpr: Jaxpr, inputs: Sequence[Value], outer: SourceInfo) -> list[Value]:
        known = self.start(jaxpr, inputs)
        for eqn in jaxpr.eqns:
            key = ("source", id(eqn), id(outer))
            if key not in self.cache:
                self.cache[key] = outer.then(eqn), outer
            outputs = self.apply(eqn, self.read(known, eqn.invars), self.cache[key][0])
            known.update(zip(eqn.outvars, outputs, strict=True))
        return self.read(known, bare(jaxpr).outvars)

    def apply(self, eqn: Equation, inputs: list[Value], source: SourceInfo) -> list[Value]:
        name = eqn.primitive.name
        if operations.is_a_sampler(eqn):
            sampler = eqn.params["name"].strip("_")
            return self.record("draw", self.operation(eqn), inputs, source, sampler=sampler)
        if name in CALLS:
            return self.run(jaxprs.inner(eqn)[0], inputs, source)
        if name == "cond":
            branches = eqn.params["branches"]
            taken = branches[int(self.decide(inputs[0], source, inputs[1:]))]
            self.untaken.setdefault((id(eqn), source), set(branches)).discard(taken)
            return self.run(taken, inputs[1:], source)
        if is_only_an_effect(eqn):
            return self.record("effect", lambda *_: [], inputs, source)  # nothing is printed
        return self.rules.get(name, Interpreter.as_one_step)(self, eqn, inputs, source)

    def as_one_step(self, eqn: Equation, inputs: list[Value], source: SourceInfo) -> list[Value]:
        name, is_new = eqn.primitive.name, id(eqn) not in self.cache
        # The `add` that a `scatter-add` holds is JAX's own, though the user's line made it.
        functions = (f for f in jaxprs.inner(eqn) if len(list(jaxprs.walk(f))) > 1)
        if is_new and any(map(jaxprs.holds_users_code, functions)):
            self.tape.gaps.append(f"The inside of the `{name}` at {source.where}.")
        name = "effect" if name in EFFECTS else "mark" if is_a_mark(eqn) else name
        outputs = self.record(name, self.operation(eqn), inputs, source)
        self.tape.steps[-1].eqn, self.tape.steps[-1].params = eqn, eqn.params
        return outputs

    def operation(self, eqn: Equation) -> Operation:
        if id(eqn) not in self.cache:
            self.cache[id(eqn)] = operations.operation(eqn)
        return self.cache[id(eqn)]
