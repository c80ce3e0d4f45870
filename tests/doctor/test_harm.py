"""What the doctor leaves as it was, and that it never loses what other code wrote."""

import signal
import threading
from array import array
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from doctor.findings import assert_found, wait_until, watched

from jax_course.doctor import diagnose
from jax_course.doctor.running import loops
from jax_course.doctor.running.snapshot import is_alone


def test_arguments_and_surroundings_are_left_as_they_were():
    history, outside = [], jax.new_ref(jnp.zeros(2))

    @partial(jax.jit, donate_argnums=0)
    def double(x):
        return 2 * x

    def f(state, rng):
        state["x"] = double(state["x"]) + rng.normal()
        outside[...] += 1
        history.append(state["x"])
        return state

    state, rng = {"x": jnp.ones(2)}, np.random.default_rng(0)
    settings = dict(jax.config.values)
    diagnose(f, state, rng)
    assert state["x"].tolist() == [1, 1] and outside[...].tolist() == [0, 0] and history == []
    assert rng.normal() == np.random.default_rng(0).normal()
    assert jax.config.values == settings


@pytest.mark.full
def test_a_model_is_left_as_it_was(nnx):
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    report = diagnose(lambda model, x: model(x), model, jnp.arange(6.0).reshape(3, 2))
    assert model.mean[...].tolist() == [0, 0]
    assert report.facts == ("Came back unchanged: `model.bias`, `model.scale`.",)


@dataclass(slots=True)
class Slotted:
    calls: int = 0


def a_class():
    return type("Counter", (), {"calls": 0})


def a_function():
    def counter(): ...

    counter.calls = 0
    return counter


@pytest.mark.parametrize("new", [Slotted, a_class, a_function])
def test_an_attribute_is_put_back_wherever_it_is_kept(new):
    counter = new()

    def loss(w):
        counter.calls += 1
        return w @ w

    assert_found("impure", diagnose(loss, jnp.ones(2)), marked=False)
    assert counter.calls == 0
    watched(lambda: [jax.grad(loss)(jnp.ones(2)) for _ in range(3)])
    assert counter.calls == 3


@pytest.mark.parametrize("new", [bytearray, partial(array, "b"), deque, list])
def test_a_sequence_is_put_back(new):
    log = new([1, 2])
    assert_found("impure", diagnose(lambda x: log.append(3) or x, 1.0), marked=False)
    assert list(log) == [1, 2]


def test_the_order_of_a_dict_is_put_back():
    recent = OrderedDict(a=1, b=2, c=3)
    diagnose(lambda x: recent.move_to_end(next(iter(recent))) or x, 1.0)
    assert list(recent) == ["a", "b", "c"]


def test_a_large_array_is_put_back():
    visits = np.zeros(1_000_000)

    def loss(w):
        visits[0] += 1
        return w @ w

    watched(lambda: [jax.grad(loss)(jnp.ones(2)) for _ in range(3)])
    assert_found("impure", diagnose(loss, jnp.ones(2)), marked=False)
    assert visits[0] == 3


@pytest.mark.full
def test_a_captured_model_optimiser_and_stream_of_keys_are_put_back(nnx, optax):
    rngs = nnx.Rngs(0)
    model = nnx.Linear(2, 1, rngs=rngs)
    optimiser = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def step(x):
        noisy = x + jax.random.normal(rngs())
        optimiser.update(model, nnx.grad(lambda model: model(noisy).sum())(model))

    before = jax.tree.leaves(nnx.state((model, optimiser, rngs)))
    diagnose(step, jnp.ones(2))
    after = jax.tree.leaves(nnx.state((model, optimiser, rngs)))
    assert all((old == new).all() for old, new in zip(before, after, strict=True))


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("loop", ["scan", "while_loop"])
def test_the_callbacks_of_a_long_loop_are_not_called_again(loop, ordered, monkeypatch):
    monkeypatch.setattr(loops, "WATCHED_ITERATIONS", 3)
    monkeypatch.setattr(loops, "WORTH_COMPILING", 0)
    log = []

    @jax.jit
    def count(x):
        jax.debug.callback(lambda x: log.append(int(x)), x, ordered=ordered)
        return x + 1

    def program():
        if loop == "scan":
            return jax.lax.fori_loop(0, 10, lambda _, x: count(x), 0)
        return jax.lax.while_loop(lambda x: x < 10, count, 0)

    report = watched(program)
    jax.effects_barrier()
    assert sorted(log) == list(range(10))
    assert not report and "middle of the long loop" in str(report)


