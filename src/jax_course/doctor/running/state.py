"""Which of a function's results is the next value of which argument."""

from typing import NamedTuple

from jax.tree_util import keystr

from jax_course.doctor.running.call import Call, Trace
from jax_course.doctor.running.numpy_rules import UNCHANGED
from jax_course.doctor.running.tape import Tape, Value, closure

KEEPING = UNCHANGED | {"convert_element_type", "broadcast_in_dim", "concatenate", "keep"}
KEEPING |= {"rem", "tanh", "logistic"}  # these hold it in a range
ADDING = {"add", "max", "min", "select_n"}
WRITING = {"scatter", "scatter-add", "dynamic_update_slice"}


class Pair(NamedTuple):
    index: int  # among the traced leaves
    old: Value
    new: Value


def _terms(value: Value) -> list[tuple[Value, int]]:
    """What this value adds up, with signs. `0.9 * total + x` brings `total` up to date."""
    step, inputs = value.maker, list(value.inputs)
    if step is None or step.source.backward:
        return []
    if step.name == "iterations":  # of a loop: the same part of the carry
        at = step.params["fixed"] + step.outputs.index(value)
        return [(term, 1) for term in inputs[at : at + 1]]
    if step.name in WRITING:
        return [(inputs[0], 1)]
    if step.name in ("sub", "neg"):
        return [*((term, 1) for term in inputs[:-1]), (inputs[-1], -1)]
    if step.name in ("mul", "div"):
        ways = [inputs, inputs[::-1]] if step.name == "mul" else [inputs]
        return [(term, -1 if by.data.real < 0 else 1) for term, by in ways if by.data.ndim == 0]
    return [(term, 1) for term in inputs] if step.name in KEEPING | ADDING else []


def _added_into(value: Value) -> set[Value]:
    """All that goes into a value with a plus sign, however the sum is written."""
    signed = closure([(value, 1)], lambda x: ((term, x[1] * sign) for term, sign in _terms(x[0])))
    return {term for term, sign in signed if sign > 0}


def pairs(call: Call, trace: Trace, tape: Tape) -> list[Pair]:
    """Match by the path of an NNX variable, by the arithmetic, or else by a name in a container."""
    arguments = dict(zip(call.traced, tape.arguments, strict=True))
    index = {value: i for i, value in enumerate(tape.arguments)}
    changed_in_place = zip(trace.after, tape.results[len(trace.returned) :], strict=True)
    found = {arguments[path]: new for path, new in changed_in_place if path in arguments}
    holders = {path[0] for path in trace.after if path[:-1] in call.variables}
    found |= {
        old: old for path, old in arguments.items() if path[0] in holders and old not in found
    }

    named = {keystr(p[1:]): v for p, v in arguments.items() if not hasattr(p[-1], "idx")}
    candidates = {}
    for path, new in zip(trace.returned, tape.results, strict=False):
        olds = sorted(_added_into(new) & index.keys(), key=index.__getitem__)
        same_name = [named[key] for key in map(keystr, (path, path[1:])) if key in named]
        if olds or new.made_by == "mark":  # a gradient has its parameter's name, and is no update
            olds = [old for old in same_name if old in olds] or olds
        else:
            olds = same_name
        candidates[new] = [old for old in olds if old.data.ndim == new.data.ndim]
    for new, olds in sorted(candidates.items(), key=lambda item: len(item[1])):
        found |= dict.fromkeys([old for old in olds if old not in found][:1], new)
    return sorted(Pair(index[old], old, new) for old, new in found.items())
