"""Put watched versions of JAX's public functions in place of the real ones, for a while.

Flax's `nnx.jit` and Equinox's `filter_jit` call `jax.jit`, and so they are watched too.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from types import FrameType, MethodType
from typing import Any, TextIO

import jax
import numpy as np

from jax_course.doctor import internals
from jax_course.doctor.examination import works_with_this_jax
from jax_course.doctor.importing import after_importing
from jax_course.doctor.report import Gap, Notes
from jax_course.doctor.running.call import parameter_names
from jax_course.doctor.running.gradients import marking_gradients
from jax_course.doctor.user_code import is_users
from jax_course.doctor.watching import eager
from jax_course.doctor.watching.patient import Function
from jax_course.doctor.watching.watch import Watch

EAGER = ["grad", "value_and_grad", "vmap", "jacfwd", "jacrev", "jacobian", "hessian", "shard_map"]
EAGER_IN_FLAX = ["grad", "value_and_grad", "vmap", "scan"]
LOOPS = ["scan", "fori_loop", "while_loop", "map", "cond", "switch"]

_watches: dict[int, Watch] = {}  # by thread


def _watch() -> Watch | None:
    """The watch, if the program itself makes this call, and no transformation is at work."""
    watch = _watches.get(threading.get_ident())
    return watch if watch and not watch.doing and not internals.is_tracing() else None


def _is_users(frame: FrameType) -> bool:
    return is_users(frame.f_code.co_filename)


def _call(f: Function, args: tuple, kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    if watch := _watch():
        return watch.call(f, args, kwargs, sys._getframe(2))
    if threading.get_ident() not in _watches and f.by_user:
        for other in list(_watches.values()):
            other.notes.gaps["The calls that other threads make."] = None
    return f.real(*args, **kwargs)


class Jitted:
    """Stands for what `jax.jit` returns."""

    __slots__ = ("_function", "__dict__", "__weakref__")

    def __init__(self, function: Function) -> None:
        self._function = function
        functools.update_wrapper(self, function.inside, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return _call(self._function, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function.real, name)

    def __repr__(self) -> str:
        return repr(self._function.real)

    def __reduce__(self) -> Any:
        return next, (iter([self._function.real]),)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("trace")(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        if watch := _watch():
            watch.notes.add([Gap("Calls of what `.lower(...).compile()` returns.")])
        with marking_gradients():
            return self.__getattr__("lower")(*args, **kwargs)


def _chosen(f: Any, options: dict[str, Any], word: str) -> frozenset[int | str]:
    """The arguments that are static, or donated, each by its position and by its name."""
    given = [x for name, x in options.items() if name.startswith(word) and x is not None]
    chosen = {each for x in given for each in ([x] if np.isscalar(x) else x)}
    pairs = enumerate(parameter_names(f, 64) if chosen else ())
    return frozenset(chosen.union(*(pair for pair in pairs if chosen & {*pair})))


def _function_first(args: tuple, options: dict[str, Any]) -> tuple:
    """The arguments, with the function taken out of `options` if it was passed by keyword."""
    return args or tuple(options.pop(name) for name in ("fun", "f") if name in options)


def _compiling(real: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not (args := _function_first(args, options)):  # as in @jax.jit(static_argnames=...)
        return functools.partial(_watched(_compiling, real), **options)
    made, by_user = real(*args, **options), _is_users(sys._getframe(2))
    chosen = [_chosen(args[0], options, word) for word in ("static", "donate")]
    return Jitted(Function(made, "jit", args[0], by_user, *chosen))


def _transforming(real: Any, *args: Any, **options: Any) -> Any:
    """To examine one of these we run its Python again, which a library may not expect."""
    if not (args := _function_first(args, options)):  # as in @nnx.vmap(in_axes=...)
        return functools.partial(_watched(_transforming, real), **options)
    made, caller = real(*args, **options), sys._getframe(2)
    by_equinox = caller.f_globals.get("__name__", "").startswith("equinox")
    if not (_is_users(caller) or by_equinox and "grad" in real.__name__):
        return made
    function = Function(made, "eager", args[0], _is_users(caller))
    return functools.wraps(made)(lambda *args, **kwargs: _call(function, args, kwargs))


def _looping(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if (watch := _watch()) and _is_users(caller := sys._getframe(2)):
        bodies = [x for x in jax.tree.leaves([args, kwargs], is_leaf=callable) if callable(x)]
        loop = Function(real, "loop", bodies[-1] if bodies else real, by_user=True)
        return watch.call(loop, args, kwargs, caller)
    return real(*args, **kwargs)


def _noting(note: Callable[..., None]) -> Callable[..., Any]:
    """For an operation outside any transformation, which is done and then noted."""

    def do(real: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result, caller = real(*args, **kwargs), sys._getframe(2)
        if _is_users(caller) and (watch := _watch()):
            with watch.aside():
                note(watch, real.__name__, [*args, *kwargs.values()], result, caller)
        return result

    return do


def _watched(do: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def watched(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return do(real, *args, **kwargs) if _watches else real(*args, **kwargs)

    return watched


@contextmanager
def watching(
    notes: Notes, most_calls: int | None, stream: TextIO, namespace: dict[str, Any] | None = None
) -> Generator[None]:
    """Watch this thread. `namespace` may hold names such as `jit` that were imported before."""
    if not works_with_this_jax(notes):
        yield
        return
    functions = inspect.getmembers(jax.random, inspect.isfunction)
    of_a_key = [name for name, f in functions if parameter_names(f, 1) == ["key"]]
    if namespace and (equinox := sys.modules.get("equinox")):
        equinox.clear_caches()  # or a cell that is run again would get its old jit
    watch, names = Watch(notes, most_calls, stream), namespace or {}

    def swap(owner: Any, name: str, old: Any, new: Any) -> None:
        setattr(owner, name, new)
        names.update({key: new for key, value in list(names.items()) if value is old})

    def replace(owner: Any, chosen: list[str], do: Callable[..., Any]) -> None:
        for name in chosen:
            real = getattr(owner, name)
            swap(owner, name, real, new := _watched(do, real))
            stack.callback(swap, owner, name, new, real)

    with ExitStack() as stack:
        stack.callback(watch.finish)
        replace(jax, ["jit", "pmap"], _compiling)
        replace(jax, EAGER, _transforming)
        replace(jax.lax, LOOPS, _looping)
        replace(jax.random, of_a_key, _noting(eager.note_key))
        replace(jax, ["jvp", "vjp", "linearize"], _noting(eager.note_gap))
        replace(internals.ARRAY_CLASS, ["__getitem__"], _noting(eager.note_index))
        in_flax = lambda nnx: replace(nnx, EAGER_IN_FLAX, _transforming)
        stack.enter_context(after_importing("flax.nnx", in_flax))
        _watches[threading.get_ident()] = watch
        stack.callback(_watches.pop, threading.get_ident(), None)
        stack.enter_context(eager.timing(watch))
        yield
