"""Name the variables of a method: as the user did, or for what they are, or else `x`, `y` and `z`."""

import re
from itertools import chain, count
from typing import Any

from parity.source.port.blocks import Method
from parity.source.port.names import identifier
from parity.translation.lines import Line, Member, Var

_FAR = 5  # statements; a tensor that is added again after so many is a skip connection
_GENERIC = ("x", "y", "z")


class Variables:
    """A name is free again once its variable has been read for the last time."""

    def __init__(self, method: Method, lines: list[Line], reserved: set[str]) -> None:
        self.names: dict[Any, str] = {}
        self._lines, self._reserved, self._skips = lines, reserved, count(1)
        self._last_use = {x: n for n, line in enumerate(lines) for x in line.uses}
        self._first_use = {x: n for n, line in reversed(list(enumerate(lines))) for x in line.uses}
        self._holders: dict[str, Var | Member] = {}
        self.parameters = [self._give(each, _for_parameter(each, method), None) for each in method.parameters]

    def assign(self, line: Line, position: int) -> list[str]:
        """The names of a line's targets."""
        return [
            self._give(x, self._wanted(line, x, position), position) if x in self._last_use or not line.unpacks else "_"
            for x in line.targets
        ]

    def _wanted(self, line: Line, x: Var, position: int) -> list[str]:
        """Names for a target, the best first. It may take that of an operand which nothing reads later."""
        is_optional, is_loop = " if self." in line.code.template, line.kind == "repeat"
        if not is_loop and (name := x.name or x.hint or self._described(line, x, position)):
            return [name, *_GENERIC] if name in _GENERIC else [name]
        freed = [self.names[each] for each in line.uses if self._last_use[each] == position and each.is_floating]
        if is_optional:  # the result takes the place of what it is otherwise, which comes last
            return [*reversed(freed), *_GENERIC]
        if is_loop:
            return [*freed, *_GENERIC]
        reused = [name for name in freed if re.fullmatch(r"[xyzqkv]|part\d+", name)]
        return [*reused, *_GENERIC] if set(reused) - set(_GENERIC) else ["x", *reused, *_GENERIC]

    def _described(self, line: Line, x: Var, position: int) -> str:
        """A name for what a variable is, where that is plain from its use."""
        last, template = self._last_use.get(x, 0), line.code.template
        joining = self._lines[last].code.template
        if "torch.cat" in joining:
            is_far = last - position > 1 + ("torch.cat" in template)
        else:
            is_far = last - position > _FAR and " + " in joining
        if is_far and self._first_use[x] == position + 1 and x.is_floating:
            return f"skip{next(self._skips)}"
        if (x.dtype == "bool" and not x.is_number) or re.search(r"\.tri[lu]\(", template):
            return "mask"
        return "positions" if template.startswith("torch.arange") else ""

    def _give(self, x: Var | Member, wanted: list[str], position: int | None) -> str:
        """The first of these names that is free, or else a numbered one. A parameter has no position."""
        wanted = [identifier(name, "x") for name in wanted]
        wanted = [f"{name}_" if name in self._reserved else name for name in wanted]
        base = "x" if wanted[-1] in _GENERIC[1:] and len(wanted) > 1 else wanted[-1].rstrip("_")
        options = chain(wanted, (f"{base}{n}" for n in count(2)))
        name = next(name for name in options if name not in self._reserved and self._is_free(name, position))
        self.names[x], self._holders[name] = name, x
        return name

    def _is_free(self, name: str, position: int | None) -> bool:
        if (holder := self._holders.get(name)) is None:
            return True
        return position is not None and isinstance(holder, Var) and self._last_use.get(holder, -1) <= position


def _for_parameter(parameter: Var | Member, method: Method) -> list[str]:
    if isinstance(parameter, Member):
        return [parameter.name or parameter.hint]
    hint = parameter.hint if parameter.is_number or parameter.is_step or not parameter.is_floating else ""
    name = method.names.get(parameter) or ("mask" if parameter.dtype == "bool" else hint)
    return [name] if name else list(_GENERIC)
