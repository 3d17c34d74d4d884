"""Choose the parameters of a class, from the values that each setting has in its instances.

A setting that is the same in all of them stays a constant, unless the user's class has a parameter for it.

A list of values has one for each instance, and `...` for an instance that lacks the optional line. In an expression
each parameter stands in braces, since `__init__` reads it by its name and `forward` reads it from `self`.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from parity.source.port.names import ATTRIBUTES, LOCALS, Namespace, identifier
from parity.translation.code import Setting

Column = Sequence[Setting | None]  # one setting in each instance, or None where that lacks the optional line

# For the meanings that are no width, what the user's name for such a setting may look like. "(?!)" fits none.
_NAME_PATTERNS = {
    "kernel_size": "kernel|patch|size|^k",
    "stride": "stride|patch",
    "dilation": "dilation|rate",
    "num_heads": "head",
    "dropout": "drop|rate",
    "eps": "eps",
    "groups": "group",
    **dict.fromkeys(("padding", "output_padding", "start_dim", "dim", "momentum", "masks", "key"), "(?!)"),
}
_NO_WIDTHS = {*_NAME_PATTERNS, "value", "flag", "scale", "bias"} - {"groups"}
_MULTIPLES = (2, 3, 4, 6, 8)  # of one width that another may be, as in `4 * dim`
_SURE_MULTIPLES = (2, 3, 4)  # those that are believed even where no instance differs from another
_LEAST_SURE_WIDTH = 8  # a smaller one is a multiple of too much by chance


@dataclass
class Parameter:
    name: str
    values: list[Any]  # by instance
    meaning: str
    default: Any = ...

    @property
    def code(self) -> str:
        return f"{{{self.name}}}"

    def argument(self, instance: int) -> str:
        """What one instance passes for it. It is a setting in turn, of the class that holds that instance."""
        meaning = self.name if self.meaning == "flag" else self.meaning
        setting = Setting(meaning, self.values[instance], self.default)
        return f"{setting}" if self.default is ... else f"{self.name}={setting}"


class Parameters:
    def __init__(
        self, configs: Sequence[dict[str, Any]], attributes: set[str], taken: set[str], outputs: list[Any]
    ) -> None:
        """By instance, `configs` has the arguments of the user's class, and `outputs` the width of the last layer."""
        self._outputs = outputs
        self.all: list[Parameter] = []
        self._names = Namespace(LOCALS | ATTRIBUTES | attributes | taken)
        numbers = (name for name in configs[0] if all(type(config.get(name)) in (int, float) for config in configs))
        self._offered = {name: [config[name] for config in configs] for name in numbers}

    def code_for(self, column: Column) -> str | None:
        """An expression of the parameters that gives this setting, or None for a constant. It may add a parameter."""
        setting = next(each for each in column if each)
        values = [each.value if each else ... for each in column]
        varies = any(value is not ... and value != setting.value for value in values)
        for attempt in (self._from_users, self._from_equal, self._from_multiple, self._from_heads, self._from_flag):
            if expression := attempt(values, setting, varies):
                return expression
        if not varies:
            return None
        is_inner = setting.meaning.startswith("out_") and not _agree(values, self._outputs or values)
        name = setting.meaning.replace("out_", "hidden_") if is_inner else setting.meaning
        return self._added(name, values, setting).code

    def flag_for(self, name: str, presence: list[bool]) -> str:
        """The parameter that says which instances have an optional line."""
        flag = next((each for each in self.all if each.meaning == "flag" and each.values == presence), None)
        return (flag or self._added(name, list(presence), Setting("flag", True, False))).code

    def _from_users(self, values: list[Any], setting: Setting, varies: bool) -> str | None:
        """A parameter of the user's class, or one minus it, as the share that a dropout keeps is."""
        is_share = setting.meaning == "value" and isinstance(setting.value, float) and 0 < setting.value < 1
        for name, offered in self._offered.items():
            if _agree(values, offered) and (varies or _may_mean(name, setting)):
                return self._users(name, setting).code
            if is_share and 0.5 not in values and _agree(values, [1 - n for n in offered]):
                return f"(1 - {self._users(name, setting).code})"
        return None

    def _from_equal(self, values: list[Any], setting: Setting, varies: bool) -> str | None:
        """A parameter with the same values. One of another sort must agree in three, since two may be chance."""
        for parameter in self.all:
            is_related = _sort_of(parameter.meaning) == _sort_of(setting.meaning) or len(set(map(repr, values))) > 2
            is_optional_twin = ... in values and parameter.meaning == setting.meaning
            if (varies or is_optional_twin) and is_related and _agree(values, parameter.values):
                return parameter.code
        return None

    def _from_multiple(self, values: list[Any], setting: Setting, varies: bool) -> str | None:
        """A multiple or a part of a parameter."""
        if not _are_whole(values):
            return None
        for parameter in (each for each in self.all if _are_whole(each.values)):
            name, own, meanings = parameter.code, parameter.values, (setting.meaning, parameter.meaning)
            if meanings == ("padding", "kernel_size") and varies and _agree(values, [n // 2 for n in own]):
                return f"{name} // 2"
            if meanings == ("groups", "in_channels") and max(own) > 1 and _agree(values, own):
                return name
            is_layer_width = setting.meaning.endswith(("features", "channels")) and min(own) >= _LEAST_SURE_WIDTH
            if set(map(_sort_of, meanings)) == {"width"} and (varies or is_layer_width):
                for factor in _MULTIPLES if varies else _SURE_MULTIPLES:
                    if _agree(values, [factor * n for n in own]):
                        return f"{factor} * {name}"
                    if varies and _agree(values, [n / factor for n in own]):
                        return f"{name} // {factor}"
        return None

    def _from_heads(self, values: list[Any], setting: Setting, varies: bool) -> str | None:
        """The width of a head is that of the model over their number."""
        if setting.meaning not in ("size", "head_dim") or not _are_whole(values):
            return None
        heads = [name for name in self._offered if "head" in name and min(self._offered[name]) > 1]
        for count, (name, whole) in product(heads, self._offered.items()):
            if name != count and _agree(values, [n / m for n, m in zip(whole, self._offered[count], strict=True)]):
                width, number = self._users(name, Setting("size", 0)), self._users(count, Setting("num_heads", 0))
                return f"{width.code} // {number.code}"
        return None

    def _from_flag(self, values: list[Any], setting: Setting, varies: bool) -> str | None:
        """A padding that has one value where an optional line is there, and another where it is not."""
        if setting.meaning != "padding" or not varies or ... in values:
            return None
        for flag in (each for each in self.all if each.meaning == "flag"):
            by_case = dict(pairs := set(zip(flag.values, values, strict=True)))
            if len(pairs) == len(by_case) == 2:
                return f"{by_case[True]!r} if {flag.code} else {by_case[False]!r}"
        return None

    def _users(self, name: str, setting: Setting) -> Parameter:
        """The parameter for one of the user's, which is added when it is first needed."""
        values = self._offered[name]
        known = (each for each in self.all if each.values is values)
        return next(known, None) or self._added(name, values, Setting(setting.meaning, setting.value))

    def _added(self, name: str, values: list[Any], setting: Setting) -> Parameter:
        common = Counter(repr(value) for value in values if value is not ...).most_common(1)[0][0]
        usual = next(value for value in values if repr(value) == common)
        usual = setting.default if setting.default in values and ... not in values else usual
        is_optional = setting.default is not ... or ... in values
        default = setting.default if setting.meaning == "flag" else usual if is_optional else ...
        values[:] = [usual if value is ... else value for value in values]
        self.all.append(Parameter(self._names.add(identifier(name, "value")), values, setting.meaning, default))
        return self.all[-1]

    @property
    def in_order(self) -> list[Parameter]:
        """The user's own come in their order, and those with a default come last."""
        users = list(self._offered.values())
        turn = {
            each.name: next((n for n, values in enumerate(users) if values is each.values), -1) for each in self.all
        }
        return sorted(self.all, key=lambda each: (each.default is not ..., each.meaning == "flag", turn[each.name]))


def _agree(values: Sequence[Any], others: Sequence[Any]) -> bool:
    return all(
        a is ... or (a == b and isinstance(a, bool) == isinstance(b, bool)) for a, b in zip(values, others, strict=True)
    )


def _are_whole(values: Sequence[Any]) -> bool:
    return all(value is ... or type(value) is int for value in values)


def _sort_of(meaning: str) -> str:
    """Settings of one sort may be the same parameter, as one layer's outputs are the next one's inputs."""
    return meaning if meaning in _NO_WIDTHS else "width"


def _may_mean(name: str, setting: Setting) -> bool:
    """Whether a constant that equals one of the user's parameters is likely to be that parameter."""
    if setting.meaning in _NAME_PATTERNS:
        return bool(re.search(_NAME_PATTERNS[setting.meaning], name)) and not setting.is_default
    if isinstance(setting.value, float):
        return setting.value not in (0, 0.5, 1, 2)
    is_other_kind = bool(re.search("kernel|stride|dilation|depth$|layers|blocks", name))
    return not is_other_kind and setting.value > (1 if setting.meaning == "size" else 3)
