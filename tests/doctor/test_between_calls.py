"""Whole programs, each with a fault that lies between its calls, and each with the fault mended."""

# ruff: noqa: NPY002

import gc
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from doctor.findings import assert_fact, assert_found, assert_nothing_found, watched
from jax import lax, random

from jax_course.doctor.report import Notes
from jax_course.doctor.watching import eager
from jax_course.doctor.watching.intercept import watching

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def misfit(w, x=X):
    return jnp.mean((x @ w - 1) ** 2)


def verdict(kind, program):
    """The program has a finding of this kind, and with `mended` it has none. Gives its evidence."""
    assert_nothing_found(watched(lambda: program(mended=True)), facts=1)
    report = watched(lambda: program(mended=False))
    assert_found(kind, report)
    assert len(report) == 1, report
    return report[0].evidence


def test_the_same_key_goes_into_every_step():
    def program(mended):
        noisy = lambda w, key: misfit(w + random.normal(key, w.shape))
        step = jax.jit(lambda w, key: w - 0.1 * jax.grad(noisy)(w, key))
        w, key = jnp.zeros(3), random.key(0)
        for number in range(6):
            w = step(w, random.fold_in(key, number * mended))  # here

    assert "at every call" in verdict("key-reuse", program)


def test_the_same_minibatch_is_drawn_outside_jit():
    def program(mended):
        step = jax.jit(lambda w, x: w - 0.1 * jax.grad(misfit)(w, x))
        w, key = jnp.zeros(3), random.PRNGKey(0)
        for _ in range(6):
            new_key, part = random.split(key)
            key = new_key if mended else key
            w = step(w, X[random.randint(part, (4,), 0, 8)])  # here

    verdict("key-reuse", program)


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_one_shuffle_for_each_epoch_is_a_fact(where):
    """Chapter 07 folds the epoch into the key inside the step."""

    def plain_step(w, key, number):
        epoch, position = divmod(number, 8)
        key = random.fold_in(key, epoch) if where == "inside" else key
        rows = random.permutation(key, 8).reshape(8, 1)[position]  # here
        return w - 0.1 * jax.grad(misfit)(w, jnp.asarray(X)[rows])

    def program():
        step, w, key = jax.jit(plain_step), jnp.zeros(3), random.key(0)
        for number in range(16):
            w = step(w, key if where == "inside" else random.fold_in(key, number // 8), number)

    report = watched(program)
    assert_nothing_found(report, facts=1)
    assert "`permutation` has one key" in report.facts[0]


def test_a_fixed_dropout_key_is_found_beside_a_shuffle_for_each_epoch():
    def program(mended):
        @jax.jit
        def step(w, number):
            row = random.permutation(random.fold_in(random.key(0), number // 8), 8)[number % 8]
            key = random.fold_in(random.key(1), number) if mended else random.key(1)
            kept = random.bernoulli(key, 0.9, (3,))  # here
            return w - 0.1 * jax.grad(misfit)(w, jnp.asarray(X)[row] * kept)

        w = jnp.zeros(3)
        for number in range(16):
            w = step(w, number)

    assert "`bernoulli` is given the same key" in verdict("key-reuse", program)


def test_one_key_makes_the_data_and_its_noise():
    def program(mended):
        key = random.key(0)
        x = random.normal(key, (8, 3))
        noise = random.normal(random.clone(key) if mended else key, (8, 3))  # here
        jax.jit(misfit)(jnp.ones(3), x + noise)

    verdict("key-reuse", program)


def test_a_fixed_key_for_evaluation_is_a_fact():
    def program():
        step = jax.jit(lambda w: w - 0.1 * jax.grad(misfit)(w))
        sample = jax.jit(lambda w, key: w + random.normal(key, (3,)))
        w = jnp.zeros(3)
        for _ in range(6):
            w = step(step(step(w)))
            sample(w, random.key(1)), random.uniform(random.key(2))  # here

    assert_fact("key-reuse", watched(program))


@pytest.mark.parametrize("dropped", ["w", "velocity"])
def test_a_new_state_is_never_fed_back(dropped):
    def program(mended):
        @jax.jit
        def step(w, velocity, x):
            velocity = 0.9 * velocity + jax.grad(misfit)(w, x)
            return {"w": w - 0.01 * velocity, "velocity": velocity}

        state = {"w": jnp.zeros(3), "velocity": jnp.zeros(3)}
        for x in X[:, None]:
            new = step(**state, x=x)  # here
            state = new if mended else new | {dropped: state[dropped]}

    assert f"`{dropped}`" in verdict("not-fed-back", program)


@pytest.mark.parametrize("changes_at", [20, None])
def test_an_argument_that_is_only_the_same_at_first_is_not_dropped_state(changes_at, capsys):
    def program():
        step, x = jax.jit(lambda x, gust: (0.9 * x, gust + x)), jnp.ones(2)
        for call in range(110):
            x, _ = step(x, jnp.ones(2) * (call if changes_at and call > changes_at else 1))

    with watching(notes := Notes(), None, sys.stderr):
        program()
    assert [finding.kind for finding in notes.report("")] == (
        [] if changes_at else ["not-fed-back"]
    )
    assert ("doctor: not-fed-back" in capsys.readouterr().err) == (not changes_at)


def test_a_loop_that_only_times_a_step_is_a_fact():
    def program():
        step, w = jax.jit(lambda w: w - 0.1 * jax.grad(misfit)(w)), jnp.zeros(3)
        for _ in range(6):
            step(w).block_until_ready()  # here

    assert_fact("not-fed-back", watched(program))


def test_adapting_a_trained_model_to_each_task_is_a_fact():
    def program():
        adapt = jax.jit(lambda w, x: w - 0.1 * jax.grad(misfit)(w, x))
        train = jax.jit(lambda w: w - 0.1 * jax.grad(misfit)(w))
        w = train(train(jnp.zeros(3)))
        for x in X[:, None]:
            adapt(w, x)  # here

    assert_fact("not-fed-back", watched(program))


def test_a_setting_changes_after_tracing():
    def program(mended):
        settings, x = {"rate": 0.5, "epoch": 0}, jnp.ones(2)
        decay = jax.jit(lambda x: x * settings["rate"])  # here
        for number in range(30):
            settings["epoch" if mended else "rate"] = 0.5 if number < 20 else 0.9
            x = decay(x)

    assert "0.5 where a new one has 0.9" in verdict("stale", program)


@pytest.mark.parametrize("later", [0.9, None])
def test_a_setting_that_changes_only_after_the_last_call_is_sound(later):
    def program():
        rate = 0.5
        decay, x = jax.jit(lambda x: x * rate), jnp.ones(2)
        for _ in range(5):
            x = decay(x)
        rate = later

    assert_nothing_found(watched(program), facts=0)


def test_an_attribute_of_a_static_self_changes():
    def program(mended):
        class Heater:
            def __init__(self, power):
                self.power = power

            @partial(jax.jit, static_argnums=0)
            def warm(self, heat):
                return heat + self.power  # here

        heater = Heater(1.0)
        heater.warm(jnp.ones(2))
        heater = Heater(2.0) if mended else heater
        heater.power = 2.0
        heater.warm(jnp.ones(2))

    verdict("stale", program)


@pytest.mark.parametrize("seeded", [False, True])
def test_a_generator_that_is_made_during_tracing(seeded):
    shake = lambda x: x + np.random.default_rng(0 if seeded else None).normal()
    report = watched(lambda: jax.jit(shake)(jax.jit(shake)(jnp.ones(2))))
    assert [finding.kind for finding in report] == ["impure"] * (not seeded)


def test_numpys_noise_is_drawn_once():
    def program(mended):
        shake = lambda x: x + np.random.normal()  # here
        step = (lambda x: shake(jax.jit(jnp.sin)(x))) if mended else jax.jit(shake)
        step(step(jnp.ones(2)))

    verdict("impure", program)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda f, n: f(jnp.ones(2), 1 / n), "the static argument `scale` was"),
        (lambda f, n: f(np.ones(n), 1.0), "the type of `x` was float32[7] and then float32[8]"),
        (lambda f, n: jax.jit(lambda x: f(x, 1.0))(2.0), "the function is a new one"),
        (lambda f, n: lax.scan(lambda x, _: (x + 1, x), 0.0, length=2), "`f` is a new one"),
    ],
)
def test_compiling_at_every_call_is_blamed_on_what_is_new(call, words):
    def program():
        f = jax.jit(lambda x, scale: x * scale, static_argnames="scale")
        for n in range(1, 9):
            call(f, n)

    (finding,) = watched(program)
    assert finding.kind == "recompiles" and words in finding.evidence


def test_a_few_sizes_that_are_each_called_often_are_a_fact():
    def program():
        total = jax.jit(lambda x: x.sum())
        for size in np.repeat(np.arange(1, 9), 3):
            total(np.ones(size))  # here

    assert_fact("recompiles", watched(program))


def test_state_that_changes_its_dtype_is_seen_to_compile_twice():
    def program(mended):
        cool = jax.jit(lambda heat: heat - 0.5)  # here
        cool(cool(jnp.zeros(2, float if mended else int)))

    verdict("compiles-twice", program)


def test_parameters_stop_moving_when_the_schedule_ends(optax):
    def program(mended):
        sgd = optax.sgd(optax.linear_schedule(0.01, 0, 30 if mended else 9))

        @jax.jit
        def step(w, state):
            update, state = sgd.update(jax.grad(misfit)(w), state)
            return w + update, state  # here

        state = jnp.zeros(3), sgd.init(jnp.zeros(3))
        for _ in range(30):
            state = step(*state)

    assert "since call 10" in verdict("stalled", program)


@pytest.mark.parametrize("calls", [47, 110])
def test_parameters_that_rest_while_gradients_accumulate_have_not_stalled(optax, calls):
    def program():
        sgd = optax.MultiSteps(optax.sgd(0.01), 16)

        @jax.jit
        def step(w, state):
            update, state = sgd.update(jax.grad(misfit)(w), state)
            return w + update, state

        state = jnp.zeros(3), sgd.init(jnp.zeros(3))
        for _ in range(calls):
            state = step(*state)

    report = watched(program)
    assert_nothing_found(report, facts=1)
    assert "since call 1:" not in str(report)


def test_a_ref_that_is_given_to_a_step():
    def program(mended):
        @jax.jit
        def add_root(total, x):
            total[...] += jnp.sqrt(x)  # here
            return total[...]

        add_root(jax.new_ref(jnp.zeros(2)), 1.0 if mended else -1.0)

    assert_nothing_found(watched(lambda: program(mended=True)), facts=0)
    assert [finding.kind for finding in watched(lambda: program(mended=False))] == ["nan"]


def test_what_a_callback_changes_is_changed_at_every_call():
    log = []

    def program():
        step = jax.jit(lambda x: (jax.debug.callback(lambda x: log.append(x), x), x + 1)[1])
        step(step(1.0).block_until_ready()).block_until_ready()

    assert_nothing_found(watched(program), facts=0)
    assert log == [1, 2]


def test_parameters_that_an_update_outside_jit_never_reaches_are_a_fact():
    def program():
        gradient, w = jax.jit(jax.grad(misfit)), jnp.zeros(3)
        for _ in range(12):
            w - 0.1 * gradient(w)  # here

    assert_fact("stalled", watched(program))


def test_a_window_overruns_in_only_one_call_of_many():
    def program(mended):
        mean = jax.jit(lambda x, at: lax.dynamic_slice(x, [at], [3]).mean())  # here
        for at in [0, 3, 5 if mended else 6] + [0] * 5:
            mean(X[:, 0], at)

    verdict("out-of-bounds", program)


def test_parameters_that_have_converged_are_a_fact():
    def program():
        step, w = jax.jit(lambda w: w - 0.4 * jax.grad(misfit)(w)), jnp.zeros(3)  # here
        for _ in range(300):
            w = step(w)
        assert (step(w) == w).all()

    assert_fact("stalled", watched(program))


@pytest.mark.parametrize(("dtype", "rate"), [("bfloat16", 1e-4), ("float32", 1e-12)])
def test_an_update_that_is_lost_in_rounding_is_a_finding_in_16_bits(dtype, rate):
    def program():
        step, w = jax.jit(lambda w: w - rate * jax.grad(misfit)(w)), jnp.ones(3, dtype)
        for _ in range(12):
            w = step(w)

    report = watched(program)
    (remark,) = [each for each in (*report, *report.facts) if each.kind == "stalled"]
    assert "lost in rounding" in remark.evidence and len(report) == (dtype == "bfloat16")


@pytest.mark.full
def test_the_first_nan_is_found_at_call_5000_though_its_arguments_were_donated():
    def program(mended):
        @partial(jax.jit, donate_argnums=0)
        def drain(level):
            return level - 1, jnp.sqrt(level)  # here

        level = jnp.float32(9000 if mended else 4998)
        for _ in range(5010):
            level, _ = drain(level)

    assert "sqrt(-1) gives nan, which reaches the result. That is at call 5,000" in verdict(
        "nan", program
    )


def test_a_buffer_overflows_only_late_in_the_run():
    def program(mended):
        store = jax.jit(lambda buffer, at: buffer.at[at].set(1.0))  # here
        buffer = jnp.zeros(30)
        for at in range(30 if mended else 31):
            buffer = store(buffer, at)

    verdict("out-of-bounds", program)


def test_a_call_that_compiles_anew_is_examined_and_the_rest_are_counted():
    def program(mended):
        error = jax.jit(lambda x, y: jnp.mean((x - y) ** 2))  # here
        for call in range(6):
            error(X[:, :1] if call == 3 and not mended else X[:, 0], X[:, 1])

    verdict("broadcast", program)
    assert watched(lambda: program(True)).not_examined == ("3 of the 6 calls, except for NaNs.",)


def test_a_vjp_outside_jit_is_listed_as_not_examined():
    report = watched(lambda: jax.vjp(jnp.linalg.norm, jax.jit(lambda x: 0 * x)(X)))
    assert "The `vjp` at line" in report.not_examined[0]


def test_a_shard_map_outside_jit():
    def program(mended):
        mesh, rows = jax.sharding.Mesh(jax.devices()[:1], "d"), jax.P("d")

        @jax.shard_map(mesh=mesh, in_specs=rows, out_specs=rows)
        def roots(x):
            return jnp.sqrt(x + 9 * mended)  # here

        roots(X)

    verdict("nan", program)


def test_an_index_outside_jit():
    def program(mended):
        for row in range(8 if mended else 9):
            jax.jit(misfit)(jnp.asarray(X)[row, :])  # here

    verdict("out-of-bounds", program)


def test_a_gradient_outside_jit():
    def program(mended):
        length = lambda w: jnp.sqrt(w @ w + mended)  # here
        jax.value_and_grad(length)(jnp.zeros(2))

    notes = watched(lambda: program(mended=False))
    assert_found("nan-gradient", notes)
    assert not watched(lambda: program(mended=True))


@pytest.mark.parametrize("name", ["jit", "grad"])
def test_a_function_that_is_passed_by_keyword_is_watched(name):
    def program(mended):
        getattr(jax, name)(fun=lambda x: jnp.sqrt(x + 2 * mended))(-1.0)  # here

    assert_nothing_found(watched(lambda: program(mended=True)))
    assert [finding.kind for finding in watched(lambda: program(mended=False))] == ["nan"]


def test_a_scan_outside_jit():
    def program(mended):
        share = lambda left, want: (left - want, want / (left + mended))  # here
        lax.scan(share, 2.0, jnp.array([2.0, 0.0]))

    verdict("nan", program)


def test_a_function_that_is_never_differentiated_gets_no_word_about_its_gradient():
    report = watched(lambda: jax.jit(lambda w: jnp.mean(X @ w > 0))(jnp.ones(3)))
    assert not report and "gradient" not in str(report)


def test_a_layer_that_starts_with_no_gradient_and_then_learns_gets_no_remark():
    def program():
        loss = lambda p: misfit(p["first"] * p["last"])
        step = jax.jit(lambda p: jax.tree.map(lambda w, g: w - 0.1 * g, p, jax.grad(loss)(p)))
        step(step({"first": jnp.ones(3), "last": jnp.zeros(3)}))

    assert_nothing_found(watched(program), facts=0)


@pytest.mark.full
def test_a_loop_whose_time_goes_on_operations_that_are_not_compiled(monkeypatch):
    monkeypatch.setattr(eager, "ENOUGH_SECONDS", 0.05)

    def program():
        w = jax.jit(jnp.sin)(jnp.ones(3))
        for _ in range(200):
            w = w - 0.1 * jax.grad(misfit)(w)  # here

    assert_fact("not-compiled", watched(program))


@pytest.mark.full
def test_memory_does_not_grow_with_the_run():
    counts = []

    def program():
        step = jax.jit(lambda w, key: w - 0.1 * jax.grad(misfit)(w + random.normal(key)))
        w = jnp.zeros(3)
        for number, key in enumerate(list(random.split(random.key(0), 2)) * 450):
            w = step(w, key)
            if number in (200, 899):
                gc.collect()
                counts.append(len(gc.get_objects()))

    watched(program)
    assert counts[1] - counts[0] < 100


@pytest.mark.full
def test_flax_nnx_is_seen_through_and_its_leaves_have_the_users_names(optax, nnx):

    def program(mended):
        class Net(nnx.Module):
            def __init__(self, rngs):
                self.first, self.last = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)
                self.drop = nnx.Dropout(0.1, rngs=rngs)

            def __call__(self, x):
                return (self.last if mended else self.first)(self.drop(self.first(x)))

        @nnx.jit
        def step(net, optimiser):
            optimiser.update(net, nnx.grad(lambda net: jnp.mean(net(X) ** 2))(net))  # here

        net = Net(nnx.Rngs(0))
        optimiser = nnx.Optimizer(net, optax.adam(0.01), wrt=nnx.Param)
        for _ in range(13):
            step(net, optimiser)

    assert "`net.last.bias`, `net.last.kernel`" in verdict("no-gradient", program)


