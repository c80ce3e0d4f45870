"""What the names in an expression stand for, in a frame that is running it. It imports no JAX."""

import ast
import inspect
from types import FrameType
from typing import Any


def names_in(frame: FrameType, node: ast.AST | None) -> tuple[set[str], set[str]]:
    """The variables and the attributes that it reads. With no source, all of its function's."""
    if node is None:
        code = frame.f_code
        return {*code.co_names, *code.co_varnames, *code.co_freevars}, set(code.co_names)
    heading = node.iter if isinstance(node, ast.For) else node  # a loop's body has no part in it
    read = [part for part in ast.walk(heading) if isinstance(getattr(part, "ctx", None), ast.Load)]
    variables = {part.id for part in read if isinstance(part, ast.Name)}
    return variables, {part.attr for part in read if isinstance(part, ast.Attribute)}


def _attribute(value: object, name: str) -> Any:
    """No property is run. An Optax optimiser is a named tuple of its functions."""
    return (getattr if isinstance(value, tuple) else inspect.getattr_static)(value, name, None)


def values_of(frame: FrameType, variables: set[str], attributes: set[str]) -> dict[str, Any]:
    """The values of such dotted names as `jax.nn.softmax` and `self.weights`."""
    scope = {**frame.f_globals, **frame.f_locals}
    found = latest = {name: scope[name] for name in variables & scope.keys()}
    for _ in range(4):
        latest = {
            f"{path}.{name}": _attribute(value, name)
            for path, value in latest.items()
            for name in attributes.intersection(object.__dir__(value))
        }
        found = found | latest
    return found
