"""`large-constant`: arrays that are not arguments become part of the compiled program."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jax_course.doctor.checks import Case, Remark, check, finding, listing
from jax_course.doctor.running.jaxprs import SourceInfo, constants, inner, is_literal, walk

LARGE_BYTES = 8e6


@check("large-constant", needs_values=False)
def large_constants(case: Case) -> Iterator[Remark]:
    if case.history and case.history.how != "jit":
        return
    known = constants(case.trace.jaxpr)
    found: dict[int, tuple[Any, SourceInfo]] = {}  # by id: an array, and where it is first read
    for eqn, source in walk(case.trace.jaxpr, case.outer):
        for part in inner(eqn):
            known |= constants(part)
        for var in eqn.invars:
            data: Any = var.val if is_literal(var) else known.get(var)
            if getattr(data, "ndim", 0) and not isinstance(data, jax.Ref):
                found.setdefault(id(data), (data, source))

    total = sum(data.nbytes for data, _ in found.values())
    if total >= LARGE_BYTES:
        data, source = max(found.values(), key=lambda pair: pair[0].nbytes)
        arrays = [t for t in case.call.things if isinstance(t.value, jax.Array | np.ndarray)]
        names = listing([t.name for t in arrays if t.value.shape == data.shape and t.sites], 3)
        evidence = (
            f"{total / 1e6:,.0f} MB of arrays are not arguments, so jit makes them part of the "
            f"program. The largest has the shape {data.shape}{f' ({names})' if names else ''}."
        )
        yield finding("large-constant", evidence, source.sites)
