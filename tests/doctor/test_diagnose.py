"""The report of `diagnose`, its limits, and the traces that it leaves as they were."""

import runpy
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import pytest
from doctor.findings import assert_fact, assert_found, assert_nothing_found, watched
from jax import lax

from jax_course.doctor import checks, diagnose, entries
from jax_course.doctor.running import interpreter, loops


def test_a_finding_has_the_line_the_evidence_the_fix_and_the_link():
    def total(prices, items):
        return prices[items].sum()

    report = diagnose(total, jnp.ones(3), items=jnp.array([0, 3]))
    (finding,) = report
    assert finding.line == "return prices[items].sum()"
    assert (finding.filename, finding.lineno) == (__file__, total.__code__.co_firstlineno + 1)
    assert "index 3, on an axis of 3" in finding.evidence
    entry = entries.for_kind("out-of-bounds")
    for part in (finding.line, finding.evidence, entry.fix, entry.link):
        assert part in str(report)


def test_code_without_source_still_has_a_line_number():
    names = {"jnp": jnp}
    exec("def f(x):\n    x.at[0].set(1.0)\n    return x", names)
    (finding,) = diagnose(names["f"], jnp.ones(2))
    assert (finding.kind, finding.lineno) == ("discarded-update", 2)


def test_a_loop_that_drives_a_jitted_step_is_a_fact():
    step = jax.jit(lambda x: x * 0.5)

    def run(x):
        for _ in range(200):
            x = step(x)
        return x

    report = diagnose(run, jnp.ones(2))
    assert_nothing_found(report)
    assert "200 times" in report.facts[0]
    assert_found("unrolled-loop", diagnose(jax.jit(run), jnp.ones(2)), marked=False)


def test_the_users_text_cannot_steer_a_terminal():
    def f(x):
        return x

    f.__name__ = "\x1b[2J{0}<b>"
    assert "\\x1b[2J{0}<b>" in str(diagnose(f, 1.0))


def test_a_long_loop_and_a_branch_not_taken_are_named():
    def f(x):
        x = lax.while_loop(lambda x: x < 5_000, lambda x: x + 1, x)
        return lax.cond(x > 0, lambda: x, lambda: jnp.log(-x))[None]

    report = diagnose(f, 0.0)
    gaps = " ".join(report.not_examined)
    assert "middle of the long loop" in gaps and "A branch" in gaps and not report


def test_a_function_that_fails_raises_its_own_error():
    with pytest.raises(ZeroDivisionError):
        diagnose(lambda x: x + 1 / 0, jnp.ones(2))
    with pytest.raises(TypeError, match="takes a function"):
        diagnose(jnp.ones(2))


def test_a_function_not_yet_called_is_not_left_with_a_trace():
    scale = 2.0
    inner = jax.jit(lambda x: x * scale)
    outer = jax.jit(lambda x: inner(x) + scale)
    assert_nothing_found(diagnose(outer, 1.0))
    scale = 3.0
    assert (inner(1.0), outer(1.0)) == (3.0, 6.0)


@pytest.mark.full
def test_a_stale_function_stays_stale_in_a_new_process():
    """Importing some of JAX's modules empties its caches, which only a new process can show."""
    script = """
        import sys
        from jax_course.doctor import diagnose
        assert "jax" not in sys.modules
        import jax
        tax = 0.25
        f = jax.jit(lambda net: net * (1 + tax))
        f(100.0)
        tax = 0.5
        print(diagnose(f, 100.0)[0].kind, f(100.0))
    """
    run = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True)
    assert run.stdout.split() == [b"stale", b"125.0"], run.stderr


def test_a_loop_body_is_not_left_with_a_trace():
    rate = 2.0
    body = lambda x, _: (x * rate, None)
    grow = lambda x: lax.scan(body, x, length=2)[0]
    assert_nothing_found(diagnose(grow, jnp.ones(())))
    rate = 3.0
    assert grow(jnp.ones(())) == 9


def test_a_clean_report_is_false_and_says_what_was_checked_and_no_more():
    report = diagnose(lambda x: jnp.sum(x**2), jnp.ones(3))
    assert not report and str(report).startswith("No findings in <lambda>")
    assert {"stale", "key-reuse", "no-gradient"} <= set(report.checked)
    assert all(kind in str(report) for kind in report.checked) and "correct" not in str(report)


def test_each_kind_has_its_entry():
    for kind in {kind for check in checks.every_check() for kind in check.kinds} | {"not-compiled"}:
        assert entries.for_kind(kind).fix


def test_a_dropped_optimiser_state_is_a_short_fact_with_a_kind_and_a_line(optax):
    adam = optax.adam(0.1)
    loss = lambda params: sum(jnp.sum(w**2) for w in params.values())

    def step(params, state):
        updates, _ = adam.update(jax.grad(loss)(params), state)  # here
        return optax.apply_updates(params, updates), state

    params = {f"layer {number}": jnp.ones(2) for number in range(30)}
    report = diagnose(step, params, adam.init(params))
    assert_fact("unchanged", report)
    assert report.facts == ("Came back unchanged: `state`.",)


