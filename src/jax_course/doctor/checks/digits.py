"""`lost-digits`: the data needs more than 32 bits, and the result shows it.

Data that looks at risk is put through the same steps with 64 bits, and the results are compared.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_course.doctor.checks import Case, Gap, Remark, check, finding, first
from jax_course.doctor.running.operations import with_64_bits
from jax_course.doctor.running.tape import Step, Tape, Value, downstream, identical, upstream
from jax_course.doctor.source import CallSite

SAMPLE = 100_000  # about how many numbers of a large array decide whether it is at risk
TOLERANCE = 0.01


class Data(NamedTuple):
    name: str
    value: Value  # as JAX has it, in 32 bits
    given: np.ndarray  # as the user has it

    @property
    def sample(self) -> np.ndarray:
        rows = np.atleast_1d(self.given)[:: max(1, self.given.size // SAMPLE)]
        return np.where(np.isfinite(rows), rows, 0)

    @property
    def exact(self) -> np.ndarray:
        if self.given.dtype.kind == "f":
            return self.given.astype(float)
        fits = np.array_equal(self.given, self.value.data)  # and a hash relies on wrapping round
        return self.value.data if fits else self.given

    @property
    def is_rounded(self) -> bool:
        return not identical(self.given.astype(float), self.value.data.astype(float))

    def in_words(self) -> str:
        at = np.nan_to_num(np.abs(self.given - self.value.data), nan=0).argmax()
        given, kept = self.given.flat[at].item(), self.value.data.flat[at].item()
        if given != kept:
            return (
                f"`{self.name}` holds {given!r}, which is {kept:.12g} as {self.value.data.dtype}."
            )
        largest = np.abs(self.sample).max()
        return f"`{self.name}` holds numbers near {largest:.3g}, and float32 keeps 7 digits."


def _data(case: Case) -> Iterator[Data]:
    """The arguments, and the NumPy arrays that the function reads from outside."""

    def has_32_bits(value: Value) -> bool:
        x = value.data
        return isinstance(x, np.ndarray) and x.size > 0 and x.dtype in (np.float32, np.int32)

    for value, given in zip(case.tape.arguments, case.call.traced.values(), strict=True):
        if has_32_bits(value):
            yield Data(value.name, value, np.asarray(given))
    constants = [value for value in case.tape.constants if has_32_bits(value) and value.data.ndim]
    for name, given, sites in case.call.things:
        if sites and isinstance(given, np.ndarray) and given.dtype in (np.float64, np.int64):
            for value in (value for value in constants if value.data.shape == given.shape):
                if np.array_equal(given.astype(value.data.dtype), value.data):
                    yield Data(name, value, given)


def _at_risk(x: np.ndarray) -> bool:
    """Whether numbers are huge, tiny, nearly whole, or close together for their size."""
    if x.dtype.kind in "iu":
        return bool(np.abs(x).max() > 2**24)
    size, rounded = np.abs(x), x.astype(np.float32)
    tiny = (size > 0) & (size < 2.0**-126) & (x != rounded)
    nearly_whole = (rounded == np.round(rounded)) & (np.abs(x - rounded) > 1e-13 * size)
    is_a_table = x.ndim == 2 and len(x) > 2  # whose columns may be of different sizes
    axis = 0 if is_a_table else None
    extent = np.ptp(x, axis=axis)
    bunched = (extent > 0) & (size.max(axis=axis) > 1e3 * extent)
    return bool(size.max() >= 1e5 or tiny.any() or nearly_whole.any() or bunched.any())


def _nearly_equal(a: Data, b: Data) -> bool:
    if a.given.shape != b.given.shape:
        return False
    return 1e-12 < np.abs(a.sample - b.sample).max() / np.abs(a.sample).max() < 1e-4


def _with_64_bits(step: Step, inputs: list[Any]) -> list[Any]:
    return (step.eqn and with_64_bits(step.eqn, *inputs)) or step.operation(*inputs)


def _worst(got: Any, exact: Any) -> tuple[Any, ...] | None:
    """The position of the number that is furthest out, if that is far enough to matter."""
    if not (isinstance(got, np.ndarray) and got.size and got.dtype.kind in "fib"):
        return None
    is_float, got, exact = got.dtype.kind == "f", got.astype(float), exact.astype(float)
    error, size = np.nan_to_num(np.abs(got - exact), nan=np.inf, posinf=np.inf), np.abs(exact).max()
    if not np.isfinite(size) or (is_float and 1e6 * size < error.max() < np.inf):
        return None  # the answer is zero, as a residual is, and what we see is only rounding
    # If different numbers have become the same, then it is their differences that were lost.
    merged = np.ptp(exact) > 1e-12 * size and np.unique(got).size < np.unique(exact).size
    scale = np.ptp(exact) if merged else size
    is_far = error.max() > TOLERANCE * scale
    return np.unravel_index(error.argmax(), error.shape) if is_far else None


def _first_to_show_it(
    tape: Tape, data: Data, result: Value, exact: dict[Value, Any]
) -> tuple[CallSite, ...]:
    between = downstream([data.value]) & upstream([result])
    for step in tape.named("add", "sub", "mul", "div", "rem", "sin", "cos", "eq", "lt", "gt"):
        value = step.outputs[0]
        if value in between and value in exact and _worst(value.data, exact[value]) is not None:
            return step.source.sites
    return next((step.source.sites for step in data.value.readers), ())


def _changed_results(tape: Tape, risky: list[Data], exact: dict[Value, Any]) -> Iterator[Remark]:
    for result in tape.results:
        if result in exact and (at := _worst(result.data, exact[result])) is not None:
            got, wanted = result.data[at], exact[result][at]
            evidence = f"The result has {got!s} where 64 bits give {wanted:.8g}."
            for data in [data for data in risky if result in downstream([data.value])][:1]:
                sites = _first_to_show_it(tape, data, result, exact)
                yield finding("lost-digits", f"{data.in_words()} {evidence}", sites)


@check("lost-digits")
def lost_digits(case: Case) -> Iterator[Remark | Gap]:
    if case.history and case.history.calls > 1:
        return  # a fit ends with numbers that are close together, whatever its data
    tape, every = case.tape, list(_data(case))
    doubles = [data for data in every if data.given.dtype == np.float64][:20]
    risky = [data for data in every if _at_risk(data.sample)]
    risky += [a for a, b in itertools.combinations(doubles, 2) if _nearly_equal(a, b)]
    if any(step.source.backward for step in tape.steps):
        # An optimiser blows up the rounding in a gradient of zero, so ask for a loss on the way in.
        risky = [data for data in risky if data.is_rounded]
    if not risky:
        return
    exact = tape.replay({data.value: data.exact for data in every}, _with_64_bits)
    if found := first(_changed_results(tape, risky, exact)):
        yield from found
        return
    for data in risky:  # with no finding, since the digits may have gone before the call
        if data.given.dtype == np.float32 and (largest := np.abs(data.sample).max()) > 2**24:
            yield Gap(
                f"Digits that `{data.name}` lost on becoming float32, with numbers near "
                f"{largest:.3g}. If it was made from a NumPy array, pass that one."
            )
