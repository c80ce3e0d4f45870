"""One program, written in several ways that mean the same, gets one verdict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from doctor.findings import assert_found, assert_nothing_found, watched
from jax import lax

from jax_course.doctor import diagnose

X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
misfit = lambda w: jnp.mean((X @ w - 1) ** 2)

LESS = [lambda a, b: a - b, lambda a, b: -b + a, lambda a, b: -(b - a)]
OVER = [lambda a, b: a / b, lambda a, b: (1 / b) * a, lambda a, b: a * b**-1]


@pytest.mark.parametrize("less", [*LESS, lambda a, b: a + -1 * b])
def test_a_state_that_is_not_fed_back(less):
    def program():
        step = jax.jit(lambda scale, w: less(w, 0.1 * scale * jax.grad(misfit)(w)))
        for scale in range(1, 7):
            step(float(scale), jnp.zeros(4))  # here

    assert_found("not-fed-back", watched(program))


@pytest.mark.parametrize("less", [*LESS, lambda a, b: a + -1 * b])
def test_what_is_taken_away_is_not_state(less):
    report = diagnose(lambda used, stock: less(stock, used), jnp.ones(2, int), jnp.ones(2))
    assert_nothing_found(report, facts=0)


@pytest.mark.parametrize("combine", [*LESS, *OVER])
def test_a_missing_keepdims(combine):
    report = diagnose(lambda x: combine(x, x.sum(1)), X)
    assert [finding.kind for finding in report] == ["broadcast"]
    assert_nothing_found(diagnose(lambda x: combine(x, x.sum(1, keepdims=True)), X), facts=0)


@pytest.mark.parametrize(("less", "over"), list(zip(LESS, OVER, strict=True)))
def test_a_softmax_that_is_taken_twice(less, over):
    def softmax(z):
        powers = jnp.exp(less(z, z.max(1, keepdims=True)))
        return over(powers, powers.sum(1, keepdims=True))

    assert_found("softmax", diagnose(lambda z: softmax(softmax(z)), X), marked=False)
    assert_nothing_found(diagnose(lambda z: softmax(z + softmax(z)), X), facts=0)


@pytest.mark.parametrize(
    "sigmoid",
    [jax.nn.sigmoid, lambda z: 1 / (1 + jnp.exp(-z)), lambda z: jnp.exp(z) / (jnp.exp(z) + 1)],
)
def test_a_sigmoid_that_is_taken_for_logits(sigmoid):
    assert_found("softmax", diagnose(lambda z: jax.nn.log_sigmoid(sigmoid(z)), X))  # here
    assert not diagnose(lambda z: jax.nn.log_sigmoid(z / (1 + jnp.exp(-z))), X)


@pytest.mark.parametrize(
    "clip", [lambda p: jnp.clip(p, 9, 10), lambda p: jnp.minimum(jnp.maximum(p, 9), 10)]
)
def test_a_parameter_that_is_clipped_away(clip):
    assert_found("no-gradient", diagnose(lambda p: clip(p) ** 2, 1.0), marked=False)


@pytest.mark.parametrize("less", LESS)
def test_only_a_wrap_that_lasts_counts(less):
    f = lambda a, b: less(a, b) < 100
    assert_nothing_found(diagnose(f, np.uint8([9, 7]), np.uint8(3)), facts=0)
    assert_found("integer-wrap", diagnose(f, np.uint8([9, 2]), np.uint8(3)), marked=False)


@pytest.mark.parametrize(
    "total",
    [
        lambda x: (x**2).sum(),
        lambda x: jnp.square(x).sum(),
        lambda x: x @ x,
        lambda x: jax.ops.segment_sum(x * 5, jnp.zeros(2, int), 1),
        lambda x: jnp.abs(-x[1] * 6 - 8),
    ],
)
def test_an_integer_that_grows_too_large(total):
    assert_found("integer-wrap", diagnose(total, np.int8([20, 20])), marked=False)
    assert not diagnose(total, np.int8([2, 2]))


@pytest.mark.parametrize(
    "step",
    [
        lambda w, g: w + 0.01 * (g - 0.01 * w),
        lambda w, g: w * (1 - 1e-4) + 0.01 * g,
        lambda w, g: (w.astype("bfloat16") + 0.01 * g.astype("bfloat16")).astype(w.dtype),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_step_uphill(step, sign):
    report = diagnose(lambda w: step(w, sign * jax.grad(misfit)(w)), jnp.ones(4))
    assert [fact.kind for fact in report.facts] == (["uphill"] if sign > 0 else [])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_update_that_16_bits_cannot_hold_in_whatever_dtype_it_is_added(dtype):
    def step(stored):
        w = stored.astype(dtype)
        return (w - 1e-5 * jax.grad(misfit)(w)).astype(stored.dtype)  # here

    def program():
        jitted, w = jax.jit(step), jnp.ones(4, "bfloat16")
        for _ in range(12):
            w = jitted(w)

    assert_found("stalled", watched(program))


@pytest.mark.parametrize(
    "average",
    [
        lambda mean, g: 0.9 * mean + 0.1 * g,
        lambda mean, g: mean + 0.1 * (g - mean),
        lambda mean, g: mean - (mean - g) / 10,
    ],
)
@pytest.mark.parametrize("is_carried", [False, True])
def test_momentum_that_always_starts_from_zero(average, is_carried):
    def step(carry, _):
        w, mean = carry
        new = average(mean, jax.grad(misfit)(w))
        return (w - 0.1 * new, new if is_carried else mean), None

    report = diagnose(lambda w: lax.scan(step, (w, jnp.zeros(4)), length=6)[0][0], jnp.ones(4))
    assert [finding.kind for finding in report] == ([] if is_carried else ["not-fed-back"])


@pytest.mark.parametrize("name", ["gap", "nan", "fill", "params", "_"])
def test_what_a_variable_is_called(name, tmp_path):
    (file := tmp_path / "program.py").write_text(
        f"def f({name}, i):\n    return (jnp.log({name}['a'] - 2) + {name}['a'][i])[0]"
    )
    exec(compile(file.read_text(), str(file), "exec"), names := {"jnp": jnp})
    report = diagnose(names["f"], {"a": jnp.array([1.0, 3.0])}, jnp.array(0))
    assert [(finding.kind, finding.lineno) for finding in report] == [("nan", 2)]
