"""Choose the parameters of a class, from the values that each setting has in its instances.

A setting that is the same in all of them stays a constant, unless the user's class has a parameter for it.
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

# For the meanings that are no width, what the user's name for such a setting may look like.
_SPECIAL = {
    "kernel_size": "kernel|patch|size|^k",
    "stride": "stride|patch",
    "dilation": "dilation|rate",
    "num_heads": "head",
    "dropout": "drop|rate",
    "eps": "eps",
    "groups": "group",
    **dict.fromkeys(("padding", "output_padding", "start_dim", "dim", "momentum", "masks", "key"), "(?!)"),
}
_MULTIPLES = (2, 3, 4, 6, 8)


@dataclass
class Parameter:
    name: str
    values: list[Any]  # by instance
    meaning: str
    default: Any = ...

    def argument(self, instance: int) -> str:
        """What one instance passes for it. It is a setting in turn, of the class that holds that instance."""
        meaning = self.name if self.meaning == "flag" else self.meaning
        setting = Setting(meaning, self.values[instance], self.default)
        return f"{setting}" if self.default is ... else f"{self.name}={setting}"


class Parameters:
    def __init__(
        self, configs: Sequence[dict[str, Any]], attributes: set[str], taken: set[str], outputs: list[Any]
    ) -> None:
        """`outputs` is the width of the last layer in each instance."""
        self._outputs = outputs
        self.all: list[Parameter] = []
        self._names = Namespace(LOCALS | ATTRIBUTES | attributes | taken)
        numbers = (name for name in configs[0] if all(type(config.get(name)) in (int, float) for config in configs))
        self._offered = {name: [config[name] for config in configs] for name in numbers}

    def code_for(self, column: Column) -> str | None:
        """An expression of the parameters, each in braces, or None for a constant."""
        setting = next(each for each in column if each)
        values = [each.value if each else ... for each in column]
        varies = any(value is not ... and value != setting.value for value in values)
        for name, offered in self._offered.items():
            if _agree(values, offered) and (varies or _may_mean(name, setting)):
                return f"{{{self._users(name, setting).name}}}"
            if (
                isinstance(setting.value, float)
                and _agree(values, [1 - n for n in offered])
                and setting.meaning == "value"
                and 0.5 not in values
                and 0 < setting.value < 1
            ):
                return f"(1 - {{{self._users(name, setting).name}}})"
        for parameter in self.all:
            is_related = _family(parameter.meaning) == _family(setting.meaning)
            is_optional_twin = ... in values and parameter.meaning == setting.meaning
            if (
                (varies or is_optional_twin)
                and _agree(values, parameter.values)
                and (is_related or len(set(map(repr, values))) > 2)
            ):
                return f"{{{parameter.name}}}"
        if (derived := self._derived(values, setting, varies)) or not varies:
            return derived
        for flag in (
            each for each in self.all if each.meaning == "flag" and setting.meaning == "padding" and ... not in values
        ):
            cases = [
                {value for value, is_on in zip(values, flag.values, strict=True) if is_on == case}
                for case in (True, False)
            ]
            if list(map(len, cases)) == [1, 1]:
                return f"{cases[0].pop()!r} if {{{flag.name}}} else {cases[1].pop()!r}"
        is_inner = setting.meaning.startswith("out_") and not _agree(values, self._outputs or values)
        name = setting.meaning.replace("out_", "hidden_") if is_inner else setting.meaning
        return f"{{{self._added(name, values, setting).name}}}"

    def flag_for(self, name: str, presence: list[bool]) -> str:
        flag = next((each for each in self.all if each.meaning == "flag" and each.values == presence), None)
        return f"{{{(flag or self._added(name, list(presence), Setting('flag', True, False))).name}}}"

    def _derived(self, values: list[Any], setting: Setting, varies: bool) -> str | None:
        if not all(value is ... or type(value) is int for value in values):
            return None
        for parameter in (each for each in self.all if all(type(value) is int for value in each.values)):
            name, own = f"{{{parameter.name}}}", parameter.values
            if (
                varies
                and (setting.meaning, parameter.meaning) == ("padding", "kernel_size")
                and _agree(values, [n // 2 for n in own])
            ):
                return f"{name} // 2"
            is_depthwise = (setting.meaning, parameter.meaning) == ("groups", "in_channels") and max(own) > 1
            if is_depthwise and _agree(values, own):
                return name
            is_layer_width = setting.meaning.endswith(("features", "channels")) and min(own) >= 8
            if _family(setting.meaning) == _family(parameter.meaning) == "width" and (varies or is_layer_width):
                for factor in _MULTIPLES if varies else _MULTIPLES[:3]:
                    if _agree(values, [factor * n for n in own]):
                        return f"{factor} * {name}"
                    if varies and _agree(values, [n / factor for n in own]):
                        return f"{name} // {factor}"
        return self._quotient(values) if setting.meaning in ("size", "head_dim") else None

    def _quotient(self, values: list[Any]) -> str | None:
        """The width of a head is that of the model over their number."""
        heads = [name for name in self._offered if "head" in name and min(self._offered[name]) > 1]
        for count, (name, whole) in product(heads, self._offered.items()):
            if name != count and _agree(values, [n / m for n, m in zip(whole, self._offered[count], strict=True)]):
                width, number = self._users(name, Setting("size", 0)), self._users(count, Setting("num_heads", 0))
                return f"{{{width.name}}} // {{{number.name}}}"
        return None

    def _users(self, name: str, setting: Setting) -> Parameter:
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


def _family(meaning: str) -> str:
    return (
        "width"
        if meaning == "groups" or (meaning not in _SPECIAL and meaning not in ("value", "flag", "scale", "bias"))
        else meaning
    )


def _may_mean(name: str, setting: Setting) -> bool:
    """Whether a constant that equals one of the user's parameters is likely to be that parameter."""
    if setting.meaning in _SPECIAL:
        return bool(re.search(_SPECIAL[setting.meaning], name)) and not setting.is_default
    if isinstance(setting.value, float):
        return setting.value not in (0, 0.5, 1, 2)
    is_other_kind = bool(re.search("kernel|stride|dilation|depth$|layers|blocks", name))
    return not is_other_kind and setting.value > (1 if setting.meaning == "size" else 3)
