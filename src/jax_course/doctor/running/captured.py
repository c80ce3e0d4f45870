"""A function's captured state: the globals, closures and attributes that it can reach."""

import ast
import inspect
import random
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_course.doctor.source import CallSite, nodes_of
from jax_course.doctor.user_code import is_users

MOST_ITEMS = 200  # of one list or dict, that are looked into
MOST_THINGS = 20_000
MISSING = object()


class Thing(NamedTuple):
    name: str
    value: Any
    sites: tuple[CallSite, ...] = ()  # where the user's code first names it


class Global(NamedTuple):
    """A global name, as against its value."""

    namespace: dict[str, Any]
    name: str


class Attribute(NamedTuple):
    """One that is in no object's `__dict__`: a slot, or an attribute of a class."""

    owner: Any
    name: str


def identity(x: Any) -> Any:
    return (id(x[0]), x.name) if isinstance(x, Global | Attribute) else id(x)


def is_jitted(f: Any) -> bool:
    return isinstance(f, jax.stages.Wrapped) and hasattr(f, "__wrapped__")


def is_variable(x: Any) -> bool:
    """Whether this is one of the boxes in which Flax NNX keeps an array."""
    return isinstance(x, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def is_users_function(x: Any) -> bool:
    return isinstance(x, FunctionType) and is_users(x.__code__.co_filename)


def code_of(f: Any) -> CodeType | None:
    """The code of the function, or of the model, that is inside `partial`, `jit` and the like."""
    while inside := getattr(f, "__wrapped__", None) or isinstance(f, partial) and f.func:
        if isinstance(f, MethodType):
            break
        f = inside
    if isinstance(f, MethodType):  # a library's `apply` runs the user's `__call__`
        return code_of(type(f.__self__).__call__ if callable(f.__self__) else f.__func__)
    is_an_object = callable(f) and isinstance(type(f).__call__, FunctionType)
    return code_of(type(f).__call__) if is_an_object else getattr(f, "__code__", None)


def _is_a_users_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file:
        return is_users(file)
    has_methods = any(map(is_users_function, vars(cls).values()))
    return has_methods or cls.__module__ not in sys.builtin_module_names


def has_attributes(x: Any) -> bool:
    """Whether this is an object of the user's or of Flax NNX's, a dataclass or a namespace."""
    if isinstance(x, type | FunctionType | ModuleType | Global | Attribute) or is_variable(x):
        return False
    if not (hasattr(x, "__dict__") or hasattr(x, "__slots__")):
        return False
    is_a_holder = type(x).__module__.startswith(("flax.nnx", "types", "argparse"))
    return is_a_holder or is_dataclass(x) or _is_a_users_class(type(x))


def content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return MISSING


def _names_in(code: CodeType) -> list[str]:
    nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in nested for name in _names_in(each))]


def _named_by(f: FunctionType) -> Iterator[Thing]:
    """The outside names in a function's code. A module is followed to what is taken from it."""
    names, sites = dict.fromkeys(_names_in(f.__code__)), {}
    for site, node in nodes_of(f.__code__):
        if isinstance(node, ast.Name | ast.Attribute):
            sites.setdefault(ast.unparse(node), (site,))

    def follow(path: str, value: Any) -> Iterator[Thing]:
        if path in sites or not sites:  # with no source, any name may be an attribute
            yield Thing(path, value, sites.get(path, ()))
        if isinstance(value, ModuleType) and path.count(".") < 2:
            for name in names.keys() & vars(value).keys():
                if is_users(getattr(value, "__file__", None) or "<frozen"):
                    yield from follow(f"{path}.{name}", Global(vars(value), name))
                yield from follow(f"{path}.{name}", vars(value)[name])

    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        yield from (*follow(name, cell), *follow(name, content(cell)))
    for name in names:
        yield from follow(name, Global(f.__globals__, name))
        yield from follow(name, f.__globals__.get(name))


def _attributes(name: str, owner: Any, keys: list[str]) -> list[tuple[str, Any]]:
    """Each of these attributes, and its value."""
    pairs = ((Attribute(owner, key), getattr(owner, key, MISSING)) for key in keys)
    return [(f"{name}.{key}", x) for key, pair in zip(keys, pairs, strict=True) for x in pair]


def _parts(thing: Thing) -> Iterator[Thing]:
    name, value, sites = thing
    parts: Any = []
    if isinstance(value, Global | Attribute | ModuleType | jax.Array | np.ndarray):
        return
    if is_users_function(value):
        yield from _named_by(value)
        parts = [("a default argument", x) for x in value.__defaults__ or ()]
        parts.append((name, vars(value)))
    elif isinstance(value, FunctionType):  # such as what jax.grad returns
        parts = [(name, x) for x in map(content, value.__closure__ or ()) if callable(x)]
    elif isinstance(value, partial):
        parts = [*((name, x) for x in (value.func, *value.args)), *value.keywords.items()]
    elif isinstance(value, MethodType):
        parts = [(name, value.__func__), ("self", value.__self__)]
    elif isinstance(value, dict | list | tuple):
        items = value.copy().items() if isinstance(value, dict) else enumerate(value)
        parts = [(f"{name}[{key!r}]", x) for key, x in islice(items, MOST_ITEMS)]
    elif isinstance(value, jax.tree_util.PyTreeDef):  # which holds classes and static fields
        parts = [(name, x) for x in (*(value.node_data() or ()), *value.children())]
    elif isinstance(value, type):
        for cls in filter(_is_a_users_class, value.__mro__[:-1]):
            parts += [(name, x) for x in vars(cls).values() if callable(x)]
            data = [k for k, x in vars(cls).items() if not (k[:2] == "__" or hasattr(x, "__get__"))]
            parts += _attributes(cls.__name__, cls, data)
    elif has_attributes(value):
        members = (item for cls in type(value).__mro__ for item in vars(cls).items())
        slots = [key for key, member in members if inspect.ismemberdescriptor(member)]
        parts = [(f"{name}.{k}", x) for k, x in getattr(value, "__dict__", {}).copy().items()]
        parts += [*_attributes(name, value, slots), (name, type(value))]
    elif callable(value) and hasattr(value, "__wrapped__"):  # such as what jax.jit returns
        parts = [(name, value.__wrapped__)]
    yield from (Thing(part_name, part, sites) for part_name, part in parts)


def reachable(roots: dict[str, Any]) -> list[Thing]:
    """Everything that can be reached from these, nearest first."""
    waiting = deque(Thing(name, value) for name, value in roots.items())
    found: dict[Any, Thing] = {}
    while waiting and len(found) < MOST_THINGS:
        thing = waiting.popleft()
        if identity(thing.value) not in found:
            found[identity(thing.value)] = thing
            waiting.extend(_parts(thing))
    return list(found.values())


def generator_of(x: Any) -> Any:
    """The random generator of NumPy's or Python's that this is, or is a method of."""
    kinds = np.random.Generator | np.random.RandomState | random.Random
    owner = x if isinstance(x, kinds) or not callable(x) else getattr(x, "__self__", None)
    has_a_state = isinstance(owner, kinds) and not isinstance(owner, random.SystemRandom)
    return owner if has_a_state else None
