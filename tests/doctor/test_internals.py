"""One test for each thing that the doctor knows of JAX's private side, named for it."""

import ast
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
from doctor.findings import wait_until
from jax import lax

from jax_course.doctor import internals
from jax_course.doctor.running.jaxprs import bare, inner
from jax_course.doctor.source import call_site


def test_raw_frames_give_the_code_and_the_offset_that_made_an_equation():
    double = lambda x: x + x
    (eqn,) = jax.make_jaxpr(double)(1.0).eqns
    (offset,) = [offset for code, offset in internals.frames(eqn) if code is double.__code__]
    assert ast.unparse(call_site(double.__code__, offset).nodes[0]) == "x + x"


def test_the_name_stack_says_jvp_transpose_and_vmap():
    eqns = jax.make_jaxpr(jax.vmap(jax.grad(lax.sin)))(jnp.ones(2)).eqns
    assert internals.transforms(eqns[0]) == {"vmap", "jvp"}
    assert internals.transforms(eqns[-1]) == {"vmap", "jvp", "transpose"}


def test_the_primitives_that_only_call_a_jaxpr_have_these_names():
    by_jvp, by_vjp = jax.custom_jvp(lax.sin), jax.custom_vjp(lax.sin)
    by_jvp.defjvps(None)
    by_vjp.defvjp(lambda x: (x, None), lambda _, g: (g,))
    for f in (jax.jit(lax.sin), jax.checkpoint(lax.sin), by_jvp, by_vjp):
        (eqn,) = jax.make_jaxpr(f)(1.0).eqns
        assert eqn.primitive.name in internals.CALLS and len(inner(eqn)) == 1


def test_a_jaxpr_and_an_equation_can_be_replaced_by_ones_without_effects(capsys):
    def f(x):
        jax.debug.print("outside", ordered=True)
        return lax.cond(x > 0, lambda: (jax.debug.callback(print, x), 2 * x)[1], lambda: x)

    silent = internals.without_effects(jax.make_jaxpr(f)(1.0))
    assert jax.core.eval_jaxpr(bare(silent), silent.consts, 1.0) == [2]
    jax.effects_barrier()
    assert not capsys.readouterr().out


def test_a_sampler_is_known_by_the_path_of_its_source():
    def verdicts(f):
        eqns = jax.make_jaxpr(f)(jax.random.key(0)).eqns
        return [internals.is_from_jax_random(bare(j)) for eqn in eqns for j in inner(eqn)]

    assert verdicts(jax.random.normal) == [True]
    assert verdicts(jax.jit(lambda key: jax.random.normal(key))) == [False]


def test_trace_state_clean_says_whether_a_transformation_is_at_work():
    seen = [internals.is_tracing()]
    for transformation in (jax.jit, jax.grad):
        transformation(lambda x: seen.append(internals.is_tracing()) or x)(1.0)
    assert seen == [False, True, True]


def test_value_and_grad_f_calls_api_vjp():
    made_before, seen = [jax.grad(lax.sin), jax.value_and_grad(lax.sin), jax.jacrev(lax.sin)], []
    with internals.intercepting_vjp(lambda vjp, f, x, **kw: seen.append(x) or vjp(f, x, **kw)):
        for number, f in enumerate(made_before):
            f(float(number))
    made_before[0](9.0)
    assert seen == [0, 1]


def test_every_trace_goes_through_trace_to_jaxpr_whose_cache_no_tracing_guards():
    rate = 2.0
    old, new = jax.jit(lambda x: x * rate), jax.jit(lambda x: x + rate)
    old(1.0)
    rate = 3.0
    with internals.keeping_no_new_trace():
        jaxpr = jax.make_jaxpr(lambda x: [old(x), new(x)])(1.0)
    rate = 4.0
    assert jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, 1.0) == [2, 4]
    assert (old(1.0), new(1.0)) == (2, 5)


def test_no_other_module_reads_bytecode_or_imports_a_private_part_of_jax():
    for file in Path(internals.__file__).parent.rglob("*.py"):
        text = file.read_text(encoding="utf-8")
        if file.name != "internals.py":
            assert not [word for word in ("jax._src", "import dis\n", "jax.extend") if word in text]


def test_the_array_class_has_a_getitem_that_can_be_replaced(monkeypatch):
    x = jnp.ones(2)
    monkeypatch.setattr(internals.ARRAY_CLASS, "__getitem__", lambda _, index: index)
    assert x[7] == 7


def test_the_monitoring_events_say_when_each_stage_of_compiling_starts_and_ends():
    f, heard = jax.jit(lambda x: x), []
    with internals.listening_to_compilation(lambda *event: heard.append(event)):
        f(1.0), f(2.0)
    assert heard[-2:] == [(1, True), (-1, True)] and sum(change for change, _ in heard) == 0
    assert heard.count((-1, True)) == 1


def test_a_pools_worker_is_idle_until_it_is_given_work_and_after_it():
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.get_ident).result()
        is_idle = lambda: internals.is_in_an_idle_pool(sys._current_frames()[worker])
        wait_until(is_idle)
        pool.submit(release.wait)
        was_idle = is_idle()  # most likely before the worker has woken
        release.set()
        assert not was_idle
        wait_until(is_idle)
