"""`key-reuse`: faulty programs, and sound ones like them."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from doctor.findings import assert_fact, assert_found, assert_nothing_found
from jax import lax, random

from jax_course.doctor import diagnose


def test_key_reuse_one_key_twice():
    def f(key):
        height = random.normal(key, (4,))
        weight = random.normal(key, (4,))  # here
        return height, weight

    assert_found("key-reuse", diagnose(f, random.PRNGKey(0)))


def test_key_reuse_key_in_scan():
    def f(key, x):
        def step(x, _):
            x = x + random.normal(key, x.shape)  # here
            return x, x

        return lax.scan(step, x, length=5)[1]

    assert_found("key-reuse", diagnose(f, random.key(0), jnp.zeros(2)))


def test_key_reuse_dropout_twice():
    def dropout(key, x):
        return jnp.where(random.bernoulli(key, 0.5, x.shape), 2 * x, 0)  # here

    @jax.jit
    def f(w, x, key):
        h = dropout(key, jnp.tanh(x @ w))
        return dropout(key, jnp.tanh(h @ w))

    assert_found("key-reuse", diagnose(f, jnp.ones((4, 4)), jnp.ones((2, 4)), random.PRNGKey(0)))


def test_key_reuse_split_not_kept():
    def f(key):
        total = 0.0
        for _ in range(3):
            _, sub = random.split(key)  # here
            total += random.uniform(sub)  # here
        return total

    assert_found("key-reuse", diagnose(f, random.key(0)))


def test_key_reuse_fold_same():
    def f(key, step):
        a = random.normal(random.fold_in(key, step), (3,))
        b = random.normal(random.fold_in(key, step), (3,))  # here
        return a * b

    assert_found("key-reuse", diagnose(f, random.PRNGKey(0), 3))


def test_key_reuse_carry_not_advanced():
    def f(key):
        def body(i, carry):
            key, x = carry
            new_key, sub = random.split(key)  # here
            return key, x + random.normal(sub)  # here

        return lax.fori_loop(0, 4, body, (key, 0.0))[1]

    assert_found("key-reuse", diagnose(f, random.key(0)))


def test_key_reuse_tiled_keys():
    def f(key):
        keys = jnp.tile(key, (5, 1))
        return jax.vmap(lambda k: random.normal(k, (2,)))(keys)  # here

    assert_found("key-reuse", diagnose(f, random.PRNGKey(0)))


def test_key_reuse_key_returned():
    def f(state):
        noise = random.normal(state["key"], (3,))  # here
        return {"x": state["x"] + noise, "key": state["key"]}

    assert_found("key-reuse", diagnose(f, {"x": jnp.zeros(3), "key": random.key(0)}))


def test_key_reuse_same_on_each_shard():
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))

    @partial(jax.shard_map, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))
    def f(x, key):
        return x + random.normal(key, x.shape)  # here

    assert_found("key-reuse", diagnose(f, jnp.arange(8.0), random.key(0)))


def test_key_reuse_init_helper_twice():
    def dense(key, n, m):
        return random.normal(key, (n, m)) / n**0.5  # here

    def f(key):
        return [dense(key, 4, 4), dense(key, 4, 4)]

    assert_found("key-reuse", diagnose(f, random.key(0)))


def test_key_reuse_one_half_used_twice():
    def f(key):
        k1, k2 = random.split(key)
        a = random.normal(k1, (3,))
        b = random.normal(k1, (3,))  # here
        return a - 2 * b

    assert_found("key-reuse", diagnose(f, random.key(0)))


def test_key_reuse_one_key_for_every_leaf():
    def f(key, params):
        return jax.tree.map(lambda p: p + 0.1 * random.normal(key, p.shape), params)  # here

    assert_found("key-reuse", diagnose(f, random.key(0), {"a": jnp.zeros(3), "b": jnp.ones(3)}))


def test_key_reuse_one_noise_for_two_things():
    def noise(key, scale):
        return scale * random.normal(key, (5,))  # here

    def f(key, position, velocity):
        return position + noise(key, 0.1), velocity + noise(key, 0.5)

    assert_found("key-reuse", diagnose(f, random.key(0), jnp.zeros(5), jnp.ones(5)))


def test_fold_and_split_is_sound():
    def f(key):
        a, b = random.split(key)
        c = [random.normal(random.fold_in(key, i)) for i in range(3)]
        return random.normal(a) + random.normal(b) + sum(c)

    assert_nothing_found(diagnose(f, random.key(0)))


def test_either_draw_is_sound():
    f = jax.vmap(
        lambda key, p: lax.cond(p, lambda: random.normal(key), lambda: random.uniform(key))
    )
    assert_nothing_found(diagnose(f, random.split(random.key(0), 2), jnp.array([True, False])))


def test_remat_dropout_is_sound():
    @jax.checkpoint
    def layer(w, key):
        return jnp.tanh(w * random.bernoulli(key, 0.5, w.shape))

    def f(w, key):
        key, sub = random.split(key)
        return w - jax.grad(lambda w: layer(w, sub).sum())(w), key

    assert_nothing_found(diagnose(f, jnp.ones(4), random.key(0)))


def test_ragged_loops_is_sound():
    def one(n, x, key):
        def body(c):
            i, total, key = c
            key, sub = random.split(key)
            return i + 1, total + x[i] + random.normal(sub), key

        return lax.while_loop(lambda c: c[0] < n, body, (0, 0.0, key))[1]

    f = jax.vmap(one)
    assert_nothing_found(
        diagnose(f, jnp.array([1, 3, 2]), jnp.ones((3, 3)), random.split(random.key(0), 3))
    )


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: -b + a,
        lambda a, b: a / b,
        lambda a, b: a > b,
        lambda a, b: jnp.stack([a, b]),
        lambda a, b: (a, b),
    ],
)
def test_the_arithmetic_does_not_change_the_verdict(combine):
    def f(key):
        rain = 3 + random.normal(key, (4,))
        return combine(rain, 2 * random.normal(key, (4,)))  # here

    assert_found("key-reuse", diagnose(f, random.key(0)))


def walk(key, drift):
    return lax.scan(lambda x, k: (x + drift + random.normal(k), x), 0.0, random.split(key, 3))[1]


@pytest.mark.parametrize("new_key", [random.key, random.PRNGKey])
def test_a_clone_says_that_the_same_numbers_are_meant(new_key):
    same = lambda key: walk(key, 0.1) - walk(key, 0.2)
    assert_found("key-reuse", diagnose(same, new_key(0)), marked=False)
    cloned = lambda key: walk(random.clone(key), 0.1) - walk(key, 0.2)
    assert_nothing_found(diagnose(cloned, new_key(0)), facts=0)
    in_a_loop = lambda key: lax.map(lambda drift: walk(random.clone(key), drift), jnp.ones(3))
    assert_nothing_found(diagnose(in_a_loop, new_key(0)), facts=0)


def test_one_clone_is_one_key():
    def f(key):
        again = random.clone(key)
        return random.normal(again) + random.normal(again)  # here

    assert_found("key-reuse", diagnose(f, random.key(0)))


def test_a_comment_at_either_draw_or_at_a_caller_says_so_too():
    def at_the_second(key):
        first = random.normal(key)
        return first - random.normal(
            key,  # doctor: ignore[nan, key-reuse]
        )

    def at_the_first(key):
        first = random.normal(key)  # doctor: ignore
        return first - random.normal(key)

    def at_a_caller(key):
        return walk(key, 0.1) - walk(key, 0.2)  # doctor: ignore[key-reuse]

    def of_another_kind(key):
        return walk(key, 0.1) - walk(key, 0.2)  # doctor: ignore[nan]

    for f in (at_the_second, at_the_first, at_a_caller):
        assert_nothing_found(diagnose(f, random.key(0)), facts=0)
    assert_found("key-reuse", diagnose(of_another_kind, random.key(0)), marked=False)


def test_one_key_for_a_whole_vmap_is_a_fact():
    jitter = lambda key, x: x + random.normal(key)  # here
    shared, own = jax.vmap(jitter, (None, 0)), jax.vmap(jitter)
    assert_fact("key-reuse", diagnose(shared, random.key(0), jnp.zeros(3)))
    assert_nothing_found(diagnose(own, random.split(random.key(0), 3), jnp.zeros(3)), facts=0)


@pytest.mark.full
def test_a_key_that_one_call_of_a_library_uses_twice_is_a_fact():
    heads = lambda key: random.binomial(key, 30, 0.4)  # here
    assert_fact("key-reuse", diagnose(heads, random.key(0)))
    assert_found("key-reuse", diagnose(lambda key: heads(key) - heads(key), random.key(0)))
