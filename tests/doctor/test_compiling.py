"""`unrolled-loop`, `large-constant` and `compiles-twice`: faulty programs, and sound ones."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from doctor.findings import assert_fact, assert_found, assert_nothing_found
from jax import lax

from jax_course.doctor import diagnose


def test_unrolled_loop_python_loop():
    def f(x):
        for _ in range(2000):
            x = jnp.sin(x)  # here
        return x

    assert_found("unrolled-loop", diagnose(f, jnp.ones(3)))


def test_unrolled_loop_inside_scan():
    def f(x):
        def outer(x, _):
            for _ in range(400):
                x = x * 0.99 + 0.01  # here
            return x, None

        return lax.scan(outer, x, length=3)[0]

    assert_found("unrolled-loop", diagnose(f, jnp.ones(3)))


def test_unrolled_loop_recursion():
    def f(x, n=300):
        return x if n == 0 else f(jnp.sin(x), n - 1)  # here

    assert_found("unrolled-loop", diagnose(f, jnp.ones(2)))


def test_unrolled_loop_builtin_sum():
    def f(x):
        return sum(x)  # here

    assert_found("unrolled-loop", diagnose(f, jnp.ones(1000)))


def test_large_constant_data_closed_over():
    table = np.ones((4000, 4000), np.float32)

    def f(v):
        return table @ v

    assert_found("large-constant", diagnose(f, jnp.ones(4000)), marked=False)


def test_large_constant_dataset():
    data = jnp.ones((50_000, 100))

    @jax.jit
    def f(w):
        return jnp.mean((data @ w) ** 2)  # here

    assert_found("large-constant", diagnose(f, jnp.ones(100)))


def test_large_constant_constant_in_scan():
    class Solver:
        def __init__(self):
            self.matrix = jnp.eye(2500)

        def run(self, v):
            return lax.scan(lambda v, _: (self.matrix @ v, None), v, length=3)[0]

    f = Solver().run
    assert_found("large-constant", diagnose(f, jnp.ones(2500)), marked=False)


def test_compiles_twice_weak_start():
    def f(total, batch):
        return total + batch.mean()

    assert_fact("compiles-twice", diagnose(f, jnp.array(0.0), jnp.ones(4)), marked=False)


def test_compiles_twice_int_start():
    def f(state, x):
        return {"total": state["total"] + x.sum(), "n": state["n"] + 1}

    assert_fact(
        "compiles-twice",
        diagnose(f, {"total": jnp.array(0), "n": jnp.array(0)}, jnp.ones(3)),
        marked=False,
    )


def test_compiles_twice_half_precision():
    @jax.jit
    def f(w, g):
        return w - 0.1 * g

    assert_fact("compiles-twice", diagnose(f, jnp.ones(3, jnp.bfloat16), jnp.ones(3)), marked=False)


def test_compiles_twice_full_is_weak():
    def f(position, velocity):
        return position + 0.1 * velocity, velocity

    assert_fact("compiles-twice", diagnose(f, jnp.full(3, 1.0), jnp.ones(3)), marked=False)


def test_compiles_twice_best_so_far():
    class State(NamedTuple):
        w: jax.Array
        best: jax.Array

    def f(state, x):
        loss = jnp.sum(state.w * x)
        return State(state.w - 0.1 * x, jnp.minimum(state.best, loss)), loss

    assert_fact(
        "compiles-twice",
        diagnose(f, State(jnp.ones(2), jnp.array(jnp.inf)), jnp.ones(2)),
        marked=False,
    )


def test_compiles_twice_running_average():
    def f(average, x, decay=0.9):
        return decay * average + (1 - decay) * x.mean()

    assert_fact("compiles-twice", diagnose(f, jnp.asarray(0.0), jnp.ones(4)), marked=False)


def test_compiles_twice_weak_parameter():
    def f(params, x):
        grads = jax.grad(lambda p: jnp.sum(p["a"] * x + p["b"]))(params)
        return jax.tree.map(lambda p, g: p - jnp.float32(0.1) * g, params, grads)

    assert_fact(
        "compiles-twice",
        diagnose(f, {"a": jnp.ones(2), "b": jnp.array(0.0)}, jnp.ones(2)),
        marked=False,
    )


def test_compiles_twice_second_argument():
    def f(w, momentum, x):
        momentum = 0.9 * momentum + x
        return w - momentum, momentum

    assert_fact(
        "compiles-twice", diagnose(f, jnp.ones(3), jnp.zeros(3, int), jnp.ones(3)), marked=False
    )


def test_compiles_twice_state_through_scan():
    def f(h, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h + x), None), h, xs)[0]

    assert_fact("compiles-twice", diagnose(f, jnp.array(0.0), jnp.ones(5)), marked=False)


def test_compiles_twice_grows():
    def f(state, x):
        return {"w": state["w"] + x, "losses": jnp.append(state["losses"], x.sum())}

    assert_fact(
        "compiles-twice",
        diagnose(f, {"w": jnp.ones(2), "losses": jnp.zeros(1)}, jnp.ones(2)),
        marked=False,
    )


def test_compiles_twice_replaced_leaf():
    def f(state, x):
        return {"h": jnp.tanh(state["h"] * x), "last": x.sum()}

    assert_fact(
        "compiles-twice",
        diagnose(f, {"h": jnp.ones(3), "last": jnp.array(0.0)}, jnp.ones(3)),
        marked=False,
    )


def test_a_dozen_layers_is_sound():
    def f(layers, x):
        for w in layers:
            x = jnp.tanh(x @ w)
        return x.sum()

    assert_nothing_found(diagnose(f, [jnp.eye(3)] * 24, jnp.ones(3)))


def test_a_hundred_short_turns_is_sound():
    def f(x):
        for _ in range(100):
            x = 0.5 * (x + 2 / x)
        return x

    assert_nothing_found(diagnose(f, jnp.ones(2)))


def test_weak_scale_is_sound():
    def f(scale, x):
        return jnp.sum((scale * x - 1) ** 2) + scale * x.sum()

    assert_nothing_found(diagnose(f, jnp.array(2.0), jnp.ones(3)))


def test_python_number_state_is_sound():
    def f(total, count, x):
        return total + x.sum(), count + 1

    assert_nothing_found(diagnose(f, 0.0, 0, jnp.ones(3)))


def test_image_to_float_is_sound():
    def f(batch):
        return {"image": batch["image"] / 255 - batch["image"].mean(), "label": batch["label"]}

    assert_nothing_found(diagnose(f, {"image": jnp.ones((2, 2), jnp.uint8), "label": jnp.array(1)}))


def test_static_options_is_sound():
    @partial(jax.jit, static_argnames=("how", "power", "act"))
    def f(x, *, how, power, act, extra=None):
        jax.debug.print("{}", x)
        return getattr(jnp, how)(act(x) ** power) if power > 1 else x.sum()

    args, kwargs = (jnp.ones(3),), {"how": "mean", "power": 2.0, "act": jnp.tanh}
    assert_nothing_found(diagnose(f, *args, **kwargs))


def test_a_count_carried_beside_the_argument_in_a_long_loop_is_sound():
    def f(x):
        turn = lambda _, carry: (0.5 * carry[0] + x, carry[1] + (carry[0] < 4))
        return lax.fori_loop(0, 2_000, turn, (x, jnp.zeros(2, int)))[1]

    assert_nothing_found(diagnose(f, jnp.ones(2)))


def test_whole_numbers_added_to_floats_are_no_fault():
    assert_nothing_found(diagnose(lambda count, x: count + x, jnp.arange(3), jnp.ones(3)))


def test_a_loop_that_may_be_over_the_leaves_is_a_fact():
    def f(layers):
        return [2 * layer for layer in layers]  # here

    assert_fact("unrolled-loop", diagnose(f, [np.ones(2, np.float32)] * 200))
