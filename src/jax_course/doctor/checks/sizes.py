"""`cut-short`: `nonzero`, or a function that is built on it, finds more than `size=` allows."""

import itertools
from collections.abc import Iterator

import numpy as np

from jax_course.doctor.checks import Case, Remark, check, fact, finding


@check("cut-short")
def cut_short(case: Case) -> Iterator[Remark]:
    sites_of = lambda step: "nonzero" in step.source.library and step.source.sites
    for sites, run in itertools.groupby(case.tape.steps, sites_of):
        steps = list(run)
        first, last = steps[0], steps[-1]
        if sites and first.inputs:
            *batch, size = last.outputs[0].data.shape or [0]
            count = np.count_nonzero(first.inputs[0].data.reshape(*batch, -1), axis=-1).max()
            if count > size > 0:
                evidence = f"There are {count:,} to find, and `size` leaves room for {size:,}."
                say = fact if size == 1 else finding  # which is how to ask for the first
                yield say("cut-short", evidence, sites)
