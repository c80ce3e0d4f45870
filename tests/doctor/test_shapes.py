"""`broadcast`: faulty programs, and sound ones like them."""

import jax
import jax.numpy as jnp
import pytest
from doctor.findings import assert_fact, assert_found, assert_nothing_found

from jax_course.doctor import diagnose


def test_broadcast_column_against_labels():
    def f(weights, x, y):
        predicted = x @ weights
        return jnp.mean((predicted - y) ** 2)  # here

    assert_found("broadcast", diagnose(f, jnp.ones((3, 1)), jnp.ones((8, 3)), jnp.arange(8.0)))


def test_broadcast_labels_column():
    def f(w, x, y):
        return jnp.abs(x @ w - y).mean()  # here

    assert_found("broadcast", diagnose(f, jnp.ones(3), jnp.ones((6, 3)), jnp.ones((6, 1))))


def test_broadcast_bce():
    def f(w, x, y):
        p = jax.nn.sigmoid(x @ w)
        return -jnp.mean(y * jnp.log(p) + (1 - y) * jnp.log(1 - p))  # here

    assert_found(
        "broadcast",
        diagnose(f, jnp.zeros((3, 1)), jnp.ones((4, 3)), jnp.array([0.0, 1.0, 1.0, 0.0])),
    )


def test_broadcast_accuracy_column():
    def f(logits, labels):
        return (logits.argmax(-1) == labels).mean()  # here

    assert_found("broadcast", diagnose(f, jnp.ones((6, 3)), jnp.zeros((6, 1), int)))


def test_broadcast_no_keepdims():
    def f(counts):
        return counts / counts.sum(axis=1)  # here

    assert_found("broadcast", diagnose(f, jnp.arange(1.0, 10.0).reshape(3, 3)))


def test_broadcast_step_inside_grad():
    def loss(w, x, y):
        error = x @ w - y  # here
        return jnp.mean(error**2)

    def f(w, x, y):
        return w - 0.1 * jax.grad(loss)(w, x, y)

    assert_found("broadcast", diagnose(f, jnp.ones((2, 1)), jnp.ones((7, 2)), jnp.ones(7)))


def test_broadcast_vmapped_model():
    def f(w, xs, ys):
        predicted = jax.vmap(lambda x: w @ x)(xs)
        return jnp.mean((ys - predicted) ** 2)  # here

    assert_found("broadcast", diagnose(f, jnp.ones((1, 3)), jnp.ones((5, 3)), jnp.ones(5)))


def test_broadcast_weights_times_losses():
    def f(x, weights):
        losses = jnp.sum(x**2, axis=1, keepdims=True)
        return jnp.sum(weights * losses)  # here

    assert_fact("broadcast", diagnose(f, jnp.ones((5, 3)), jnp.arange(5.0)))


def test_broadcast_td_target():
    def f(q, actions, rewards):
        chosen = jnp.take_along_axis(q, actions[:, None], axis=1)
        return jnp.mean((chosen - rewards) ** 2)  # here

    assert_found("broadcast", diagnose(f, jnp.ones((5, 3)), jnp.zeros(5, int), jnp.arange(5.0)))


def test_broadcast_slice_column():
    def f(data, y):
        return data[:, :1] - y  # here

    assert_found("broadcast", diagnose(f, jnp.ones((5, 3)), jnp.arange(5.0)))


def test_broadcast_many_models_at_once():
    f = jax.vmap(lambda w, x, y: jnp.mean((x @ w - y) ** 2), (0, None, None))  # here
    assert_found("broadcast", diagnose(f, jnp.ones((3, 2, 1)), jnp.ones((5, 2)), jnp.ones(5)))


def test_broadcast_row_against_column():
    def f(w, x, y):
        return jnp.mean((w @ x.T - y) ** 2)  # here

    assert_found("broadcast", diagnose(f, jnp.ones((1, 2)), jnp.ones((5, 2)), jnp.ones((5, 1))))


def test_all_pairs_on_purpose_is_sound():
    def f(x):
        return jnp.sum((x[:, None] - x) ** 2)

    assert_nothing_found(diagnose(f, jnp.arange(5.0)))


