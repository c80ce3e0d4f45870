"""Run `scan` and `while_loop` one iteration at a time.

Of a long loop, the first iterations are watched, and the first that makes a NaN or an infinity,
and the last. Those between are compiled, and go on the tape as one step.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_course.doctor.running.interpreter import Interpreter, TooLarge
from jax_course.doctor.running.jaxprs import Equation, SourceInfo, as_function, scan_counts
from jax_course.doctor.running.operations import compiled
from jax_course.doctor.running.tape import Value

WATCHED_ITERATIONS = 1_000  # of one loop
WATCHED_STEPS = 20_000  # once the tape is this long, a loop is watched for two iterations only
WATCHED_BYTES = 3e8  # or once it holds this much
WORTH_COMPILING = 5_000  # steps: what is left of a scan is watched if it is shorter
MOST_ITERATIONS = 10_000_000  # a while_loop is taken never to end


def _seen_enough(run: Interpreter, count: int, source: SourceInfo) -> bool:
    full = len(run.tape.steps) > WATCHED_STEPS or run.tape.bytes > WATCHED_BYTES
    if enough := count >= WATCHED_ITERATIONS or (full and count >= 2):
        run.tape.gaps.append(f"The middle of the long loop at {source.where}, except for NaNs.")
    return enough


def _not_finite(values: list[Any]) -> Any:
    floats = [x for x in values if jnp.issubdtype(x.dtype, jnp.inexact)]
    return sum(((~jnp.isfinite(x)).sum() for x in floats), jnp.zeros((), int))


def scan(run: Interpreter, eqn: Equation, inputs: list[Value], source: SourceInfo) -> list[Value]:
    body, length, reverse = (eqn.params[name] for name in ("jaxpr", "length", "reverse"))
    if length == 0:
        return run.as_one_step(eqn, inputs, source)
    fixed, carried = scan_counts(eqn)
    whole = fixed + carried
    consts, carry, xs = inputs[:fixed], inputs[fixed:whole], inputs[whole:]
    order = np.arange(length)[:: -1 if reverse else 1]

    def skip(rows: np.ndarray) -> Any:
        """An operation that does these iterations, and says which made a NaN or an infinity."""

        def many(*values: Any) -> list[Any]:
            def one(carry: list[Any], x: list[Any]) -> tuple[list[Any], Any]:
                out = as_function(body)(*values[:fixed], *carry, *x)
                return out[:carried], (out[carried:], _not_finite(out) > _not_finite(carry))

            end, (ys, bad) = lax.scan(one, [*values[fixed:whole]], [*values[whole:]], len(rows))
            return [*end, *ys, bad]

        fast = compiled(many, [v.aval for v in eqn.invars])
        fast = run.cache.setdefault(("skip", id(eqn), len(rows)), fast)
        return lambda *values: fast(*values[:whole], *[x[rows] for x in values[whole:]])

    pieces: list[list[Value]] = []  # the outputs of one iteration, or of many
    done, found_a_nan, steps, size = 0, False, len(run.tape.steps), run.tape.bytes
    while done < length:
        left = (length - done) / max(done, 1)  # as a multiple of what has been done
        steps_left = (len(run.tape.steps) - steps) * left
        bytes_left = (run.tape.bytes - size) * left
        is_long = steps_left > WORTH_COMPILING or bytes_left > 1e8
        if is_long and length - done > 2 and _seen_enough(run, done, source):
            rows, values = order[done:-1], [*consts, *carry, *xs]
            *outputs, bad = run.record("iterations", skip(rows), values, source, fixed=fixed)
            if not found_a_nan and bad.data.any():  # so do it again, and stop short of that
                rows, found_a_nan = rows[: bad.data.argmax()], True
                *outputs, _ = run.record("iterations", skip(rows), values, source, fixed=fixed)
            carry, done = outputs[:carried], done + len(rows)
            pieces.append(outputs[carried:])
        pick = lambda x, i=order[done]: [x[i, ...]]
        row = [run.record("row", pick, [x], source)[0] for x in xs]
        outputs = run.run(body, [*consts, *carry, *row], source)
        carry, done = outputs[:carried], done + 1
        pieces.append(outputs[carried:])

    for column, var in zip(zip(*pieces, strict=True), eqn.outvars[carried:], strict=True):

        def stack(*parts: np.ndarray, rank: int = var.aval.ndim) -> list[np.ndarray]:
            stacked = np.concatenate([x if x.ndim == rank else x[None] for x in parts])
            return [stacked[::-1] if reverse else stacked]

        carry += run.record("rows", stack, column, source)
    return carry


def _keep(going: Any, old: Any, new: Any, where: Any = np.where) -> list[Any]:
    """Under vmap a loop goes on until all have ended, and those that have stay as they are."""
    return [where(going.reshape(going.shape + (1,) * (new.ndim - going.ndim)), new, old)]


def while_loop(run: Interpreter, eqn: Equation, inputs: list[Value], at: SourceInfo) -> list[Value]:
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    first = eqn.params["cond_nconsts"]
    fixed = first + eqn.params["body_nconsts"]

    def skip(*values: Any, to_a_nan: bool) -> list[Any]:
        """The carry before the last iteration, and the count."""
        goes_on = lambda carry: as_function(test)(*values[:first], *carry)[0]

        def one(state: Any) -> Any:
            count, _, old = state
            pairs = zip(old, as_function(body)(*values[first:fixed], *old), strict=True)
            return count + 1, old, [_keep(goes_on(old), *pair, jnp.where)[0] for pair in pairs]

        def more(state: Any) -> Any:
            count, old, new = state
            went_bad = to_a_nan & (_not_finite(new) > _not_finite(old))
            return goes_on(new).any() & ~went_bad & (count < MOST_ITERATIONS)

        count, before, _ = lax.while_loop(more, one, (0, [*values[fixed:]], [*values[fixed:]]))
        return [*before, count]

    carry, done, skips, was_idling = inputs[fixed:], 0, 0, run.idling
    while run.decide(going := run.run(test, [*inputs[:first], *carry], at)[0], at).any():
        if _seen_enough(run, done, at):
            fast = compiled(partial(skip, to_a_nan=not skips), [v.aval for v in eqn.invars])
            fast = run.cache.setdefault(("skip", id(eqn), not skips), fast)
            *carry, count = run.record("iterations", fast, inputs[:fixed] + carry, at, fixed=fixed)
            if count.data >= MOST_ITERATIONS:
                raise TooLarge(
                    f"the loop at {at.where} goes on past {MOST_ITERATIONS:,} iterations"
                )
            going, skips = run.run(test, [*inputs[:first], *carry], at)[0], skips + 1
        run.idling = was_idling or not going.data.all()
        new = run.run(body, [*inputs[first:fixed], *carry], at)
        if going.data.ndim:
            pairs = zip(carry, new, strict=True)
            new = [run.record("keep", _keep, [going, *pair], at)[0] for pair in pairs]
        carry, done = new, done + 1
    run.idling = was_idling
    return carry