@pytest.mark.full
def test_flaxs_gradient_outside_jit_is_examined_and_the_model_changes_only_once(nnx):

    def program(mended):
        norm = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
        nnx.grad(lambda norm: jnp.sqrt(norm(X) * 0 + mended).sum())(norm)  # here
        np.testing.assert_allclose(norm.mean[...], X.mean(0) / 2, rtol=1e-5)

    assert_found("nan-gradient", watched(lambda: program(mended=False)))
    assert not watched(lambda: program(mended=True))


@pytest.mark.full
def test_flaxs_vmap_and_scan_outside_jit_are_examined_and_draw_what_they_would(nnx):
    results = []

    def program(mended):
        @nnx.split_rngs(splits=2)
        @nnx.vmap(axis_size=2)
        def new_layers(rngs):
            return nnx.Linear(3, 3, rngs=rngs)

        @nnx.scan
        def through(x, layer):
            return jnp.log(layer(x) + 20 * mended), None  # here

        rngs = nnx.Rngs(0)
        results.append((through(X, new_layers(rngs))[0], random.key_data(rngs())))

    program(mended=True)
    verdict("nan", program)
    assert jax.tree.all(jax.tree.map(np.array_equal, results[0], results[1]))


@pytest.mark.full
def test_equinox_is_seen_through(eqx):

    def program(mended):
        @eqx.filter_jit
        def step(net, x):
            gradient = eqx.filter_grad(lambda net: jnp.sum(net(x) ** 2))(net)
            return eqx.apply_updates(net, jax.tree.map(lambda g: -0.1 * g, gradient))

        net = eqx.nn.Linear(3, 2, key=random.key(0))
        for x in X:
            new = step(net, x)  # here
            net = new if mended else net

    eqx.clear_caches()
    assert "`net.weight`, `net.bias`" in verdict("not-fed-back", program)


@pytest.mark.full
def test_a_linen_model_is_reached_through_its_train_state(optax, nn):
    from flax.training.train_state import TrainState

    def program(mended):
        rng = np.random.default_rng(0)

        class Net(nn.Module):
            def __call__(self, x):
                return x if mended else x + rng.normal(size=x.shape)  # here

        state = TrainState.create(apply_fn=Net().apply, params={}, tx=optax.sgd(0.1))
        predict = jax.jit(lambda state, x: state.apply_fn({}, x))
        predict(state, X), predict(state, X)

    verdict("impure", program)
