"""Find one's way in a jaxpr, without running it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.core

from jax_course.doctor import internals
from jax_course.doctor.source import CallSite, call_site
from jax_course.doctor.user_code import is_users

Jaxpr = Any  # with or without its constants: older versions of JAX have two classes
Equation = Any


class SourceInfo(NamedTuple):
    """The calls that led to an equation."""

    sites: tuple[CallSite, ...] = ()  # the user's, innermost first
    library: tuple[str, ...] = ()  # the functions between the first of those and the equation
    transforms: frozenset[str] = frozenset()

    @property
    def where(self) -> str:
        return str(self.sites[0]) if self.sites else "a library's code"

    @property
    def backward(self) -> bool:
        """Whether this is part of a gradient's backward pass."""
        return "transpose" in self.transforms

    def then(self, eqn: Equation) -> "SourceInfo":
        """The same for an equation inside the one that this describes."""
        sites, library = [], []
        for code, offset in internals.frames(eqn):
            if is_users(code.co_filename):
                sites.append(call_site(code, offset))
            elif not sites:
                library.append(code.co_name)
        outer = () if sites else self.library
        transforms = self.transforms | internals.transforms(eqn)
        return SourceInfo((*sites, *self.sites), (*library, *outer), transforms)


def bare(jaxpr: Jaxpr) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants(jaxpr: Jaxpr) -> dict[Any, Any]:
    return dict(zip(bare(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False))


def is_literal(var: Any) -> bool:
    return hasattr(var, "val")


def as_function(jaxpr: Jaxpr) -> Callable[..., list[Any]]:
    """The jaxpr as a function, without its prints and the callbacks that give nothing."""
    silent = internals.without_effects(bare(jaxpr))
    return partial(jax.core.eval_jaxpr, silent, list(constants(jaxpr).values()))


def inner(eqn: Equation) -> list[Jaxpr]:
    """The jaxprs that an equation holds: a function, a loop's body, or branches."""
    values = [v for p in eqn.params.values() for v in (p if isinstance(p, tuple) else [p])]
    return [value for value in values if hasattr(value, "eqns")]


def walk(jaxpr: Jaxpr, outer: SourceInfo | None = None) -> Iterator[tuple[Equation, SourceInfo]]:
    """Every equation at every depth, with where it came from."""
    for eqn in jaxpr.eqns:
        source = (outer or SourceInfo()).then(eqn)
        yield eqn, source
        for part in inner(eqn):
            yield from walk(part, source)


def holds_users_code(jaxpr: Jaxpr) -> bool:
    return any(source.sites for _, source in walk(jaxpr))


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """How many of a scan's inputs are constant, and how many are carried. The rest are scanned."""
    body = bare(eqn.params["jaxpr"])

    def same_rank(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        ranks = zip(outside, inside, strict=True)
        return sum(getattr(a.aval, "ndim", 0) == getattr(b.aval, "ndim", 0) for a, b in ranks)

    carried = same_rank(eqn.outvars, body.outvars)
    return same_rank(eqn.invars, body.invars) - carried, carried
