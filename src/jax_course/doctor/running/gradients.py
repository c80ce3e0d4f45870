"""Mark each gradient while it is traced, and find the marks again on the tape.

A mark is a `checkpoint_name`, which changes no number and compiles to nothing.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import keystr

from jax_course.doctor import internals
from jax_course.doctor.running.jaxprs import Equation, SourceInfo
from jax_course.doctor.running.operations import is_float
from jax_course.doctor.running.tape import Tape, Value

MARK = "doctor"
_numbers = itertools.count()


class Leaf(NamedTuple):
    """One array by which a gradient is taken."""

    path: str  # in the pytree that `grad` was given
    given: Value  # the array, as the code around `grad` has it
    parameter: Value  # the same numbers, as the function inside has them
    gradient: Value

    @property
    def name(self) -> str:
        return self.given.name or f"the parameter {self.path}".rstrip()


class Gradient(NamedTuple):
    tape: Tape
    source: SourceInfo
    loss: Value
    leaves: list[Leaf]


def is_a_mark(eqn: Equation) -> bool:
    return eqn.primitive.name == "name" and str(eqn.params["name"]).startswith(f"{MARK} ")


def _marked(tree: Any, label: str) -> Any:
    def mark(path: Any, x: Any) -> Any:
        is_inexact = jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.inexact)
        return checkpoint_name(x, f"{label} {keystr(path)}") if is_inexact else x

    return jax.tree.map_with_path(mark, tree)


def _vjp(vjp: Callable[..., Any], f: Callable[..., Any], *primals: Any, **options: Any) -> Any:
    if not internals.is_tracing():
        return vjp(f, *primals, **options)
    label = f"{MARK} {next(_numbers)}"
    loss, pull_back, *aux = vjp(f, *_marked(primals, f"{label} parameter"), **options)
    marking = lambda seed: _marked(pull_back(seed), f"{label} gradient")
    vars(marking)["with_logs"] = getattr(pull_back, "with_logs", None)
    return _marked(loss, f"{label} loss"), marking, *aux


def marking_gradients() -> Any:
    return internals.intercepting_vjp(_vjp)


def _before_converting(value: Value) -> Value:
    while value.made_by == "convert_element_type" and is_float(value.inputs[0].data):
        value = value.inputs[0]
    return value


def gradients_on(tape: Tape) -> list[Gradient]:
    """Each gradient that was taken, in order, but not one that is itself differentiated."""
    marked: dict[tuple[str, str], dict[str, Value]] = defaultdict(dict)
    found: dict[Value, Gradient] = {}
    for step in tape.named("mark"):
        _, number, role, path = step.params["name"].split(" ", 3)
        marked[number, role][path] = value = step.outputs[0]
        parameter, loss = marked[number, "parameter"].get(path), marked[number, "loss"].get("")
        if role == "gradient" and parameter and loss and "jvp" not in step.source.transforms:
            given = _before_converting(parameter.inputs[0])
            leaf = Leaf(path.removeprefix("[0]"), given, parameter, value)
            found.setdefault(loss, Gradient(tape, step.source, loss, [])).leaves.append(leaf)
    return list(found.values())
