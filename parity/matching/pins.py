"""The user's `mapping`, which pins Keras layers to PyTorch modules. A name also stands for all that is inside it."""

from collections.abc import Mapping

from parity.errors import CannotCheck
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.torch_side.model import TorchModel


def require_known(pins: Mapping[str, str], probe: SteppedPass, model: TorchModel) -> None:
    modules = {name for name, _ in model.module.named_modules()} | set(model.tensors)
    for layer, module in pins.items():
        if not any(_is_in_layer(step, layer) for step in probe.steps):
            raise CannotCheck(f"mapping names the Keras layer {layer!r}, which the model never calls")
        if module not in modules:
            raise CannotCheck(f"mapping names the PyTorch module {module!r}, which the model does not have")


def pinned_modules(pins: Mapping[str, str], step: Step) -> list[str]:
    return [module for layer, module in pins.items() if _is_in_layer(step, layer)]


def allow(pins: Mapping[str, str], step: Step, names: list[str]) -> bool:
    """Whether a step may have the site that goes by these names. A pinned module is kept for its own layer."""

    def is_within(module: str) -> bool:
        return any(f"{name}.".startswith(f"{module}.") for name in names)

    pinned = pinned_modules(pins, step)
    return all(map(is_within, pinned)) if pinned else not any(map(is_within, pins.values()))


def _is_in_layer(step: Step, layer: str) -> bool:
    return f"{step.layer}/".startswith(f"{layer}/")
