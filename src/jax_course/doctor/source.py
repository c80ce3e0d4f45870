"""A call site in the user's code, and what the source says there. It imports no JAX.

Code that was passed to `exec` has no source, and then the answer to every question is no.
"""

import ast
import itertools
import linecache
import os
import re
import traceback
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

from jax_course.doctor.user_code import is_users

IGNORE = re.compile(r"#\s*doctor:\s*ignore\b(?:\s*\[(.*?)\])?")
IN_A_CELL = re.compile(r"ipykernel_\d|ipython-input-")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
LOOPS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp)

Located = ast.expr | ast.stmt


class CallSite(NamedTuple):
    """One call or operator. `start` and `end` are each a line and a column."""

    filename: str
    start: tuple[int, int]
    end: tuple[int, int]

    @classmethod
    def of(cls, filename: str, node: Located) -> "CallSite":
        end = node.end_lineno or 0, node.end_col_offset or 0
        return cls(filename, (node.lineno, node.col_offset), end)

    @property
    def lineno(self) -> int:
        return self.start[0]

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip()

    def __str__(self) -> str:
        file = "its cell" if IN_A_CELL.search(self.filename) else os.path.basename(self.filename)
        return f"line {self.lineno} of {file}"

    @property
    def nodes(self) -> list[ast.AST]:
        """The expression that is written here, and then all around it, up to its function."""
        return _path_to(self, _tree(self.filename))

    def is_in_a_loop(self) -> bool:
        return any(isinstance(node, LOOPS) for node in self.nodes)

    def keywords(self) -> dict[str | None, str]:
        """The keyword arguments of this call, as they are written."""
        calls = [node for node in self.nodes[:1] if isinstance(node, ast.Call)]
        return {each.arg: ast.unparse(each.value) for call in calls for each in call.keywords}

    def throws_result_away(self) -> bool:
        """Whether this is a statement by itself, or gives a name a value that is not then read."""
        match self.nodes:
            case [_, ast.Expr(), *_]:
                return True
            case [_, ast.Assign(targets=[ast.Name(name)]), *_, function]:
                return not _is_read_later(name, self, function)
        return False

    def is_returned(self) -> bool:
        """Whether this value is a part of its function's result, at once or by way of names."""
        nodes = [node for function in self.nodes[-1:] for node in ast.walk(function)]
        returned = [x for n in nodes if isinstance(n, ast.Return | ast.Lambda) for x in _parts(n)]
        for node in reversed(nodes):
            names = {x.id for x in returned if isinstance(x, ast.Name)}
            targets = [x for target in getattr(node, "targets", ()) for x in ast.walk(target)]
            returned += _parts(node) if any(getattr(x, "id", 0) in names for x in targets) else []
        return not nodes or self.nodes[0] in returned

    def ignores(self, kind: str) -> bool:
        """Whether a comment on this statement, or at the head of its loop or function, says so."""
        simple = [n for n in self.nodes if isinstance(n, ast.stmt) and not hasattr(n, "body")]
        span = CallSite.of(self.filename, simple[0]) if simple else self
        blocks = [n for n in self.nodes if isinstance(n, ast.For | ast.While | ast.FunctionDef)]
        heads = [n.lineno for block in blocks for n in _with_decorators(block)]
        for number in [*range(span.lineno, span.end[0] + 1), *heads]:
            if comment := IGNORE.search(linecache.getline(self.filename, number)):
                if comment[1] is None or kind in re.findall(r"[\w-]+", comment[1]):
                    return True
        return False


def call_site(code: CodeType, offset: int) -> CallSite:
    """Where a frame is, given its `f_code` and its `f_lasti`."""
    return CallSite(code.co_filename, *_position(code, offset))


def users_frames(frame: FrameType) -> list[FrameType]:
    """The user's calls that are under way, innermost first."""
    return [each for each, _ in traceback.walk_stack(frame) if is_users(each.f_code.co_filename)]


def sites_of(frame: FrameType) -> tuple[CallSite, ...]:
    return tuple(call_site(each.f_code, each.f_lasti) for each in users_frames(frame))


def definition(code: CodeType | None) -> tuple[CallSite, ...]:
    """The line of a function's `def`."""
    sites = [site for site, node in nodes_of(code) if isinstance(node, FUNCTIONS)] if code else []
    return tuple(site._replace(end=site.start) for site in sites[:1])


@lru_cache(16384)
def _position(code: CodeType, offset: int) -> tuple[tuple[int, int], tuple[int, int]]:
    position = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
    line, end_line, column, end_column = (number or 0 for number in position)
    return (line or code.co_firstlineno, column), (end_line, end_column)


def nodes_of(code: CodeType) -> Iterator[tuple[CallSite, Located]]:
    """The expressions and statements on a function's lines, in order."""
    last = max(end or 0 for _, end, _, _ in code.co_positions())
    located = _located(_tree(code.co_filename))
    for line in range(code.co_firstlineno, last + 1):
        yield from ((CallSite.of(code.co_filename, node), node) for node in located.get(line, ()))


def _with_decorators(node: Located) -> list[Located]:
    return [*getattr(node, "decorator_list", ()), node]


def _tree(filename: str) -> ast.Module:
    return _parse("".join(linecache.getlines(filename)))


@lru_cache(64)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed since it was run, or is not Python
        return ast.Module([], [])


@lru_cache(64)
def _located(tree: ast.Module) -> dict[int, list[Located]]:
    by_line: dict[int, list[Located]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Located):
            by_line.setdefault(node.lineno, []).append(node)
    return by_line


@lru_cache(4096)
def _path_to(site: CallSite, tree: ast.Module) -> list[ast.AST]:
    def inward(node: ast.AST) -> list[ast.AST]:
        if isinstance(node, Located):
            span = CallSite.of(site.filename, node)
            first = CallSite.of(site.filename, _with_decorators(node)[0])
            if not first.start <= site.start <= site.end <= span.end:
                return []
        inside = next(filter(None, map(inward, ast.iter_child_nodes(node))), [])
        return [*inside, node] if inside or isinstance(node, Located) else []

    path = inward(tree)
    ends = [i for i, node in enumerate(path) if i and isinstance(node, FUNCTIONS)]
    return path[: ends[0] + 1] if ends else []


def _is_read_later(name: str, site: CallSite, function: ast.AST) -> bool:
    """Whether a name is read after this assignment, before the same block assigns it again."""
    nodes = list(ast.walk(function))
    if isinstance(function, ast.Module) or any(name in getattr(n, "names", ()) for n in nodes):
        return True  # it is a global, or a nonlocal
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    reads = [(use.lineno, use.col_offset) for use in uses if isinstance(use.ctx, ast.Load)]
    reads += [(n.lineno, 0) for n in nodes if isinstance(n, ast.AugAssign) and n.target in uses]
    for statement in getattr(site.nodes[2], "body", ()):
        end = CallSite.of(site.filename, statement).end
        if end > site.end and any(t in uses for t in getattr(statement, "targets", ())):
            return any(site.end < read < end for read in reads)
    return any(read > site.end or site.is_in_a_loop() for read in reads)


def _parts(node: ast.AST) -> list[ast.AST]:
    """A value and all that it is a container of. A call keeps its keyword arguments."""
    inside = node.keywords if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return [node, *(part for child in inside for part in _parts(child))]
