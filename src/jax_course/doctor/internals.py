"""All that the doctor knows of JAX's and Python's private side. test_internals.py tests each item.

No module of the doctor may import `jax.extend`. In JAX 0.12 its first import adds settings to the
key of every cache, so that the user's functions compile again, and a stale one is no longer stale.
"""

import sys
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from functools import partial, update_wrapper
from types import CodeType, FrameType
from typing import Any

import jax
from jax._src import api, array, core
from jax._src.interpreters import partial_eval

# The primitives that only call the jaxpr that they hold.
CALLS = {"jit", "closed_call", "call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}

ARRAY_CLASS = array.ArrayImpl  # whose `__getitem__` is written in Python, and can be replaced

POOL_WORKER = "concurrent.futures.thread", "_worker"


def frames(eqn: Any) -> Iterable[tuple[CodeType, int]]:
    """The code and the offset of each frame that made an equation, innermost first.

    They go back only to the `jit` or the loop that holds it.
    """
    traceback = eqn.source_info.traceback
    return zip(*traceback.raw_frames(), strict=True) if traceback else ()


def transforms(eqn: Any) -> set[str]:
    """The transformations that wrote an equation, such as jvp, transpose and vmap."""
    return {part.name for part in eqn.source_info.name_stack.stack}


def is_only_an_effect(eqn: Any) -> bool:
    """Whether an equation prints, checks or calls back, and gives nothing."""
    names = "debug_print", "debug_callback", "check", "io_callback"
    return eqn.primitive.name in names and not eqn.outvars


def without_effects(x: Any) -> Any:
    """A jaxpr, or any parameter of an equation, with no such equation left at any depth."""
    if isinstance(x, tuple) and any(hasattr(each, "eqns") for each in x):
        return getattr(x, "_make", tuple)(map(without_effects, x))  # it may be a named tuple
    if not (hasattr(x, "eqns") and x.effects):
        return x
    if getattr(x, "jaxpr", x) is not x:  # older versions of JAX wrap one that has constants
        return x.replace(jaxpr=without_effects(x.jaxpr))
    kept = [eqn for eqn in x.eqns if not is_only_an_effect(eqn)]
    params = ({key: without_effects(value) for key, value in eqn.params.items()} for eqn in kept)
    return x.replace(eqns=[eqn.replace(params=new) for eqn, new in zip(kept, params, strict=True)])


def is_from_jax_random(jaxpr: Any) -> bool:
    return "/jax/_src/random" in (jaxpr.debug_info.func_src_info or "").replace("\\", "/")


def is_tracing() -> bool:
    """Whether a transformation is at work on this thread."""
    return not core.trace_state_clean()


def is_in_an_idle_pool(top: FrameType) -> bool:
    """Whether a thread's innermost frame is that of a `ThreadPoolExecutor` with no work at all."""
    if (top.f_globals.get("__name__"), top.f_code.co_name) != POOL_WORKER:
        return False
    pool = top.f_locals["executor_reference"]()
    # A task that is handed to a waiting worker skips the queue, but is counted by the semaphore.
    all_wait = pool is not None and pool._idle_semaphore._value >= len(pool._threads)
    return all_wait and pool._work_queue.empty()


@contextmanager
def listening_to_compilation(listen: Callable[[int, bool], None]) -> Generator[None]:
    """`listen` gets 1 as a stage of compiling starts, -1 as it ends, and whether it is the last."""

    def on(change: int, event: str, *_: Any, **__: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            listen(change, event.endswith("backend_compile_duration"))

    jax.monitoring.register_scalar_listener(start := partial(on, 1))
    jax.monitoring.register_event_duration_secs_listener(end := partial(on, -1))
    try:
        yield
    finally:
        jax.monitoring.unregister_scalar_listener(start)
        jax.monitoring.unregister_event_duration_listener(end)


@contextmanager
def _replacing(module: Any, name: str, new: Callable[..., Any]) -> Generator[None]:
    """Meanwhile, this thread's calls of a function go to `new`, with that function first."""
    old, thread = getattr(module, name), threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return (partial(new, old) if threading.get_ident() == thread else old)(*args, **kwargs)

    vars(either).update({key: getattr(old, key) for key in dir(old) if not key.startswith("_")})
    setattr(module, name, either)
    try:
        yield
    finally:
        setattr(module, name, old)


def intercepting_vjp(new: Callable[..., Any]) -> Any:
    """`grad` and `value_and_grad` go through `api.vjp`, however and whenever they were made."""

    def vjp(old: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        by_grad = sys._getframe(2).f_code.co_name == "value_and_grad_f"
        return (partial(new, old) if by_grad else old)(*args, **kwargs)

    return _replacing(api, "vjp", vjp)


@contextmanager
def keeping_no_new_trace() -> Generator[None]:
    """Meanwhile, JAX uses the traces that it has, and stores no new one under a user's function."""

    def trace(cached: Callable[..., Any], f: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            with jax.no_tracing(True):
                return cached(f, *args, **kwargs)
        except RuntimeError:
            return cached(update_wrapper(partial(f), f), *args, **kwargs)

    try:
        with _replacing(partial_eval, "trace_to_jaxpr", trace):
            yield
    finally:
        # `jit` has a second cache in front of that one, which clearing any function empties.
        unused: Any = jax.jit(lambda: None)
        unused.clear_cache()
