"""Each module here holds a check, which registers itself. docs/contributing.md has the recipe."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jax_course.doctor.case import Case
from jax_course.doctor.report import Gap, Remark, fact, finding, first, listing

__all__ = ["Case", "Gap", "Remark", "check", "every_check", "fact", "finding", "first", "listing"]

Look = Callable[[Case], Iterable[Remark | Gap]]


class Check(NamedTuple):
    look: Look
    kinds: tuple[str, ...]
    needs_values: bool  # and not only the jaxpr
    needs_a_run: bool  # and not only one call


_registered: list[Check] = []


def check(
    *kinds: str, needs_values: bool = True, needs_a_run: bool = False
) -> Callable[[Look], Look]:
    """Register a function that yields remarks of these kinds."""

    def register(look: Look) -> Look:
        _registered.append(Check(look, kinds, needs_values, needs_a_run))
        return look

    return register


def every_check() -> list[Check]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(_registered, key=lambda each: each.kinds)
