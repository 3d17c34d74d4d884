"""One call of a stock layer, as its translator sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parity.recording.data import Array, Weight
from parity.translation.code import Code, Text, Unwritable
from parity.translation.lines import Layout, Member, Stored, Var

_STATISTICS = ("mean", "variance", "count")  # the roles that never train, and that PyTorch keeps in buffers


@dataclass
class Layer:
    kind: str
    config: dict[str, Any]
    x: Any  # its first argument
    kwargs: dict[str, Any]
    positions: dict[str, int]  # of its weights, by role
    weights: Sequence[Weight]  # all of the model's
    modules: dict[str, Member]  # those that its calls so far have made, by part
    name: str = ""
    is_attribute: bool = False
    is_fixed: bool = False  # its weights serve elsewhere too, so they cannot be fitted to this call
    has_one_size: bool = True  # all its calls have inputs of the same shape
    vocabulary: dict[str, Any] = field(default_factory=dict)
    mask: Var | None = None  # the one that the translator has made for the result

    def __getitem__(self, setting: str) -> Any:
        return self.config.get(setting)

    def function(self, setting: str) -> str:
        """The name of an activation among the settings."""
        value = self[setting]
        return Text((value.get("config", {}).get("name") if isinstance(value, dict) else value) or "linear")

    def shape(self, role: str) -> list[int]:
        return self.weights[self.positions[role]].shape

    def has(self, role: str) -> bool:
        return role in self.positions

    @property
    def is_frozen(self) -> bool:
        """Whether it has parameters, and none of them trains."""
        parameters = [self.weights[n] for role, n in self.positions.items() if role not in _STATISTICS]
        return bool(parameters) and not any(weight.trainable for weight in parameters)

    @property
    def mode(self) -> bool | None:
        """Whether it is told that it trains, or None if that is when the model does."""
        in_inference, in_training = self.kwargs.get("training", (False, True))
        return bool(in_training) if in_inference == in_training else None

    def stored(self, role: str, make: Callable[[Array], Array] = np.asarray) -> Stored | None:
        """A weight after `make` has rearranged it, or None if the layer has no weight in this role."""
        return Stored((self.positions[role],), make) if self.has(role) else None

    def moved(self, role: str, axes: Layout) -> Stored:
        """A weight with its axes in another order."""
        return Stored((self.positions[role],), lambda weight: weight.transpose(axes))

    def module(
        self, hint: str, constructor: str, stored: dict[str, Stored | None] | None = None, part: str = ""
    ) -> Member:
        """The module that stands for the layer, or for a part of it. Every call of the layer gets the same one."""
        held = {key: each for key, each in (stored or {}).items() if each}
        code = Code.of(f"{constructor}.requires_grad_(False)" if held and self.is_frozen else constructor)
        name = f"{self.name}_{part}" if self.name and part else self.name
        member = self.modules.setdefault(part, Member(""))
        if not member.hint:  # raw code that reads one of its weights may refer to the member already
            vars(member).update(hint=hint, name=name, is_attribute=self.is_attribute, constructor=code, stored=held)
        if member.constructor != code:
            if held:
                raise Unwritable("whose calls need different modules")
            return Member(hint, constructor=code)
        return member

    def random_module(self, hint: str, constructor: str) -> Member:
        """A module that acts in training, and in inference too where the layer is told that it trains."""
        return self.module(hint, f"AlwaysTraining({constructor})" if self.mode else constructor)

    def parameter(self, role: str, initial: str) -> Member:
        """One of the layer's weights as a bare parameter."""
        constructor = Code.of(f"nn.Parameter({initial}{', requires_grad=False' * self.is_frozen})")
        name = f"{self.name}_{role}" if self.name else ""
        stored = {"": Stored((self.positions[role],))}
        return self.modules.setdefault(role, Member(role, name, self.is_attribute, constructor, "parameter", stored))

    def wrapped(self, setting: str, *, is_backward: bool = False) -> "Layer":
        """The layer that this one holds under a setting, with the weights of one direction."""
        held = self[setting]
        roles = (role for role in self.positions if role.startswith("backward_") == is_backward)
        positions = {role.removeprefix("backward_"): self.positions[role] for role in roles}
        return replace(self, kind=held["class_name"], config=dict(held["config"]), positions=positions)