def test_what_a_signal_handler_writes_meanwhile_is_not_lost():
    heard, ours = [], []

    def f(x):
        signal.raise_signal(signal.SIGTERM)
        ours.append(len(heard))
        return x

    usual = signal.signal(signal.SIGTERM, lambda *_: heard.append("stop"))
    try:
        report = diagnose(f, jnp.ones(2))
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert len(heard) >= 2 and not ours
    assert ["`ours`" in finding.evidence for finding in report] == [True]
    assert any("`heard`" in gap and "not undone" in gap for gap in report.not_examined)


class Colleague(threading.Thread):
    """Another thread, which does a piece of work each time that it is asked."""

    def __init__(self, work):
        super().__init__(daemon=True)
        self.work, self.turn, self.done = work, threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def run(self):
        while self.turn.acquire() and self.work:
            self.work()
            self.done.release()

    def ask(self):
        self.turn.release()
        self.done.acquire()

    def stop(self):
        self.work = None
        self.turn.release()
        self.join()


@pytest.mark.parametrize("leaks", [False, True])
def test_what_another_thread_writes_and_prints_meanwhile_is_not_lost(leaks, capsys):
    log = []
    colleague = Colleague(lambda: (log.append("theirs"), print("theirs")))

    def f(x):
        colleague.ask()
        print("ours")
        log.extend([x] if leaks else [])
        return 2 * x

    try:
        report = diagnose(f, jnp.ones(2))
    finally:
        colleague.stop()
    assert len(log) >= 2 and log == capsys.readouterr().out.split() == ["theirs"] * len(log)
    assert [finding.kind for finding in report] == ["impure"] * leaks
    assert any("`log`" in gap and "not undone" in gap for gap in report.not_examined)


def test_beside_another_thread_only_tracers_are_taken_out_of_a_dict():
    seen = {"last": 0}
    colleague = Colleague(lambda: seen.update(theirs=1))

    def f(x):
        colleague.ask()
        seen.update(last=x, ours=x)
        return 2 * x

    try:
        diagnose(f, jnp.ones(2))
    finally:
        colleague.stop()
    assert seen == {"last": 0, "theirs": 1}


def test_beside_another_thread_a_run_does_not_repeat_what_it_could_not_undo():
    colleague, counter = Colleague(int), Slotted()

    def loss(w):
        counter.calls += 1
        return w @ w

    try:
        report = watched(lambda: [jax.grad(loss)(jnp.ones(2)) for _ in range(3)])
    finally:
        colleague.stop()
    assert counter.calls == 3 and report and "could not be put back" in str(report)


def test_a_pool_with_no_work_hides_nothing():
    rng = np.random.default_rng(0)

    def f(x):
        return x + rng.normal()  # here

    with ThreadPoolExecutor(2) as pool:
        pool.submit(int).result()
        wait_until(is_alone)
        assert_found("impure", diagnose(f, jnp.ones(2)))
    assert rng.normal() == np.random.default_rng(0).normal()


def test_what_a_pool_with_work_writes_meanwhile_is_not_lost():
    log, started = [], threading.Event()

    def f(x):
        started.set()
        task.result()
        return x * len(log)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        task = pool.submit(lambda: started.wait() and log.append("theirs"))
        report = diagnose(f, jnp.ones(2))
    assert log == ["theirs"] and not report
