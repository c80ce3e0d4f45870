"""Evaluate one equation. Values go in and come out as NumPy arrays, random keys too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_course.doctor import internals
from jax_course.doctor.running.jaxprs import Equation, bare, inner
from jax_course.doctor.running.numpy_rules import RULES

Operation = Callable[..., list[Any]]

# JAX rounds a result below the smallest normal number to zero, and NumPy does not.
MAY_UNDERFLOW = set("exp exp2 mul div pow integer_pow square logistic reduce_prod".split())


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def is_float(x: Any) -> bool:
    return isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.inexact)


def to_numpy(x: Any) -> Any:
    """An array as NumPy's. Each key becomes one record, so that the shape stays the same."""
    if isinstance(x, jax.Ref) or not isinstance(x, jax.Array | np.ndarray):
        return x
    if is_key(x.dtype):
        words = np.ascontiguousarray(jax.random.key_data(x))
        return words.view([("key", np.uint32, words.shape[-1:])])[..., 0]
    return np.asarray(x)


def key_contents(data: Any) -> list[bytes]:
    """Each key, new or old, in what `to_numpy` gave."""
    if not isinstance(data, np.ndarray):
        return []
    is_old = data.dtype == np.uint32 and data.shape[-1:] == (2,)
    rows = data.reshape(-1) if data.dtype.names else data.reshape(-1, 2) if is_old else []
    return [row.tobytes() for row in rows]


def compiled(
    function: Callable[..., Sequence[Any]], avals: Sequence[Any], **options: Any
) -> Operation:
    """Let JAX compile a function of arguments of these types."""

    def typed(x: Any, aval: Any) -> Any:
        holds_keys = is_key(getattr(aval, "dtype", bool))
        return jax.random.wrap_key_data(x, dtype=aval.dtype) if holds_keys else x

    with_keys = jax.jit(lambda *xs: function(*map(typed, xs, avals)), compiler_options=options)

    def plain(x: Any, aval: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        return x["key"] if x.dtype.names else x.astype(aval.dtype, copy=False)

    return lambda *xs: [to_numpy(y) for y in with_keys(*map(plain, xs, avals))]


def _bind(eqn: Equation, *xs: Any) -> Sequence[Any]:
    """Apply the equation's primitive, on one device."""
    params = {k: None if k in ("sharding", "out_sharding") else v for k, v in eqn.params.items()}
    params = {name: internals.without_effects(value) for name, value in params.items()}
    ys = eqn.primitive.bind(*xs, **eqn.primitive.get_bind_params(params))
    return list(ys) if eqn.primitive.multiple_results else [ys]


def by_jax(eqn: Equation) -> Operation:
    """The equation as JAX runs it. It runs once, so XLA need not make it fast."""
    if eqn.primitive.name in ("new_ref", "empty_ref", "freeze"):  # a ref cannot leave a jit
        return lambda *xs: [to_numpy(y) for y in _bind(eqn, *xs)]
    avals = [v.aval for v in eqn.invars]
    return compiled(partial(_bind, eqn), avals, xla_backend_optimization_level=0)


def with_64_bits(eqn: Equation, *xs: Any) -> list[Any] | None:
    """The equation with float64 in place of float32, if it is one that can be run so."""
    if has_numpy_rule(eqn):
        return by_numpy(eqn, *xs, wide=True)
    if eqn.primitive.name not in ("gather", "sort", "round", "lt_to", "le_to", "eq_to"):
        return None
    if any(x.dtype.names for x in xs):
        return None
    with jax.enable_x64(True):
        wide = [x.astype(float) if x.dtype == np.float32 else x for x in xs]
        return [to_numpy(y) for y in _bind(eqn, *wide)]


def by_numpy(eqn: Equation, *xs: Any, wide: bool = False) -> list[np.ndarray]:
    """The equation by its NumPy rule. If `wide`, floats are given 64 bits."""
    name = eqn.primitive.name
    xs = tuple(x.astype(np.float32) if x.itemsize <= 2 and is_float(x) else x for x in xs)
    ys = RULES[name](*xs, **eqn.params)
    results = []
    for y, var in zip(ys if eqn.primitive.multiple_results else [ys], eqn.outvars, strict=True):
        y, dtype = np.asarray(y), var.aval.dtype
        if not y.dtype.names:
            keeps_64 = wide and (dtype == np.float32 or dtype == np.int32 and y.dtype == np.int64)
            y = y.astype(f"{dtype.kind}8" if keeps_64 else dtype, copy=False)
        if name in MAY_UNDERFLOW and y.dtype == np.float32:
            y = np.asarray(y * (np.abs(y) >= 2.0**-126))
        results.append(y)
    return results


def has_numpy_rule(eqn: Equation) -> bool:
    avals = [v.aval for v in (*eqn.invars, *eqn.outvars)]
    ordinary = all(getattr(aval, "size", 0) and aval.dtype != jax.dtypes.float0 for aval in avals)
    return ordinary and eqn.primitive.name in RULES


def is_a_sampler(eqn: Equation) -> bool:
    """Whether this is a function of jax.random that takes a key. Its inside is JAX's business."""
    if eqn.primitive.name != "jit":
        return False
    takes_a_key = any(is_key(getattr(v.aval, "dtype", bool)) for v in eqn.invars)
    return takes_a_key and internals.is_from_jax_random(bare(eqn.params["jaxpr"]))


# Equations that print alike share one compilation, unless they hold a function of the user's.
_compiled: dict[Any, Operation] = {}


def operation(eqn: Equation) -> Operation:
    if has_numpy_rule(eqn):
        return partial(by_numpy, eqn)
    name = eqn.primitive.name
    holds_a_function = inner(eqn) or any(map(callable, eqn.params.values()))
    if holds_a_function and not (is_a_sampler(eqn) or name.startswith("scatter")):
        return by_jax(eqn)
    if len(_compiled) > 500:
        _compiled.clear()
    types = tuple(v.aval for v in eqn.invars)
    return _compiled.setdefault((name, str(eqn.params), types), by_jax(eqn))
