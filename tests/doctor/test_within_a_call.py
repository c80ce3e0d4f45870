"""Unused work, descent, finite differences, integers, `size=` and softmax."""

# ruff: noqa: F841

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from doctor.findings import assert_fact, assert_found, assert_nothing_found
from jax import lax, random

from jax_course.doctor import diagnose

X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
W = jnp.array([0.5, -1.0, 2.0])


def misfit(w):
    return jnp.mean((X @ w - 1) ** 2)


def test_a_gradient_that_reaches_no_result():
    def step(encoder, decoder):
        first = jax.grad(misfit)(encoder)
        second = jax.grad(misfit)(decoder)  # here
        return encoder - 0.1 * first, decoder - 0.1 * first

    assert_fact("unused", diagnose(step, W, -W))


def test_a_mask_that_a_helper_ignores():
    pool = lambda vectors, mask: vectors.mean(0)

    def sentence(table, tokens):
        real = tokens > 0  # here
        return pool(table[tokens], real)

    assert_fact("unused", diagnose(sentence, X, jnp.array([2, 1, 0])))


def test_scores_that_are_masked_and_then_not_used():
    def attend(scores):
        masked = jnp.where(jnp.tri(3, dtype=bool), scores, -1e9)  # here
        return jax.nn.softmax(scores)

    assert_fact("unused", diagnose(attend, X[:3]))


def test_a_loss_and_a_helpers_second_result_may_be_dropped():
    def loss(w):
        extras = {"largest": w.max()}
        return misfit(w), extras

    step = lambda w: w - 0.1 * jax.grad(loss, has_aux=True)(w)[0]
    assert_nothing_found(diagnose(step, W), facts=0)


def test_an_update_that_is_subtracted_goes_uphill(optax):
    adam = optax.adam(0.1)

    def step(w, state):
        update, state = adam.update(jax.grad(misfit)(w), state)
        return w - update, state  # here

    assert_fact("uphill", diagnose(step, W, adam.init(W)))


def test_a_leaf_that_is_masked_out_goes_uphill(optax):
    optimiser = optax.masked(optax.sgd(0.1), {"frozen": False, "trained": True})

    def step(p):
        gradient = jax.grad(lambda p: 0.01 * misfit(p["frozen"]) + misfit(p["trained"]))(p)
        return optax.apply_updates(p, optimiser.update(gradient, optimiser.init(p))[0])  # here

    report = diagnose(step, {"frozen": W, "trained": W})
    assert_fact("uphill", report)
    assert "frozen" in report.facts[0] and "trained" not in report.facts[0]


def train(optimiser, keep_state=True, steps=12):
    def step(carry, _):
        w, state = carry
        update, new = optimiser.update(jax.grad(misfit)(w), state)  # here
        return (w + update, new if keep_state else state), None  # here

    return diagnose(lambda w: lax.scan(step, (w, optimiser.init(w)), length=steps)[0][0], W)


def test_momentum_that_overshoots_is_sound(optax):
    assert_nothing_found(train(optax.sgd(0.5, momentum=0.9)), facts=0)


def test_an_optimisers_state_that_a_scan_does_not_carry(optax):
    assert_found("not-fed-back", train(optax.adam(0.1), keep_state=False))


def test_a_schedule_that_ends_before_the_scan_does(optax):
    assert_fact("stalled", train(optax.sgd(optax.linear_schedule(0.1, 0, 4))))
    assert_nothing_found(train(optax.sgd(optax.linear_schedule(0.1, 0, 12))), facts=0)


@pytest.mark.parametrize("factor", [3, -3, 1.5])
def test_a_custom_rule_is_compared_with_finite_differences(factor):
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, g: (factor * x**2 * g,))

    def loss(w):
        powers = cube(X @ w)  # here
        return powers.mean()

    for f in (loss, lambda w: w - 0.1 * jax.grad(loss)(w)):
        report = diagnose(f, W)
        assert_nothing_found(report, facts=0) if factor == 3 else assert_fact(
            "wrong-gradient", report
        )


