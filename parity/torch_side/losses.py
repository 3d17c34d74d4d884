"""The exact PyTorch form of each stock Keras loss, as code to paste and as a function to try."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from parity.recording.data import Array
from parity.torch_side.arrays import to_tensor

_ALIASES = {"mse": "meansquarederror", "mae": "meanabsoluteerror", "kld": "kldivergence", "bce": "binarycrossentropy"}


@dataclass(frozen=True)
class Equivalent:
    code: str
    function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def value(self, output: Array, target: Array) -> float | None:
        try:
            return float(self.function(to_tensor(output).double(), to_tensor(target).double()))
        except (RuntimeError, ValueError, IndexError):  # this form does not fit these shapes
            return None


def equivalent(settings: Mapping[str, Any], *, logits: bool) -> Equivalent | None:
    """`logits`: whether PyTorch's output is before the softmax or sigmoid. Classes are on the last axis."""
    name = settings["name"].lower().replace("_", "")
    smoothing, delta, ignored = (
        settings.get("label_smoothing", 0.0),
        settings.get("delta", 1.0),
        settings.get("ignore_class"),
    )
    scores, prepare = ("output", lambda y: y) if logits else ("output.log()", torch.log)
    extra = {"label_smoothing": smoothing} if smoothing else {} if ignored is None else {"ignore_index": ignored}
    options = "".join(f", {key}={value}" for key, value in extra.items())
    soft = f"target * {1 - smoothing:g} + {smoothing / 2:g}" if smoothing else "target"
    binary = F.binary_cross_entropy_with_logits if logits else F.binary_cross_entropy
    forms = {
        "meansquarederror": Equivalent(
            "F.mse_loss(output, target.view_as(output))", lambda y, t: F.mse_loss(y, t.view_as(y))
        ),
        "meanabsoluteerror": Equivalent(
            "F.l1_loss(output, target.view_as(output))", lambda y, t: F.l1_loss(y, t.view_as(y))
        ),
        "huber": Equivalent(
            f"F.huber_loss(output, target.view_as(output), delta={delta})",
            lambda y, t: F.huber_loss(y, t.view_as(y), delta=delta),
        ),
        "sparsecategoricalcrossentropy": Equivalent(
            f"F.cross_entropy({scores}.flatten(0, -2), target.flatten(){options})",
            lambda y, t: F.cross_entropy(prepare(y).flatten(0, -2), t.flatten().long(), **extra),
        ),
        "categoricalcrossentropy": Equivalent(
            f"F.cross_entropy({scores}.flatten(0, -2), target.flatten(0, -2){options})",
            lambda y, t: F.cross_entropy(prepare(y).flatten(0, -2), t.flatten(0, -2), **extra),
        ),
        "binarycrossentropy": Equivalent(
            f"F.{binary.__name__}(output, ({soft}).view_as(output))",
            lambda y, t: binary(y, (t * (1 - smoothing) + smoothing / 2).view_as(y)),
        ),
        "kldivergence": Equivalent(
            f'F.kl_div({"output.log_softmax(-1)" if logits else scores}, target, reduction="batchmean")',
            lambda y, t: F.kl_div(prepare(y).log_softmax(-1), t, reduction="batchmean"),
        ),
        "cosinesimilarity": Equivalent(
            "-F.cosine_similarity(output, target, dim=-1).mean()",
            lambda y, t: -F.cosine_similarity(y, t, dim=-1).mean(),
        ),
        "poisson": Equivalent(
            "F.poisson_nll_loss(output, target, log_input=False, eps=1e-7)",
            lambda y, t: F.poisson_nll_loss(y, t.view_as(y), log_input=False, eps=1e-7),
        ),
    }
    form = forms.get(_ALIASES.get(name, name))
    if form and settings.get("reduction") == "sum":
        # Keras averages over the last axis first, and sums only what is left.
        return Equivalent(f"{form.code} * output[..., 0].numel()", lambda y, t: form.function(y, t) * y[..., 0].numel())
    return form
