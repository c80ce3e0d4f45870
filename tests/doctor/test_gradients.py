"""`nan-gradient` and `no-gradient`: faulty programs, and sound ones like them."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from doctor.findings import assert_fact, assert_found, assert_nothing_found
from jax import lax, random

from jax_course.doctor import diagnose


def test_nan_gradient_length_of_zero():
    def f(point, target):
        gap = jnp.linalg.norm(point - target)  # here
        return gap**2

    assert_found("nan-gradient", diagnose(f, jnp.ones(2), jnp.ones(2)))


def test_nan_gradient_where_trap():
    def f(x):
        return jnp.where(x > 0, jnp.sqrt(x), 0.0).sum()  # here

    assert_found("nan-gradient", diagnose(f, jnp.array([-1.0, 4.0])))


def test_nan_gradient_pair_distances():
    def f(points):
        squares = jnp.sum((points[:, None] - points) ** 2, axis=-1)
        distances = jnp.sqrt(squares)  # here
        return distances.sum()

    assert_found("nan-gradient", diagnose(f, jnp.arange(6.0).reshape(3, 2)))


def test_nan_gradient_sinc():
    @jax.jit
    def f(params, x):
        z = params["k"] * x
        y = jnp.where(z == 0, 1.0, jnp.sin(z) / z)  # here
        return y.mean()

    assert_found("nan-gradient", diagnose(f, {"k": 2.0}, jnp.arange(3.0)))


def test_nan_gradient_softplus_guard():
    def f(x):
        y = jnp.where(x > 20, x, jnp.log1p(jnp.exp(x)))  # here
        return y.sum()

    assert_found("nan-gradient", diagnose(f, jnp.array([1.0, 200.0])))


def test_nan_gradient_std_of_equals():
    def f(x):
        spread = jnp.std(x)  # here
        return spread + x.mean()

    assert_found("nan-gradient", diagnose(f, jnp.ones(4)))


def test_nan_gradient_missing_targets():
    def f(w, x, y):
        errors = (w * x - y) ** 2  # here
        return jnp.nanmean(errors)

    assert_found("nan-gradient", diagnose(f, 1.0, jnp.arange(3.0), jnp.array([1.0, jnp.nan, 2.0])))


def test_nan_gradient_missing_readings_in_a_scan():
    def f(gain, readings):
        def step(level, reading):
            moved = level + gain * (reading - level)  # here
            return jnp.where(jnp.isnan(reading), level, moved), None

        return lax.scan(step, readings[0], readings[1:])[0]

    report = diagnose(f, 0.5, jnp.array([1.0, 2.0, jnp.nan, 3.0]))
    assert_found("nan-gradient", report)
    assert "If the data hold NaN, replace it" in report[0].fix


def test_nan_gradient_atan2_origin():
    def f(p):
        def step(total, row):
            return total + jnp.arctan2(row[0], row[1]), None  # here

        return lax.scan(step, 0.0, p)[0]

    assert_found("nan-gradient", diagnose(f, jnp.array([[1.0, 1.0], [0.0, 0.0]])))


def test_nan_gradient_step_with_norm(optax):
    tx = optax.adam(0.1)

    def loss(params, x):
        penalty = jnp.linalg.norm(params["b"])  # here
        return jnp.mean((x @ params["w"] + params["b"]) ** 2) + penalty

    @partial(jax.jit, donate_argnums=(0, 1))
    def f(params, opt_state, x):
        updates, opt_state = tx.update(jax.grad(loss)(params, x), opt_state)
        return optax.apply_updates(params, updates), opt_state

    params = {"w": jnp.ones((3, 2)), "b": jnp.zeros(2)}
    assert_found("nan-gradient", diagnose(f, params, tx.init(params), jnp.ones((4, 3))))


@pytest.mark.full
def test_nan_gradient_nnx_norm(nnx):
    def f(model, x):
        h = model(x)
        return jnp.linalg.norm(h, axis=-1).mean()  # here

    assert_found("nan-gradient", diagnose(f, nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jnp.zeros((2, 3))))


def test_nan_gradient_arccos_at_one():
    def f(a, b):
        cosine = jnp.clip(a @ b, -1, 1)
        return jnp.arccos(cosine)  # here

    assert_found("nan-gradient", diagnose(f, jnp.array([1.0, 0.0]), jnp.array([1.0, 0.0])))


def test_nan_gradient_custom_slope():
    @jax.custom_jvp
    def root(x):
        return jnp.sqrt(x)

    @root.defjvp
    def _(p, t):
        return root(p[0]), t[0] / (2 * root(p[0]))  # here

    def f(x):
        return root(x * x).sum()

    assert_found("nan-gradient", diagnose(f, jnp.zeros(2)))


def test_no_gradient_rounded_parameter():
    def f(params, x):
        return jnp.sum((jnp.round(params["gain"]) * x + params["offset"]) ** 2)

    assert_found(
        "no-gradient",
        diagnose(f, {"gain": jnp.array(1.3), "offset": jnp.array(0.2)}, jnp.arange(3.0)),
        marked=False,
    )


def test_no_gradient_accuracy():
    def f(w, x, y):
        guesses = jnp.argmax(x @ w, axis=1)  # here
        return jnp.mean(guesses == y)

    assert_found(
        "no-gradient", diagnose(f, jnp.ones((3, 2)), jnp.ones((4, 3)), jnp.array([0, 1, 0, 1]))
    )


def test_no_gradient_threshold():
    def f(p, x):
        on = x > p["threshold"]  # here
        return jnp.sum(jnp.where(on, p["gain"] * x, 0))

    assert_found("no-gradient", diagnose(f, {"threshold": 0.5, "gain": 2.0}, jnp.arange(3.0)))


def test_no_gradient_global_in_its_place():
    params = {"w": jnp.ones(3), "b": jnp.zeros(())}

    def f(p, x):
        return jnp.sum((x @ params["w"] + p["b"]) ** 2)

    assert_found("no-gradient", diagnose(f, params, jnp.ones((2, 3))), marked=False)


def test_no_gradient_index_by_parameter():
    def f(delay, signal):
        return signal[delay.astype(int)] ** 2  # here

    assert_found("no-gradient", diagnose(f, jnp.array(1.5), jnp.arange(4.0)))


def test_no_gradient_floor_in_scan():
    def f(p):
        def step(x, _):
            return x * p[0] + jnp.floor(p[1]), None  # here

        return lax.scan(step, 1.0, length=3)[0]

    assert_found("no-gradient", diagnose(f, (0.5, 2.5)))


def test_no_gradient_stopping_time():
    def f(limit):
        return lax.while_loop(lambda t: t < limit, lambda t: t + 0.1, 0.0)  # here

    assert_found("no-gradient", diagnose(f, jnp.array(1.0)))


@pytest.mark.full
def test_no_gradient_unused_layer(nnx):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)

        def __call__(self, x):
            return self.a(nnx.relu(self.a(x)))

    def f(model, x):
        return jnp.mean(model(x) ** 2)

    assert_found("no-gradient", diagnose(f, Net(nnx.Rngs(0)), jnp.ones((2, 3))), marked=False)


@pytest.mark.full
def test_no_gradient_sign_activation(nn):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = jnp.sign(nn.Dense(3)(x))  # here
            return nn.Dense(1)(h)

    x = jnp.ones((2, 3))

    def f(variables, x):
        return jnp.mean(Net().apply(variables, x) ** 2)

    assert_found("no-gradient", diagnose(f, Net().init(random.key(0), x), x))


def test_no_gradient_sampled():
    def f(p, key):
        return random.bernoulli(key, p, (10,)).mean()  # here

    assert_found("no-gradient", diagnose(f, jnp.array(0.3), random.key(0)))


def test_no_gradient_clipped_away():
    def f(p, x):
        rate = jnp.clip(p["rate"], 0.0, 1.0)  # here
        return jnp.sum(rate * x + p["b"])

    assert_found(
        "no-gradient", diagnose(f, {"rate": jnp.array(3.0), "b": jnp.array(1.0)}, jnp.ones(3))
    )


def test_no_gradient_floor_divide():
    def f(width, x):
        return jnp.sum(x // width)  # here

    assert_found("no-gradient", diagnose(f, jnp.array(2.0), jnp.arange(5.0)))


def test_no_gradient_everything_stopped():
    def f(w, x):
        return jnp.mean((lax.stop_gradient(x @ w) - 1) ** 2)  # here

    assert_found("no-gradient", diagnose(f, jnp.ones(2), jnp.ones((3, 2))))


def test_frozen_is_sound():
    def f(p, x):
        h = x @ lax.stop_gradient(p["body"])
        return jnp.mean((h @ p["head"]) ** 2)

    assert_nothing_found(
        diagnose(f, {"body": jnp.ones((3, 3)), "head": jnp.ones(3)}, jnp.ones((2, 3)))
    )


def test_dead_and_zero_is_sound():
    def f(p, x):
        return jnp.mean(
            (jax.nn.relu(x @ p["a"]) @ p["b"] + jnp.maximum(x @ p["a"], 0).sum() - 1) ** 2
        )

    assert_nothing_found(diagnose(f, {"a": -jnp.ones((3, 3)), "b": jnp.zeros(3)}, jnp.ones((2, 3))))


def test_straight_through_is_sound():
    def f(w):
        return jnp.sum((w + lax.stop_gradient(jnp.round(w) - w)) ** 2)

    assert_nothing_found(diagnose(f, jnp.array([1.2, 2.7])))


def test_used_in_other_branch_is_sound():
    def f(p, x):
        return lax.cond(x > 0, lambda: p["up"] * x, lambda: p["down"] * x)

    assert_nothing_found(diagnose(f, {"up": 1.0, "down": 2.0}, jnp.array(1.0)))


def test_custom_slope_of_round_is_sound():
    @jax.custom_vjp
    def quantise(x):
        return jnp.round(x)

    quantise.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))

    def f(w):
        return jnp.sum(quantise(w) ** 2 + jnp.sign(w) * w + w % 1)

    assert_nothing_found(diagnose(f, jnp.array([1.2, -0.7])))


@pytest.mark.full
def test_optimiser_state_is_not_a_parameter_is_sound(optax, nn):
    from flax.training.train_state import TrainState

    def f(state, x):
        return jnp.mean((x @ state.params["w"]) ** 2)

    assert_nothing_found(
        diagnose(
            f,
            TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.adam(0.1)),
            jnp.ones((3, 2)),
        )
    )


def test_sharded_step_is_sound():
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("d"), jax.P()), out_specs=jax.P())
    def f(w, x, key):
        noise = random.normal(random.fold_in(key, lax.axis_index("d")), x.shape)
        return lax.pmean(jnp.mean(((x + noise) @ w) ** 2), "d")

    assert_nothing_found(
        diagnose(
            f,
            jnp.ones(2),
            jax.device_put(jnp.ones((8, 2)), jax.NamedSharding(mesh, jax.P("d"))),
            random.key(0),
        )
    )


@pytest.mark.full
def test_batch_norm_step_is_sound(optax, nnx):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.a, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.drop, self.b = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)

        def __call__(self, x):
            return self.b(self.drop(self.drop(nnx.relu(self.norm(self.a(x))))))

    @nnx.jit
    def f(model, optimiser, x, y):
        loss, grads = nnx.value_and_grad(
            lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean()
        )(model)
        optimiser.update(model, grads)
        return loss

    model = Net(nnx.Rngs(0))
    assert_nothing_found(
        diagnose(
            f,
            model,
            nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param),
            jnp.arange(12.0).reshape(4, 3),
            jnp.array([0, 1, 1, 0]),
        )
    )


def test_a_gradient_inside_a_step_is_examined_by_any_argument_and_with_aux():
    def loss(x, p):
        return jnp.sum(p["gain"] * x), x

    def step(x, p):
        gradient, _ = jax.grad(loss, argnums=1, has_aux=True)(x, p)  # here
        return jax.tree.map(jnp.subtract, p, gradient)

    report = diagnose(step, jnp.ones(2), {"gain": jnp.ones(2), "offset": jnp.ones(2)})
    assert_found("no-gradient", report)
    assert "`p['offset']`" in report[0].evidence and "gain" not in report[0].evidence


def test_a_loss_that_reads_the_parameters_from_the_step_has_no_gradient():
    gradient_of = jax.value_and_grad  # so that no name in the step says what it does

    @jax.jit
    def step(w):
        return w - gradient_of(lambda _: jnp.sum(w**2))(w)[1]  # here

    assert_found("no-gradient", diagnose(step, jnp.ones(2)))


def test_two_losses_that_each_train_a_part_of_one_tree_are_sound():
    def step(p):
        actor = jax.grad(lambda p: jnp.sum(p["actor"] ** 2))(p)
        critic = jax.grad(lambda p: jnp.sum(p["critic"] ** 2))(p)
        return jax.tree.map(lambda p, a, c: p - 0.1 * (a + c), p, actor, critic)

    assert_nothing_found(diagnose(step, {"actor": jnp.ones(2), "critic": jnp.ones(2)}), facts=0)


def test_a_nan_gradient_that_the_step_removes_is_a_fact():
    def step(w):
        return w - jnp.nan_to_num(jax.grad(jnp.linalg.norm)(w))  # here

    assert_fact("nan-gradient", diagnose(step, jnp.zeros(2)))


def test_a_loss_that_returns_more_than_its_value_has_its_gradient_examined():
    def loss(w):
        length = jnp.sqrt(w @ w)  # here
        return length, {"largest": w.max()}

    assert_found("nan-gradient", diagnose(loss, jnp.zeros(2)))


def test_what_stands_beside_params_is_listed_as_not_examined():
    loss = lambda variables: jnp.sum(variables["params"] ** 2)
    report = diagnose(loss, {"params": jnp.ones(2), "batch_stats": jnp.ones(2)})
    assert_nothing_found(report, facts=0)
    assert report.not_examined == ("Its gradient by the parts of `variables` other than `params`.",)
    assert not diagnose(loss, {"params": jnp.ones(2)}).not_examined