def test_an_unrolled_bisection_is_at_odds_with_finite_differences():
    def side(area):
        low, width = 0 * area, 4.0
        for _ in range(20):
            width /= 2
            low = jnp.where((low + width) ** 2 < area, low + width, low)
        return low  # its derivative is 1 / (2 * side)

    (fact,) = [fact for fact in diagnose(side, 4.1).facts if fact.kind == "wrong-gradient"]
    assert "a derivative of 0," in fact and fact.endswith("give 1.01.")


def test_a_target_that_is_held_fast_is_sound():
    loss = lambda w: jnp.mean((X[1:] @ w - lax.stop_gradient(1 + X[:-1] @ w)) ** 2)
    assert_nothing_found(diagnose(loss, W), facts=0)


@pytest.mark.parametrize(
    ("f", "x", "words"),
    [
        (
            lambda x: (x - 100) / 2,
            np.uint8([30, 200]),
            "-70 does not fit in uint8, and becomes 186",
        ),
        (lambda x: x.prod(), np.arange(1, 14), "6,227,020,800 does not fit in int32"),
        (lambda x: x.astype(jnp.int8), np.array([5, 130]), "becomes -126"),
    ],
)
def test_an_integer_that_wraps(f, x, words):
    (finding,) = diagnose(f, x)
    assert finding.kind == "integer-wrap" and words in finding.evidence


def test_a_hash_is_a_fact_and_a_wrap_that_is_masked_away_is_nothing():
    assert_fact("integer-wrap", diagnose(lambda x: x * x, np.uint32([70_000])), marked=False)
    for f in (lambda x: (x * 1103515245) & 0xFFFF, lambda x: (x >> 2).astype("uint8")):
        assert_fact("integer-wrap", diagnose(f, np.int32([70_000])), marked=False)
    gap = lambda a, b: jnp.where(a > b, a - b, b - a)
    assert_nothing_found(diagnose(gap, np.uint8([3, 9]), np.uint8([7, 2])), facts=0)


@pytest.mark.parametrize("find", [jnp.nonzero, jnp.argwhere, jnp.unique])
def test_a_list_that_size_cuts_short(find):
    x = jnp.array([[0, 5, 6, 0], [7, 0, 5, 0]])
    assert_found("cut-short", diagnose(lambda x: find(x, size=3), x))  # here
    assert_nothing_found(diagnose(lambda x: find(x, size=4), x), facts=0)


def test_asking_for_only_the_first_is_a_fact():
    assert_fact("cut-short", diagnose(lambda x: jnp.nonzero(x, size=1), jnp.ones(3)))  # here


def by_hand(z):
    return jnp.exp(z) / jnp.exp(z).sum(-1, keepdims=True)


@pytest.mark.parametrize("first", [jax.nn.softmax, by_hand])
@pytest.mark.parametrize(
    "second", [jax.nn.log_softmax, lambda z: jax.nn.logsumexp(z, -1) - z[:, 0]]
)
def test_a_softmax_of_probabilities(first, second):
    assert_found("softmax", diagnose(lambda z: second(first(z)), X), marked=False)
    assert_nothing_found(diagnose(lambda z: second(jnp.log(first(z))), X), facts=0)


def test_probabilities_where_logits_are_expected(optax):
    choose = lambda z: random.categorical(random.key(0), jax.nn.softmax(z))  # here
    assert_found("softmax", diagnose(choose, X))
    loss = lambda z: optax.sigmoid_binary_cross_entropy(jax.nn.sigmoid(z), 1.0)  # here
    assert_found("softmax", diagnose(loss, X))
    assert_nothing_found(diagnose(jax.grad(lambda z: jax.nn.log_sigmoid(z).sum()), X), facts=0)


def test_a_softmax_down_the_batch():
    assert_fact("softmax", diagnose(lambda z: jax.nn.softmax(z, axis=0), X))  # here
    assert_nothing_found(diagnose(lambda z: jax.vmap(jax.nn.softmax, 1)(z), X), facts=0)
