import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def build() -> nn.Module:
    """Stands for the port's own."""
    raise NotImplementedError


def truncated_normal_(weight: Tensor, scale: float, fan: str = "in") -> None:
    """Keras's he_normal and its kin: a variance of scale / fan, with no tails."""
    fans = {"in": weight[0].numel(), "out": weight[:, 0].numel()}
    std = math.sqrt(scale / fans.get(fan, sum(fans.values()) / 2)) / 0.87962566
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)


def open_forget_gate_(bias: Tensor) -> None:
    """Keras starts an LSTM's forget gate at one."""
    nn.init.ones_(nn.init.zeros_(bias).chunk(4)[1])


def grouped(parameters: Iterable[Tensor], groups: list[tuple[list[str], Any]]) -> list[dict[str, Any]]:
    """Parameters come without their names, so a model that holds no data lends them."""
    with torch.device("meta"):
        names = [name for name, _ in build().named_parameters()]
    rest = dict(zip(names, parameters, strict=True))
    own = [{"params": [*map(rest.pop, names)], **settings} for names, settings in groups]
    return [*own, {"params": [*rest.values()]}]