def test_squared_distances_is_sound():
    def f(a, b):
        d = jnp.sum(a**2, 1, keepdims=True) + jnp.sum(b**2, 1) - 2 * a @ b.T
        return jnp.exp(-d).mean()

    assert_nothing_found(diagnose(f, jnp.eye(3), jnp.ones((3, 3))))


def test_features_of_a_column_are_sound_once_the_row_is_written_out():
    def f(w, t, frequencies):
        return jnp.mean(jnp.sin(t * frequencies[None, :]) @ w)  # here

    assert_fact("broadcast", diagnose(f, jnp.ones(4), jnp.ones((4, 1)), jnp.arange(4.0)))


def test_a_graph_that_is_scaled_from_both_sides_is_sound():
    def f(a):
        scale = a.sum(axis=1) ** -0.5
        return scale[:, None] * a * scale

    assert_nothing_found(diagnose(f, jnp.array([[1.0, 1, 1], [1, 1, 0], [0, 1, 1]])))


def test_nested_vmap_kernel_is_sound():
    def f(x, y):
        return jax.vmap(lambda a: jax.vmap(lambda b: jnp.exp(-jnp.sum((a - b) ** 2)))(y))(x).mean()

    assert_nothing_found(diagnose(f, jnp.arange(4.0).reshape(4, 1), jnp.ones((4, 1))))


def test_ranking_loss_is_sound():
    def f(w, x, y):
        s = x @ w
        return jnp.mean(jax.nn.softplus(s.reshape(-1, 1) - s) * (y[:, None] < y))

    assert_nothing_found(diagnose(f, jnp.ones(3), jnp.arange(12.0).reshape(4, 3), jnp.arange(4.0)))


def test_square_batch_layer_norm_is_sound():
    def f(gain, x):
        return jnp.mean(
            ((x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * gain - x.mean(0)) ** 2
        )

    assert_nothing_found(diagnose(f, jnp.ones(3), jnp.arange(9.0).reshape(3, 3) ** 2))


def test_radial_features_is_sound():
    def f(w, x, centres):
        z = x @ w
        return jnp.exp(-((z[:, None] - centres) ** 2)).sum()

    assert_nothing_found(diagnose(f, jnp.ones(2), jnp.ones((4, 2)), jnp.arange(4.0)))


def test_degrees_of_a_graph_is_sound():
    def f(a):
        degree = a.sum(axis=1)
        return a / degree[:, None], a / a.sum(axis=0), jnp.diag(degree) - a, a.T / degree

    assert_nothing_found(diagnose(f, jnp.arange(1.0, 10.0).reshape(3, 3)))


@pytest.mark.parametrize(
    "column", [lambda y: y[:, None], lambda y: y.reshape(-1, 1), lambda y: jnp.expand_dims(y, 1)]
)
def test_an_axis_that_the_user_added_makes_it_a_fact(column):
    def f(slope, x, y):
        return jnp.abs(slope * x - column(y)).mean()  # here

    assert_fact("broadcast", diagnose(f, 2.0, jnp.arange(6.0), jnp.ones(6)))


def test_a_column_of_indices_meets_every_row():
    def f(scores, picks):
        return scores[jnp.arange(4), picks].mean()  # here

    assert_found("broadcast", diagnose(f, jnp.ones((4, 2)), jnp.zeros((4, 1), int)))


@pytest.mark.parametrize(
    "score",
    [
        lambda a, b: jnp.mean((a - b) ** 2),
        lambda a, b: jnp.mean((-b + a) ** 2),
        lambda a, b: jnp.square(b - a).mean(0).mean(),
        lambda a, b: jnp.trace((a - b) @ (a - b).T),
        lambda a, b: a - b,
        lambda a, b: (a * b) @ b,
    ],
)
def test_what_is_done_with_the_pairs_does_not_change_the_verdict(score):
    report = diagnose(score, jnp.ones((5, 1)), jnp.arange(5.0))
    assert [finding.kind for finding in report] == ["broadcast"]
