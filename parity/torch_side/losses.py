"""Keras's losses in PyTorch: the form of each stock one, as code that is both printed and tried, and their labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parity.recording.data import Array
from parity.torch_side.arrays import to_tensor
from parity.torch_side.evaluate import run_code

_ALIASES = {"mse": "meansquarederror", "mae": "meanabsoluteerror", "kld": "kldivergence", "bce": "binarycrossentropy"}


@dataclass(frozen=True)
class UseLoss:
    """A fix: compute the loss by this expression of `output` and `target`."""

    code: str

    def value(self, output: Array, target: Array) -> float | None:
        """The loss in float64, or None if the code does not fit these shapes."""
        try:
            return float(run_code(self.code, output=to_tensor(output).double(), target=to_tensor(target).double()))
        except (RuntimeError, ValueError, IndexError):
            return None

    def __str__(self) -> str:
        return f"use {self.code}"


def equivalent(settings: Mapping[str, Any], *, logits: bool) -> UseLoss | None:
    """The form of a Keras loss, if it is a stock one. `logits` says that PyTorch leaves the softmax or sigmoid out."""
    name = settings["name"].lower().replace("_", "")
    # The settings come from a file and go into code, so each is made a number first.
    smoothing, delta = float(settings.get("label_smoothing", 0.0)), float(settings.get("delta", 1.0))
    ignored = "" if settings.get("ignore_class") is None else f", ignore_index={int(settings['ignore_class'])}"
    options = f", label_smoothing={smoothing}" if smoothing else ignored
    scores = "output" if logits else "output.log()"
    soft = f"(target * {1 - smoothing:g} + {smoothing / 2:g})" if smoothing else "target"
    code = {
        "meansquarederror": "F.mse_loss(output, target.view_as(output))",
        "meanabsoluteerror": "F.l1_loss(output, target.view_as(output))",
        "huber": f"F.huber_loss(output, target.view_as(output), delta={delta})",
        "sparsecategoricalcrossentropy": f"F.cross_entropy({scores}.flatten(0, -2), target.flatten().long(){options})",
        "categoricalcrossentropy": f"F.cross_entropy({scores}.flatten(0, -2), target.flatten(0, -2){options})",
        "binarycrossentropy": f"F.binary_cross_entropy{'_with_logits' * logits}(output, {soft}.view_as(output))",
        "kldivergence": f'F.kl_div({"output.log_softmax(-1)" if logits else scores}, target, reduction="batchmean")',
        "cosinesimilarity": "-F.cosine_similarity(output, target, dim=-1).mean()",
        "poisson": "F.poisson_nll_loss(output, target.view_as(output), log_input=False, eps=1e-7)",
    }.get(_ALIASES.get(name, name))
    if code and settings.get("reduction") == "sum":  # Keras averages over the last axis, and sums only what is left
        code += " * output[..., 0].numel()"
    return UseLoss(code) if code else None


def with_flat_labels(
    loss: Callable[..., Any], targets: Sequence[Array], outputs: Sequence[Array]
) -> Callable[..., Any]:
    """The loss, given classes of shape (n, 1) as integers of shape (n,). Only Keras takes both."""
    columns = {
        position
        for position, (target, output) in enumerate(zip(targets, outputs, strict=False))
        if target.shape == (*output.shape[:-1], 1) != output.shape and not (target % 1).any()
    }

    def flattening(output: Any, given: Any) -> Any:
        tensors = given if len(targets) > 1 else [given]
        flat = [tensor.squeeze(-1).long() if n in columns else tensor for n, tensor in enumerate(tensors)]
        return loss(output, flat if len(flat) > 1 else flat[0])

    return flattening if columns else loss
