"""Where an error came from: the user's line, and what that line was asking of a library.

Outside IPython, JAX takes its own frames out of a traceback, so the last frame does not say who
raised the error. The expression that failed there, and the values that it names, still do.
"""

import ast
import inspect
import linecache
import sys
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Any

from jax_course.doctor.names import names_in, values_of
from jax_course.doctor.source import IN_A_CELL, call_site
from jax_course.doctor.user_code import is_users

JAX_AND_FRIENDS = {"jax", "flax", "optax", "orbax"}


@dataclass(frozen=True)
class FailedLine:
    """The last line of the user's in a traceback."""

    place: str = ""  # such as "train.py, line 12, in loss"; empty if no line is the user's
    source: str = ""
    called: tuple[str, ...] = ()  # the library functions that it called, as the user spelt them
    values: dict[str, Any] = field(default_factory=dict)  # by their dotted names
    uses: set[str] = field(default_factory=set)  # such as "scan", "inside flax", "vmap of grad"
    foreign: bool = False  # raised by a `raise` that JAX and its friends had no part in


def package(module: object) -> str:
    """The package of a module, given its name. jaxlib counts as jax."""
    return str(module).partition(".")[0].replace("jaxlib", "jax")


def home(value: object) -> str:
    """The name of the module that defines a value. A jitted function's is that of its `def`."""
    if isinstance(value, ModuleType):
        return value.__name__
    named = inspect.isroutine(value) or package(type(value).__module__) == "jax"
    return str(getattr(value if named or inspect.isclass(value) else type(value), "__module__", ""))


def _parts(module: str) -> list[str]:
    """Such as "scipy" and "sparse". JAX's inner layout is its own affair."""
    return ["jax"] if package(module) == "jax" else module.split(".")[:2]


def _packages_in(value: object, depth: int = 4) -> set[str]:
    """The packages that a value comes from, or its first few items if it is a container."""
    found = {type(value).__name__, *_parts(home(value))}
    found.update(package(parent.__module__) for parent in type(value).__mro__)
    if depth and isinstance(value, dict | list | tuple):
        for item in islice(value.values() if isinstance(value, dict) else value, 10):
            found |= _packages_in(item, depth - 1)
    return found


def _failed_node(step: TracebackType) -> ast.AST | None:
    """The expression that failed, or its statement if it is assigned to. None with no source."""
    around = call_site(step.tb_frame.f_code, step.tb_lasti).nodes
    return next((n for n in around if not isinstance(getattr(n, "ctx", None), ast.Store)), None)


def _callees(node: ast.AST | None) -> list[str]:
    """What a call goes through, from the outside in: `vmap(grad(f))(x)` gives vmap, grad and f."""
    callees = []
    node = node.func if isinstance(node, ast.Call) else None
    while isinstance(node, ast.Call):
        callees.append(ast.unparse(node.func))
        node = node.args[0] if node.args else None
    return [*callees, ast.unparse(node)] if node else callees


def _is_a_librarys(value: object) -> bool:
    module = None if home(value) == "__main__" else sys.modules.get(home(value))
    return callable(value) and not is_users(getattr(module, "__file__", None) or "<none>")


def _is_written_by_the_user(code: CodeType) -> bool:
    generated = code.co_filename == "<string>" and code.co_name.startswith("__")  # by a dataclass
    return is_users(code.co_filename) and not generated


def _place(step: TracebackType) -> str:
    code = step.tb_frame.f_code
    in_a_cell = IN_A_CELL.search(code.co_filename) or code.co_filename.startswith("<")
    file = "" if in_a_cell else f"{Path(code.co_filename).name}, "
    function = "" if code.co_name.startswith("<") else f", in {code.co_name}"
    return f"{file}line {step.tb_lineno}{function}"


def _library_names(step: TracebackType) -> list[str]:
    """A frame's package and, unless it is one that JAX may hide, its function."""
    parts = _parts(str(step.tb_frame.f_globals.get("__name__")))
    function = [] if parts == ["jax"] else step.tb_frame.f_code.co_qualname.split(".")
    return [*parts, *function, f"inside {parts[0]}"]


def _raised_here(step: TracebackType, error: BaseException) -> bool:
    """Whether this frame's own `raise` or `assert` made the error."""
    its_words = str(error) in step.tb_frame.f_code.co_consts
    return its_words or type(error) is AssertionError or isinstance(_failed_node(step), ast.Raise)


def failed_line(error: BaseException) -> FailedLine:
    """Read an error's traceback. One that was never raised has none, and counts as foreign."""
    steps, step = [], error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    users = [step for step in steps if _is_written_by_the_user(step.tb_frame.f_code)]
    beneath = steps[steps.index(users[-1]) + 1 :] if users else steps
    uses = {name for step in beneath for name in _library_names(step)}
    foreign = not steps or (not uses & JAX_AND_FRIENDS and _raised_here(steps[-1], error))
    if not users:
        return FailedLine(uses=uses, foreign=foreign)

    node = _failed_node(users[-1])
    variables, attributes = names_in(users[-1].tb_frame, node)
    values, callees = values_of(users[-1].tb_frame, variables, attributes), _callees(node)
    uses = uses.union(variables, attributes - {"scipy"}, *map(_packages_in, values.values()))
    uses.update(map(" of ".join, pairwise(name.rpartition(".")[2] for name in callees)))
    called = tuple(name for name in callees if _is_a_librarys(values.get(name)))
    uses.update(f"inside {package(home(values[name]))}" for name in called)
    source = linecache.getline(users[-1].tb_frame.f_code.co_filename, users[-1].tb_lineno).strip()
    return FailedLine(_place(users[-1]), source, called, values, uses, foreign)
