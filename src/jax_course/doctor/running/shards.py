"""Run the body of a `shard_map` once for each device, in step, so that they can exchange values."""

import itertools
from typing import Any

import numpy as np

from jax_course.doctor.internals import CALLS
from jax_course.doctor.running.interpreter import Interpreter
from jax_course.doctor.running.jaxprs import Equation, Jaxpr, SourceInfo, bare, inner, walk
from jax_course.doctor.running.tape import Value

Device = dict[str, int]  # its position along each axis of the mesh

# What a device gets, from the values `xs` of its group, in which it is number `me`.
EXCHANGES = {
    "psum": lambda xs, me, **_: np.sum(xs, axis=0, dtype=xs[0].dtype),
    "pmax": lambda xs, me, **_: np.max(xs, axis=0),
    "pmin": lambda xs, me, **_: np.min(xs, axis=0),
    "all_gather": lambda xs, me, all_gather_dimension, tiled, **_: (
        np.concatenate if tiled else np.stack
    )(xs, all_gather_dimension),
    "ppermute": lambda xs, me, perm, **_: next(
        (xs[sender] for sender, target in perm if target == me), np.zeros_like(xs[0])
    ),
}


def _names(axes: Any) -> tuple[str, ...]:
    return tuple(axes) if isinstance(axes, tuple) else () if axes is None else (axes,)


def _mesh_axes(eqn: Equation) -> tuple[str, ...]:
    """The axes of the mesh along which an equation exchanges values, if it does."""
    axes = _names(eqn.params.get("axis_name", eqn.params.get("axes")))
    return () if eqn.primitive.name == "pvary" else tuple(a for a in axes if isinstance(a, str))


def _exchanges(jaxpr: Jaxpr) -> bool:
    return any(_mesh_axes(eqn) for eqn, _ in walk(jaxpr))


def _can_follow(jaxpr: Jaxpr) -> bool:
    """Whether every exchange is one that we know, and none is inside a loop or a branch."""
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name.removesuffix("_invariant")
        known = name in (*EXCHANGES, "axis_index") and not eqn.params.get("axis_index_groups")
        if _mesh_axes(eqn) and not known or name == "shard_map":
            return False
        if not all(_can_follow(p) if name in CALLS else not _exchanges(p) for p in inner(eqn)):
            return False
    return True


def shard_map(
    run: Interpreter, eqn: Equation, inputs: list[Value], source: SourceInfo
) -> list[Value]:
    body, sizes = eqn.params["jaxpr"], dict(eqn.params["mesh"].shape)
    manual = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes", sizes))
    if not _can_follow(body):
        return run.as_one_step(eqn, inputs, source)
    positions = itertools.product(*[range(sizes[axis]) for axis in manual])
    devices = [dict(zip(manual, position, strict=True)) for position in positions]

    def number(device: Device, axes: tuple[str, ...]) -> int:
        if not axes:
            return 0
        return int(np.ravel_multi_index([device[a] for a in axes], [sizes[a] for a in axes]))

    def block(device: Device, spec: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
        """The part of a whole array that a device holds."""
        numbers = [number(device, _names(axes)) for axes in spec]
        return (*[slice(i * n, (i + 1) * n) for i, n in zip(numbers, shape, strict=False)], ...)

    def exchange(
        eqn: Equation, inputs: list[list[Value]], device: Device, at: SourceInfo
    ) -> list[Value]:
        axes, name = _mesh_axes(eqn), eqn.primitive.name.removesuffix("_invariant")
        me = number(device, axes)
        if name == "axis_index":
            return run.record(name, lambda: [np.array(me, np.int32)], [], at)
        same_row = lambda other: all(other[a] == device[a] for a in manual if a not in axes)
        group = sorted((number(d, axes), i) for i, d in enumerate(devices) if same_row(d))
        operation = lambda *xs: [np.asarray(EXCHANGES[name](xs, me, **eqn.params))]
        operands = zip(*[inputs[i] for _, i in group], strict=True)
        return [run.record(name, operation, operand, at)[0] for operand in operands]

    def in_step(jaxpr: Jaxpr, inputs: list[list[Value]], outer: SourceInfo) -> list[list[Value]]:
        """Like `Interpreter.run`, with a list of values for each device."""
        known = [run.start(jaxpr, values) for values in inputs]
        for eqn in jaxpr.eqns:
            at, each = outer.then(eqn), [run.read(k, eqn.invars) for k in known]
            if _mesh_axes(eqn):
                outputs = [exchange(eqn, each, device, at) for device in devices]
            elif any(map(_exchanges, inner(eqn))):
                outputs = in_step(inner(eqn)[0], each, at)
            else:
                outputs = [run.apply(eqn, values, at) for values in each]
            for k, values in zip(known, outputs, strict=True):
                k.update(zip(eqn.outvars, values, strict=True))
        return [run.read(k, bare(jaxpr).outvars) for k in known]

    def cut(device: Device, value: Value, spec: Any, var: Any) -> Value:
        part = block(device, spec, var.aval.shape)
        return run.record("shard", lambda x: [x[part]], [value], source)[0]

    def join(parts: tuple[Value, ...], spec: Any, var: Any) -> Value:
        def operation(*xs: np.ndarray) -> list[np.ndarray]:
            whole = np.empty(var.aval.shape, xs[0].dtype)
            for device, x in reversed(list(zip(devices, xs, strict=True))):
                whole[block(device, spec, x.shape)] = x
            return [whole]

        return run.record("shards", operation, parts, source)[0]

    described = list(zip(inputs, eqn.params["in_specs"], bare(body).invars, strict=True))
    outputs = in_step(body, [[cut(d, *each) for each in described] for d in devices], source)
    return list(map(join, zip(*outputs, strict=True), eqn.params["out_specs"], eqn.outvars))
