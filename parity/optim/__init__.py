"""PyTorch optimizers that take the same steps as Keras's.

No setting makes `torch.optim.Adam`, `RMSprop` or `Adamax` equal to Keras's, because epsilon enters their
formulas elsewhere, and `torch.optim.SGD` with momentum parts from it when the rate changes. These have
Keras's formulas, argument names and defaults; only `learning_rate` is called `lr`, as schedulers expect.

>>> import torch
>>> weight = torch.nn.Parameter(torch.ones(1))
>>> optimizer = SGD([weight], lr=lambda step: 0.5 / (step + 1))
>>> weight.sum().backward()
>>> optimizer.step()
>>> weight.item(), optimizer.param_groups[0]["lr"]
(0.5, 0.25)
"""

from parity.optim.constraints import MaxNorm, MinMaxNorm, NonNeg, UnitNorm
from parity.optim.formulas import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Nadam, RMSprop
from parity.optim.initial import initialize

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "MaxNorm",
    "MinMaxNorm",
    "Nadam",
    "NonNeg",
    "RMSprop",
    "UnitNorm",
    "initialize",
]
