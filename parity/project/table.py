"""The cells of a CSV file, and how its columns become a model's inputs or targets.

Cells stay text until the model is known, since only that says whether "007" is a number.

>>> number("1.234,5", ","), number("12%", "."), number("n/a", ".")
(1234.5, 0.12, None)
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from parity.errors import CannotCheck, some
from parity.project.specs import suggestion
from parity.recording.data import Array

_NUMBER = re.compile(r"[+-]?(([1-9]\d{0,2}([, ']\d{3})+|\d+)(\.\d*)?|\.\d+)(e[+-]?\d+)?")
_WORDS = {"true": 1, "false": 0, "nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_TYPESET = {"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "}
_PLAIN = {".": str.maketrans(_TYPESET), ",": str.maketrans({**_TYPESET, ",": ".", ".": ","})}


def number(cell: str, decimal_mark: str) -> float | None:
    """A whole number comes back as an `int`, so that a long id keeps all its digits."""
    text = cell.strip().lower().translate(_PLAIN[decimal_mark])
    digits = text[:-1].rstrip() if text.endswith("%") else text
    if not _NUMBER.fullmatch(digits):
        return _WORDS.get(text)
    plain = re.sub("[, ']", "", digits)
    if digits != text:
        return float(plain) / 100
    return int(plain) if plain.lstrip("+-").isdigit() else float(plain)


class Wanted(NamedTuple):
    """One input or target, as far as the model declares it."""

    row: tuple[int | None, ...] = (None,)  # its shape without the batch axis
    dtype: str = "float"


@dataclass(frozen=True)
class Table:
    file: str
    names: list[str]  # empty ones if the file has no header
    columns: list[Sequence[str]]
    lines: list[int]  # of each row, in the file
    decimal_mark: str | None  # None if the file does not show which it uses

    def chosen(self, names: str) -> Table:
        """The columns that "a,b" names, in that order, or all but those that "-a,-b" names."""
        listed = [names] if names in self.names else [name.strip() for name in names.split(",")]
        if all(name.startswith("-") and name not in self.names for name in listed):
            return self.without([name[1:] for name in listed])
        return self._only([self._position(name) for name in listed])

    def without(self, names: Sequence[str]) -> Table:
        left_out = set(map(self._position, names))
        return self._only([n for n in range(len(self.names)) if n not in left_out])

    def arrays(self, wanted: Mapping[str, Wanted]) -> dict[str, Array]:
        """An array for each name. Several take the columns of their names, and so does one that has such columns."""
        found = {name: self._columns_for(name) for name in wanted}
        if len(wanted) == 1:
            ((name, only),) = wanted.items()
            if not found[name] or not _fits(len(found[name]), only.row):
                found[name] = list(range(len(self.names)))
        elif missing := [name for name in wanted if not found[name]]:
            raise CannotCheck(
                f"{self.file} needs columns named {some(missing)}, as in the Keras model. {self._listing}"
            )
        return {name: self._only(found[name])._array(name, wanted[name]) for name in wanted}

    @property
    def _listing(self) -> str:
        return f"Its columns are {some(self.names)}." if any(self.names) else "It has no header."

    def _only(self, positions: Sequence[int]) -> Table:
        return replace(self, names=[self.names[n] for n in positions], columns=[self.columns[n] for n in positions])

    def _named(self, name: str) -> list[int]:
        """The column of this name, in a list. Case and punctuation count only where they tell two apart."""
        exact = [n for n, each in enumerate(self.names) if each == name]
        found = exact or [n for n, each in enumerate(self.names) if each and _key(each) == _key(name)]
        if len(found) > 1:
            raise CannotCheck(f"{self.file} has {len(found)} columns named {name!r}. Rename all but one.")
        return found

    def _position(self, name: str) -> int:
        if not (found := self._named(name)):
            raise CannotCheck(
                f"{self.file} has no column {name!r}.{suggestion(name, self.names) or ' ' + self._listing}"
            )
        return found[0]

    def _columns_for(self, name: str) -> list[int]:
        """The column of this name, or else "name_0", "name_1" and so on."""
        numbered = (re.fullmatch(rf"{_key(name)}(\d+)", _key(each)) for each in self.names)
        return self._named(name) or [n for _, n in sorted((int(m[1]), n) for n, m in enumerate(numbered) if m)]

    def _array(self, name: str, wanted: Wanted) -> Array:
        shape = wanted.row
        if not _fits(len(self.names), shape):
            raise CannotCheck(
                f"{self.file} gives {len(self.names)} columns for {name!r}, whose rows have the shape {shape}. "
                f"{self._listing} Choose some as in {self.file}:a,b or leave one out as in {self.file}:-id."
            )
        if wanted.dtype == "string":
            values = np.array(self.columns, object)
        else:
            is_whole = "int" in wanted.dtype
            numbers = [self._numbers(position, is_whole) for position in range(len(self.names))]
            values = np.array(numbers, np.int64 if is_whole else np.float64)
        return np.ascontiguousarray(values.T).reshape(len(self.lines), *(size or -1 for size in shape))

    def _numbers(self, position: int, is_whole: bool) -> list[float]:
        cells, values = self.columns[position], {}
        for cell in dict.fromkeys(cells):
            value = number(cell, self.decimal_mark or ".")
            if value is None:
                fault = "is not a number" if cell.strip() else "is empty. Fill it, or write nan"
            elif self.decimal_mark is None and "," in cell:
                fault = "may have a decimal comma or a comma for thousands. Save it with neither"
            elif is_whole and value % 1 != 0:
                fault = "is not a whole number, which the Keras input needs"
            else:
                values[cell] = value
                continue
            column = repr(self.names[position]) if self.names[position] else position + 1
            raise CannotCheck(f"{self.file}, line {self.lines[cells.index(cell)]}, column {column}: {cell!r} {fault}.")
        return [values[cell] for cell in cells]


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _fits(count: int, shape: tuple[int | None, ...]) -> bool:
    known, free = math.prod(size or 1 for size in shape), shape.count(None)
    return count == known if not free else free == 1 and count > 0 and count % known == 0
