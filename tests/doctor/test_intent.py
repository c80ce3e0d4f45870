"""The two ways to say that something is meant: a comment, and a clone that is passed in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from doctor.findings import assert_found, assert_nothing_found, watched
from jax import random

from jax_course.doctor import diagnose

PROGRAM = """
@jax.jit{}
def f(key):{}
    for _ in range(2):{}
        x = random.normal(key){}
        x += random.normal(key)
    return x
unrelated = 0{}
report = diagnose(f, random.key(0)){}
"""


@pytest.mark.parametrize("place", range(6))
def test_a_comment_covers_its_statement_its_loop_its_function_or_its_call(place, tmp_path):
    comments = ["  # doctor: ignore[key-reuse]" if at == place else "" for at in range(6)]
    (file := tmp_path / "program.py").write_text(PROGRAM.format(*comments))
    exec(compile(file.read_text(), str(file), "exec"), names := dict(globals()))
    assert len(names["report"]) == (place == 4)


def two_nans(x):
    meant = jnp.log(-x)  # doctor: ignore[nan]
    return meant, jnp.sqrt(-x)  # here


def two_tables(x):
    meant = x[:, :1] - x[:, 0]  # doctor: ignore[broadcast]
    return meant, x[:, :1] * x[:, 1]  # here


def two_differences(x):
    meant = jnp.diff(x[0])  # doctor: ignore[lost-digits]
    return meant, jnp.diff(x[1])  # here


@pytest.mark.parametrize(
    ("kind", "f"),
    [("nan", two_nans), ("broadcast", two_tables), ("lost-digits", two_differences)],
)
def test_what_is_ignored_hides_nothing_else(kind, f):
    report = diagnose(f, 1.7e9 + np.arange(6.0).reshape(3, 2))
    assert_found(kind, report)


@pytest.mark.parametrize("is_cloned", [True, False])
def test_a_run_sees_a_clone_that_is_made_outside_jit(is_cloned):
    copy = lambda key: random.clone(key) if is_cloned else key

    def both(key):
        jax.jit(lambda a, b: random.normal(a) - random.normal(b))(key, copy(key))  # here

    def every_step(key):
        step, w = jax.jit(lambda w, key: w + random.normal(key)), jnp.zeros(2)
        for _ in range(6):
            w = step(w, copy(key))  # here

    for program in (both, every_step):
        report = watched(lambda program=program: program(random.key(0)))
        assert_nothing_found(report) if is_cloned else assert_found("key-reuse", report)


def test_a_clone_that_is_drawn_from_twice_is_still_reused():
    twice = lambda key: random.normal(key) + random.uniform(key)  # here
    assert_found("key-reuse", watched(lambda: jax.jit(twice)(random.clone(random.key(0)))))