def assert_no_verdict(report, why):
    assert report and len(report) == 0
    assert str(report).startswith("No verdict") and why in str(report).splitlines()[0]


def test_an_endless_loop_is_stopped_and_does_not_pass(monkeypatch):
    monkeypatch.setattr(loops, "MOST_ITERATIONS", 5_000)
    report = diagnose(lambda x: lax.while_loop(lambda x: x > 0, lambda x: x + 1, x), 1.0)
    assert_no_verdict(report, "no values were examined")
    assert "past 5,000 iterations" in report.not_examined[0] and "nan" not in report.checked


def test_too_many_values_are_refused_and_do_not_pass(monkeypatch):
    monkeypatch.setattr(interpreter, "MOST_BYTES", 1e3)
    report = diagnose(jnp.sin, jnp.ones(1000))
    assert_no_verdict(report, "no values were examined")
    assert "smaller arrays" in report.not_examined[0]


def test_a_function_that_cannot_be_traced_does_not_pass():
    report = diagnose(lambda x: x if x > 0 else -x, jnp.array(1.0))
    assert_no_verdict(report, "most checks could not run")
    assert "TracerBoolConversionError" in report.not_examined[0]
    assert "key-reuse" not in report.checked


def test_a_new_check_needs_only_to_register_itself_and_its_crash_does_not_pass(monkeypatch):
    monkeypatch.setattr(checks, "_registered", checks.every_check())

    @checks.check("too-hot")
    def too_hot(case):
        raise KeyError(case.tape.arguments[0].name)

    report = diagnose(lambda heat: heat + 1, jnp.ones(2))
    assert_no_verdict(report, "a check crashed")
    assert "too-hot" not in report.checked and "KeyError: 'heat'" in report.not_examined[-1]


def test_a_finding_outlives_the_loss_of_its_entry(monkeypatch):
    monkeypatch.setattr(entries, "for_kind", {}.__getitem__)
    report = diagnose(lambda x: x[jnp.array(5)], jnp.arange(3))
    assert report[0].kind == "out-of-bounds" and "a check crashed" in report.headline


def test_an_installed_function_and_its_package_are_the_users_code(tmp_path):
    package = tmp_path / "site-packages/weather"
    package.mkdir(parents=True)
    (package / "gusts.py").write_text(
        "import jax\ngust = lambda key: jax.random.normal(key)  # here"
    )
    (package / "wind.py").write_text("wind = lambda key: gust(key) + gust(key)")
    wind = runpy.run_path(str(package / "wind.py"), runpy.run_path(str(package / "gusts.py")))
    assert_found("key-reuse", diagnose(jax.jit(wind["wind"]), jax.random.key(0)))
    mine = lambda key: wind["wind"](key)  # here
    assert_found("key-reuse", diagnose(mine, jax.random.key(0)))


def test_in_a_notebook_the_users_line_stays_text_and_the_links_are_links():
    report = diagnose(lambda x: x[jnp.array(5)], jnp.arange(3))  # <b>$x$</b> [a](b)
    text, links = report._repr_markdown_().split("</pre>")
    assert "<b>" not in text and "$" not in text and "[a]" not in text
    assert f"[out-of-bounds]({report[0].link})" in links


def test_a_jax_that_is_too_old_gets_no_verdict(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 7, 2))
    calls = []
    for report in (diagnose(jnp.sin, 1.0), watched(lambda: calls.append(jax.jit(jnp.sin)(0.0)))):
        assert_no_verdict(report, "no values were examined")
        assert "needs JAX 0.10.2" in report.not_examined[0]
    assert calls == [0]


@pytest.mark.full
def test_the_users_code_inside_a_solver_is_listed_as_not_examined():
    by_cg = lambda d: jax.scipy.sparse.linalg.cg(lambda x: d * x, d)[0]
    assert "inside of the `custom_linear_solve`" in str(diagnose(by_cg, jnp.ones(2)))
    direct = lambda d: jnp.linalg.solve(jnp.diag(d), d)[jnp.array([1, 0, 1])].sum()
    assert "inside of" not in str(diagnose(direct, jnp.ones(2)))


def test_a_shard_map_whose_one_equation_is_a_loop_is_listed_as_not_examined():
    mesh, rows = jax.sharding.Mesh(jax.devices()[:1], "d"), jax.P("d")
    pass_on = lambda x, _: (lax.ppermute(2 * x, "d", [(0, 0)]), None)
    ring = lambda x: lax.scan(pass_on, x, length=2)[0]
    f = jax.shard_map(ring, mesh=mesh, in_specs=rows, out_specs=rows)
    assert "inside of the `shard_map`" in str(diagnose(f, jnp.ones(2)))
