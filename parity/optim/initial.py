"""Draw a module's weights as Keras's layers do by default."""

from typing import TypeVar

import torch
from torch import nn

Module = TypeVar("Module", bound=nn.Module)


@torch.no_grad()
def initialize(model: Module) -> Module:
    """Give the stock layers Keras's default initial weights, in place. Norms start alike already.

    Kernels are Glorot uniform, recurrent kernels orthogonal, and embeddings uniform within 0.05. Biases and PReLU
    slopes are zero, but an LSTM's forget gate starts at 1.
    """
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                nn.init.uniform_(weight, -0.05, 0.05)
            elif isinstance(module, nn.PReLU):
                weight.zero_()
            elif isinstance(module, nn.Linear | nn.modules.conv._ConvNd | nn.RNNBase | nn.RNNCellBase):
                _draw(name, weight)
                if isinstance(module, nn.LSTM | nn.LSTMCell) and name.startswith("bias_ih"):
                    weight.chunk(4)[1].fill_(1)
            elif isinstance(module, nn.MultiheadAttention):
                for part in weight.chunk(3 if name == "in_proj_weight" else 1):
                    _draw(name, part)
    return model


def _draw(name: str, weight: torch.Tensor) -> None:
    if "bias" in name:
        weight.zero_()
    elif name.startswith("weight_hh"):
        nn.init.orthogonal_(weight)
    else:
        nn.init.xavier_uniform_(weight)
