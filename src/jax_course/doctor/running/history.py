"""What a run has shown of one function, over all its calls. It does not grow with them."""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jax_course.doctor.running.call import Call, is_array
from jax_course.doctor.running.captured import Thing
from jax_course.doctor.running.operations import to_numpy
from jax_course.doctor.running.snapshot import Snapshot

ENOUGH_CALLS = 5  # to say that something happens at every call


def type_of(aval: Any) -> str:
    return f"{'weakly typed ' if aval.weak_type else ''}{aval.dtype}{list(aval.shape) or ''}"


@dataclass
class History:
    how: str  # "jit", "loop" for a lax.scan and its like, or "eager" for what compiles nothing
    follows_training: bool  # whether other functions had taken steps before its first call
    calls: int = 0
    fed_back: set[int] = field(default_factory=set)  # the results that have become arguments
    since: list[int] = field(default_factory=list)  # the call from which each leaf has stood still
    trains: bool = False  # whether it takes a gradient by an argument
    compiles: int = 0
    reasons: Counter = field(default_factory=Counter)  # for compiling again
    example: str = ""  # of the latest reason
    captured: Snapshot = field(default_factory=lambda: Snapshot([]))  # as at the first call
    changes: set[str] = field(default_factory=set)  # the names in it that a call has found changed
    changed_by_first_call: list[Thing] = field(default_factory=list)  # or by other code meanwhile
    changed_by_tracing: list[Thing] = field(default_factory=list)
    memory: dict[str, Any] = field(default_factory=dict)  # for a check, from one call to a later
    _checksums: list[int] = field(default_factory=list)
    _signature: dict[str, Any] = field(default_factory=dict)

    def sample(self, call: Call) -> None:
        """See which leaves of the arguments differ from the last sample's."""
        leaves = (x[...] if isinstance(x, jax.Ref) else x for x in call.traced.values())
        arrays = (np.asarray(to_numpy(x)) for x in leaves)
        sums = [0 if x.dtype == object else zlib.crc32(x.tobytes()) for x in arrays]
        if len(sums) != len(self._checksums):
            self.since = [self.calls] * len(sums)
        for index, (old, new) in enumerate(zip(self._checksums, sums, strict=False)):
            self.since[index] = self.since[index] if old == new else self.calls
        self._checksums = sums

    def has_moved(self, indices: list[int], after: int) -> bool:
        """Whether any of these leaves has changed after this call."""
        return any(call > after for index, call in enumerate(self.since) if index in indices)

    def note_compile(self, call: Call) -> None:
        """Keep what JAX tells calls apart by, and count the first thing that is new."""
        names = dict(zip(call.traced, call.names, strict=True))
        new: dict[str, Any] = {}
        for path, x in jax.tree.leaves_with_path(call.given):
            if is_array(x) or path in names:
                new[f"the type of `{names[path]}`"] = type_of(jax.typeof(x))
            else:
                new[f"`{call.name_of(path)}`"] = x
        for number, (name, x) in enumerate(zip(call.argument_names, call.given, strict=True)):
            new[f"the structure or a static field of `{name}`"] = jax.tree.structure(x)
            new[f"the static argument `{name}`"] = call.static.get(number)
        new["the function"] = getattr(call.f, "__wrapped__", None) if self.how == "jit" else None
        old, self._signature = self._signature, new
        self.compiles += 1
        for what in [key for key in new if key in old and [old[key]] != [new[key]]][:1]:
            self.reasons[what] += 1
            is_short = all(isinstance(x[what], str | int | float) for x in (old, new))
            self.example = f"was {old[what]} and then {new[what]}" if is_short else "is a new one"
