"""`nan` and `lost-digits`: faulty programs, and sound ones like them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from doctor.findings import assert_fact, assert_found, assert_nothing_found
from jax import lax

from jax_course.doctor import diagnose


def test_nan_log_of_a_negative():
    def f(x):
        shifted = x - 2
        logs = jnp.log(shifted)  # here
        return 3 * logs

    assert_found("nan", diagnose(f, jnp.array([1.0, 3.0])))


def test_nan_softmax_overflow():
    def f(logits):
        e = jnp.exp(logits)
        return e / e.sum()  # here

    assert_found("nan", diagnose(f, jnp.array([1.0, 100.0])))


def test_nan_zero_log_zero():
    def f(p):
        return -jnp.sum(p * jnp.log(p))  # here

    assert_found("nan", diagnose(f, jnp.array([0.0, 1.0])))


def test_nan_constant_column():
    @jax.jit
    def f(x):
        centred = x - x.mean(0)
        return centred / x.std(0)  # here

    assert_found("nan", diagnose(f, jnp.array([[1.0, 2.0], [1.0, 3.0]])))


def test_nan_sqrt_in_scan():
    def f(x):
        def step(x, _):
            y = jnp.sqrt(x)  # here
            return y - 1.0, y

        return lax.scan(step, x, length=8)[1]

    assert_found("nan", diagnose(f, jnp.array(50.0)))


@pytest.mark.full
def test_nan_late_in_long_loop():
    def f(x):
        def body(i, c):
            level, total = c
            return level - 1, total + jnp.sqrt(level)  # here

        return lax.fori_loop(0, 100_000, body, (x, 0.0))[1]

    assert_found("nan", diagnose(f, jnp.array(60_000.0)))


def test_nan_not_positive_definite():
    def f(a):
        factor = jnp.linalg.cholesky(a)  # here
        return 2 * jnp.log(jnp.diag(factor)).sum()

    assert_found("nan", diagnose(f, jnp.array([[1.0, 2.0], [2.0, 1.0]])))


def test_nan_whole_row_masked():
    def f(scores, mask):
        masked = jnp.where(mask, scores, -jnp.inf)
        return jax.nn.softmax(masked)  # here

    assert_found("nan", diagnose(f, jnp.ones((2, 2)), jnp.array([[True, False], [False, False]])))


def test_nan_arccos():
    @jax.checkpoint
    def angle(c):
        return jnp.arccos(c)  # here

    f = jax.vmap(lambda c: angle(c * 1.1))
    assert_found("nan", diagnose(f, jnp.array([0.5, 1.0])))


def test_nan_guarded_and_not():
    def f(x):
        safe = jnp.where(x > 0, jnp.log(x), 0.0)
        root = x**0.5  # here
        return safe + root

    assert_found("nan", diagnose(f, jnp.array([-1.0, 1.0])))


def test_nan_custom_jvp_nan():
    @jax.custom_jvp
    def g(x):
        return jnp.log1p(x)  # here

    g.defjvp(lambda p, t: (g(p[0]), t[0] / (1 + p[0])))

    def f(x):
        return lax.while_loop(lambda x: x > -5, lambda x: g(x) - 1, x)

    assert_found("nan", diagnose(f, jnp.array(1.0)))


def test_nan_empty_mean():
    def f(x, mask):
        return jnp.mean(x, where=mask)  # here

    assert_found("nan", diagnose(f, jnp.ones(3), jnp.zeros(3, bool)))


def test_nan_library_has_no_answer():
    def f(x):
        return jax.scipy.special.ndtri(x), jax.scipy.special.logit(x * 0.1)  # here

    assert_found("nan", diagnose(f, jnp.array([1.5])))


def test_nan_python_if_and_nan():
    def f(x):
        if x.sum() > 0:
            x = jnp.log(x)  # here
        return x

    (finding,) = diagnose(f, jnp.array([-1.0, 3.0]))
    assert finding.kind == "nan" and finding.line.endswith("# here")


def test_lost_digits_seconds_since_1970():
    def f(times):
        return jnp.diff(times)

    assert_found("lost-digits", diagnose(f, np.array([1.7e9, 1.7e9 + 1, 1.7e9 + 2])), marked=False)


def test_digits_lost_before_the_call_are_said_to_be_unexamined():
    def gaps(times):
        report = diagnose(lambda times: jnp.diff(times), times)
        return [gap for gap in report.not_examined if "Digits that `times` lost" in gap]

    seconds = 1.7e9 + np.arange(3)
    assert gaps(jnp.asarray(seconds))
    assert not gaps(seconds)
    assert not gaps(jnp.asarray(seconds - seconds[0]))


def test_lost_digits_julian_days():
    def f(days, period):
        phase = (days - days[0]) / period
        return jnp.sin(2 * jnp.pi * phase)

    assert_found("lost-digits", diagnose(f, 2459000.5 + np.linspace(0, 1, 20), 0.3), marked=False)


def test_lost_digits_big_ids():
    def f(ids, wanted):
        return ids == wanted

    assert_found(
        "lost-digits", diagnose(f, np.array([2**32 + 1, 1, 2**33 + 1]), np.int64(1)), marked=False
    )


def test_lost_digits_nanoseconds():
    def f(t):
        return (t - t[0]) / 1e9

    assert_found(
        "lost-digits",
        diagnose(f, np.array([1_700_000_000_000_000_000, 1_700_000_005_000_000_000])),
        marked=False,
    )


def test_lost_digits_two_timestamps():
    def f(start, end):
        return end - start

    assert_found("lost-digits", diagnose(f, 1.7e9, 1.7e9 + 30.0), marked=False)


def test_lost_digits_closed_over_times():
    times = 1.6e9 + np.arange(10.0)

    def f(rate):
        t = jnp.asarray(times)
        return jnp.exp(-rate * (t - t[0]))

    assert_found("lost-digits", diagnose(f, jnp.array(0.1)), marked=False)


def test_lost_digits_too_small():
    def f(p):
        return p / p.max()

    assert_found("lost-digits", diagnose(f, np.array([1e-60, 3e-60])), marked=False)


def test_lost_digits_variance_of_large():
    def f(x):
        return jnp.var(x)

    assert_found("lost-digits", diagnose(f, 1e8 + np.array([0.0, 1.0, 2.0, 3.0])), marked=False)


def test_lost_digits_int_seconds_as_float():
    def f(t):
        hours = t / 3600
        return hours - hours[0]

    assert_found(
        "lost-digits",
        diagnose(f, np.array([1_700_000_000, 1_700_000_010, 1_700_000_020])),
        marked=False,
    )


def test_lost_digits_close_pair():
    def f(a, b):
        return (a - b) * 1e9

    assert_found(
        "lost-digits",
        diagnose(f, np.array([0.3 + 2e-9, 0.7 + 1e-9]), np.array([0.3, 0.7])),
        marked=False,
    )


def test_lost_digits_order_of_times():
    def f(t):
        return jnp.argsort(t)

    assert_found("lost-digits", diagnose(f, 1.7e9 + np.array([3.0, 1.0, 2.0])), marked=False)


def test_lost_digits_too_large():
    def f(x):
        return jnp.log(x).sum()

    assert_found("lost-digits", diagnose(f, np.array([1e45, 2.0])), marked=False)


def test_constant_and_guarded_log_is_sound():
    SCALE = 2.0

    def f(p):
        safe = jnp.where(p > 0, p, 1.0)
        return -SCALE * jnp.sum(p * jnp.log(safe))

    assert_nothing_found(diagnose(f, jnp.array([0.0, 0.25, 0.75])))


def test_causal_attention_is_sound():
    def f(q, k, v):
        scores = q @ k.T
        allowed = jnp.arange(4)[:, None] >= jnp.arange(4)
        return (jax.nn.softmax(jnp.where(allowed, scores, -jnp.inf)) @ v).sum()

    assert_nothing_found(diagnose(f, jnp.eye(4), jnp.eye(4) + 1, jnp.arange(16.0).reshape(4, 4)))


def test_mask_returned_is_sound():
    def f(logits, allowed):
        return jax.nn.log_softmax(jnp.where(allowed, logits, -jnp.inf)), jnp.log(allowed * 1.0)

    assert_nothing_found(diagnose(f, jnp.ones(3), jnp.array([True, False, True])))


def test_guarded_forward_is_sound():
    def f(a, b):
        return jnp.where(b != 0, a / b, 0.0)

    assert_nothing_found(diagnose(f, jnp.array([0.0, 1.0]), jnp.array([0.0, 2.0])))


def test_missing_data_is_sound():
    def f(x):
        return x - jnp.nanmean(x), jnp.nan_to_num(x).sum(), jnp.where(x > 1, x, jnp.nan)

    assert_nothing_found(diagnose(f, jnp.array([1.0, jnp.nan, 3.0])))


def test_nans_dealt_with_is_sound():
    def f(x):
        return (
            jnp.log(x),
            1 / jnp.where(x > 0, x, jnp.inf),
            jnp.nan_to_num(x / x),
            jnp.minimum(1 / x, 9),
            jnp.exp(-1 / x),
            jnp.nanmean(x / x),
        )

    assert_nothing_found(diagnose(f, jnp.array([0.0, 1.0])))


def test_ordinary_float64_is_sound():
    data = np.random.default_rng(0).normal(size=(50, 3))

    def f(x, y):
        return x @ jnp.linalg.lstsq(x, y)[0] - y

    assert_nothing_found(diagnose(f, data, data @ np.array([1.0, 2.0, 3.0])))


def test_mean_time_is_sound():
    def f(t, prices):
        return t.mean(), prices.std(), jnp.log(prices)

    assert_nothing_found(
        diagnose(f, 1.7e9 + np.arange(5.0), np.array([250_000.37, 1_310_000.11, 480_500.5]))
    )


def test_chaos_is_sound():
    def f(x):
        return lax.fori_loop(0, 200, lambda _, x: 3.9 * x * (1 - x), x)

    assert_nothing_found(diagnose(f, np.array([0.1, 0.3])))


def test_large_but_far_apart_is_sound():
    def f(years, people):
        return jnp.polyfit(years - years.mean(), people, 1), jnp.diff(people), people / people.sum()

    assert_nothing_found(diagnose(f, np.arange(2000.0, 2010.0), np.linspace(6.1e9, 6.9e9, 10)))


def test_the_logarithm_of_zero_in_an_array_is_a_fact():
    def f(p):
        return jnp.log(p)  # here

    assert_fact("nan", diagnose(f, jnp.array([0.0, 1.0])))


def test_a_nan_that_the_code_writes_is_a_fact():
    def f(readings):
        return jnp.where(readings > 0, readings, jnp.nan)  # here

    assert_fact("nan", diagnose(f, jnp.array([-1.0, 2.0])))
