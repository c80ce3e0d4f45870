"""What a check says, and the report that is made of it. It imports no JAX."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from jax_course.doctor import entries
from jax_course.doctor.explanation import verbatim
from jax_course.doctor.source import CallSite


class Remark(NamedTuple):
    """What a check saw. The first site is blamed, and a comment at any of them silences it."""

    kind: str
    evidence: str
    sites: Sequence[CallSite]
    is_a_finding: bool
    unless: Callable[[], bool] | None = None  # whether what was seen later has withdrawn it

    @property
    def is_withdrawn(self) -> bool:
        return self.unless is not None and self.unless()

    @property
    def is_ignored(self) -> bool:
        return any(site.ignores(self.kind) for site in self.sites)


def finding(kind: str, evidence: str, sites: Sequence[CallSite] = ()) -> Remark:
    """Something that is nearly always a fault."""
    return Remark(kind, evidence, sites, True)


def fact(kind: str, evidence: str, sites: Sequence[CallSite] = ()) -> Remark:
    """Something that is true, and may well be meant."""
    return Remark(kind, evidence, sites, False)


def first(remarks: Iterable[Remark]) -> list[Remark]:
    """The first that no comment silences, for where the rest most likely follow from it."""
    return list(islice((remark for remark in remarks if not remark.is_ignored), 1))


class Enough(BaseException):
    """Ends a run that has made as many calls as were asked for."""


class Gap(str):
    """Something that was not examined, and why."""


@dataclass(frozen=True)
class Finding:
    """One fault. `line`, `lineno` and `filename` are None if no one line is to blame."""

    kind: str
    evidence: str
    fix: str
    link: str
    line: str | None
    lineno: int | None
    filename: str | None
    heading: str = field(repr=False)

    def __str__(self) -> str:
        line = [f"      {self.line}"] if self.line else []
        rows = [self.heading, *line, f"  {self.evidence}"]
        return "\n".join(map(printable, [*rows, f"  Fix: {self.fix}", f"  See: {self.link}"]))


class Fact(str):
    """Something true that may well be meant. It is its evidence, and has a finding's fields."""

    kind: str
    link: str
    lineno: int | None
    filename: str | None
    heading: str


@dataclass(frozen=True, repr=False)
class Report(Sequence[Finding]):
    """A sequence of findings. It is true if it has one, or if the examination failed."""

    subject: str
    findings: tuple[Finding, ...]
    facts: tuple[Fact, ...]
    checked: tuple[str, ...]
    not_examined: tuple[str, ...]
    failures: tuple[str, ...]  # such as "a check crashed"

    def __len__(self) -> int:
        return len(self.findings)

    def __getitem__(self, index: Any) -> Any:
        return self.findings[index]

    def __bool__(self) -> bool:
        return bool(self.findings or self.failures)

    @property
    def headline(self) -> str:
        count = {0: "No findings", 1: "1 finding"}.get(len(self), f"{len(self)} findings")
        if self.failures and not self.findings:
            return printable(f"No verdict on {self.subject}: {', and '.join(self.failures)}.")
        return printable(", and ".join([f"{count} in {self.subject}", *self.failures]) + ".")

    def __repr__(self) -> str:
        parts = [self.headline, *map(str, self.findings)]
        facts = [f"{fact.heading}: {fact}" for fact in self.facts]
        for title, rows in [("Facts", facts), ("Not examined", self.not_examined)]:
            if rows:
                parts.append("\n".join([f"{title}:", *(f"  {printable(row)}" for row in rows)]))
        return "\n\n".join([*parts, f"Checked for: {', '.join(self.checked) or 'nothing'}."])

    def _repr_markdown_(self) -> str:
        """The same text, which stays text, and under it the links in a form that can be clicked."""
        links = {each.kind: each.link for each in (*self.findings, *self.facts) if each.link}
        listed = ", ".join(f"[{kind}]({link})" for kind, link in links.items())
        return verbatim(str(self)) + (f"\n\nIn Troubleshooting: {listed}." if links else "")


@dataclass
class Notes:
    """All that the checks have said so far, of one call or of a whole run."""

    remarks: dict[Any, Remark] = field(default_factory=dict)
    checked: dict[str, None] = field(default_factory=dict)
    gaps: dict[str, None] = field(default_factory=dict)
    failures: dict[str, None] = field(default_factory=dict)

    def add(self, said: Iterable[Remark | Gap], outer: Sequence[CallSite] = ()) -> None:
        """Keep the first remark of each kind on each line, unless a comment says to ignore it."""
        for each in said:
            if isinstance(each, Gap):
                self.gaps[str(each)] = None
            elif not each._replace(sites=(*each.sites, *outer)).is_ignored:
                place = (each.sites[0].filename, each.sites[0].lineno) if each.sites else each[1]
                key = each.kind, each.is_a_finding, place
                if key not in self.remarks or self.remarks[key].is_withdrawn:
                    self.remarks[key] = each

    def fail(self, failure: str, gap: str) -> None:
        self.failures[failure] = self.gaps[gap] = None

    def finding(self, remark: Remark) -> Finding:
        kind, evidence, sites, *_ = remark
        try:
            fix, link = (entry := entries.for_kind(kind)).fix, entry.link
        except Exception as error:  # the remark is worth having without them
            fix = link = ""
            self.fail("a check crashed", f"The entry for {kind}: {first_line(error)}")
        if not sites:
            return Finding(kind, evidence, fix, link, None, None, None, kind)
        at = sites[0]
        where = at.text or str(at), at.lineno, at.filename
        return Finding(kind, evidence, fix, link, *where, f"{kind}, at {at}")

    def report(self, subject: str) -> Report:
        standing = {key: r for key, r in self.remarks.items() if not r.is_withdrawn}
        findings, facts = [], []
        for (kind, is_a_finding, place), remark in standing.items():
            if is_a_finding:
                findings.append(self.finding(remark))
            elif (kind, True, place) not in standing:
                facts.append(Fact(remark.evidence))
                vars(facts[-1]).update(vars(self.finding(remark)))
        lists = findings, facts, self.checked, self.gaps, self.failures
        return Report(subject, *(tuple[Any, ...](each) for each in lists))


def printable(text: str) -> str:
    """Spell out control characters in the user's text, on which a terminal would act."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def first_line(error: BaseException) -> str:
    text = str(error).strip().split("\n")[0][:200]
    ours = type(error).__module__.startswith("jax_course")
    return text if ours else f"{type(error).__name__}: {text}"


def listing(names: Iterable[str], most: int = 4) -> str:
    """Names with commas between them, and a count in place of the last if there are many."""
    names = [f"`{name if len(name) < 70 else name[:30] + '…' + name[-35:]}`" for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
