r"""A source file as it was saved, its pieces, and replacements that leave every other byte as it is.

>>> source = Source("port.py", "é = f(1)  # one\r\n".encode())
>>> edited([source.piece(source.tree.body[0].value).replaced("g(2)")])["port.py"].decode()
'é = g(2)  # one\r\n'
"""

from __future__ import annotations

import ast
import io
import os
import tokenize
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from parity.blame import is_users
from parity.program.nodes import Span

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class NoEdit(Exception):
    """The code is not written in a way that this edit fits."""


def first_line(statement: Any) -> int:
    """A definition starts at its first decorator."""
    return min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))


@lru_cache(maxsize=32)
def _parsed(file: str, text: str) -> tuple[Any, dict[Any, Any]]:
    """The tree, and the parent of each node. Edits are made to the text, so every check can share these."""
    tree = compile(text, file, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    return tree, {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


class Source:
    """Positions are offsets into `text`, which keeps its line endings."""

    def __init__(self, file: str, data: bytes, files: Files | None = None) -> None:
        self.file, self.data, self.files = file, data, files or Files()
        self.encoding = tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)[0]
        self.text = data.decode(self.encoding)
        self.lines = io.StringIO(self.text, newline="").readlines()
        self.starts = [0, *accumulate(map(len, self.lines))]
        self.newline = next((line[len(line.rstrip("\r\n")) :] for line in self.lines), "") or "\n"
        self.tree, self.parents = _parsed(file, self.text)

    def piece(self, node: Any) -> Piece:
        return Piece(self, node)

    def offset(self, line: int, column: int) -> int:
        """Python counts columns in bytes of UTF-8, whatever the file's encoding."""
        return self.starts[line - 1] + len(self.lines[line - 1].encode()[:column].decode())

    def position(self, offset: int) -> tuple[int, int]:
        """The line, from 1, and the number of characters before this offset on it."""
        line = min(bisect_right(self.starts, offset), len(self.lines))
        return line, offset - self.starts[line - 1]

    def find(self, span: Span, name: str = "") -> Piece | None:
        """The expression that was running. A span without columns means the call of `name` on its line."""
        if span.column is None:
            calls = [node for node in self.parents if isinstance(node, ast.Call) and node.lineno == span.line]
            named = [call for call in calls if ast.unparse(call.func).rpartition(".")[2] == name] or calls
            return self.piece(named[0]) if len(named) == 1 else None
        # In a chain of calls over several lines, Python starts a method's span at the method's name.
        ending = self._by_end.get((span.end_line, span.end_column), ())
        around = [node for node in ending if (node.lineno, node.col_offset) <= (span.line, span.column)]
        return self.piece(max(around, key=lambda node: (node.lineno, node.col_offset))) if around else None

    @cached_property
    def _by_end(self) -> dict[tuple[int | None, int | None], list[Any]]:
        found = defaultdict(list)
        for node in self.parents:
            if isinstance(node, ast.expr | ast.AugAssign):
                found[node.end_lineno, node.end_col_offset].append(node)
        return found


class Files:
    """The user's own files, each read once. `texts` stand in for what is saved, by real path."""

    def __init__(self, texts: Mapping[str, bytes] | None = None, shared: Collection[str] = ()) -> None:
        self._texts, self._read = texts or {}, dict[str, Source | None]()
        self.shared = shared  # the files that the reference side runs too

    def get(self, file: str) -> Source | None:
        """None for an installed package's file, and for one that could not be written back byte for byte."""
        if file not in self._read:
            real = os.path.realpath(file)
            self._read[file] = self._load(file) if real == file else self.get(real)
        return self._read[file]

    def find(self, calls: tuple[Span, ...], name: str = "") -> Piece | None:
        """The expression that was running in the innermost of these calls."""
        source = self.get(calls[0].file) if calls else None
        piece = source.find(calls[0], name) if source else None
        return piece and replace(piece, calls=calls)

    def _load(self, file: str) -> Source | None:
        if not is_users(file) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts):
            return None
        try:
            source = Source(file, self._texts.get(file) or Path(file).read_bytes(), self)
        except (OSError, SyntaxError, ValueError):
            return None
        return source if source.text.encode(source.encoding) == source.data else None


@dataclass(frozen=True)
class Piece:
    """A node of a file's syntax tree, and what is known of the time when it ran."""

    source: Source
    node: Any
    calls: tuple[Span, ...] = field(default=(), compare=False)  # those that were open, innermost first
    turn: tuple[int, int] = field(default=(0, 1), compare=False)  # which of how many runs of a loop

    def at(self, node: Any) -> Piece:
        return replace(self, node=node)

    @property
    def start(self) -> int:
        return self.source.offset(self.node.lineno, self.node.col_offset)

    @property
    def end(self) -> int:
        return self.source.offset(self.node.end_lineno, self.node.end_col_offset)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def span(self) -> Span:
        node = self.node
        return Span(self.source.file, node.lineno, node.end_lineno, node.col_offset, node.end_col_offset)

    @property
    def parent(self) -> Any:
        return self.source.parents.get(self.node)

    @property
    def is_call(self) -> bool:
        return isinstance(self.node, ast.Call)

    @property
    def callee(self) -> Piece:
        """The `f` of a call `f(x)`."""
        return self.at(self.node.func)

    def ancestors(self) -> Iterator[Any]:
        node = self.node
        while (node := self.source.parents.get(node)) is not None:
            yield node

    def inside(self, *kinds: type) -> Any:
        """The innermost node of these kinds around this one, or None."""
        return next((node for node in self.ancestors() if isinstance(node, kinds)), None)

    @property
    def scope(self) -> Any:
        """The function or module whose variables it uses."""
        return self.inside(*FUNCTIONS, ast.Module)

    @property
    def statement(self) -> Piece:
        return self if isinstance(self.node, ast.stmt) else self.at(self.inside(ast.stmt))

    def contains(self, other: Piece) -> bool:
        return other.source is self.source and (other == self or self.node in other.ancestors())

    def replaced(self, text: str) -> Replacement:
        return Replacement(self.source, self.start, self.end, text)


@dataclass(frozen=True)
class Replacement:
    source: Source
    start: int
    end: int
    text: str

    @property
    def order(self) -> tuple[str, int, int, str]:
        return self.source.file, self.start, self.end, self.text


Patch = frozenset[Replacement]


def overlap(replacements: Iterable[Replacement]) -> bool:
    ordered = sorted(set(replacements), key=lambda each: each.order)
    return any(a.source is b.source and b.start < a.end for a, b in pairwise(ordered))


def merged(replacements: Iterable[Replacement]) -> list[Replacement]:
    """For each file, one replacement that does what all of its own do. They must not overlap."""
    whole: dict[Source, Replacement] = {}
    for each in sorted(set(replacements), key=lambda each: each.order):
        if before := whole.get(each.source):
            text = before.text + each.source.text[before.end : each.start] + each.text
            each = Replacement(each.source, before.start, each.end, text)
        whole[each.source] = each
    return list(whole.values())


def edited(replacements: Iterable[Replacement]) -> dict[str, bytes]:
    """What each file that they change then holds."""
    texts = {}
    for each in merged(replacements):
        source = each.source
        texts[source.file] = (source.text[: each.start] + each.text + source.text[each.end :]).encode(source.encoding)
    return texts
