"""A classifier for tables, with batch norm, dropout, an L2 penalty and He initialisation."""

from torch import nn

from parity.optim import Adam


def he_linear(features, width, bias):
    linear = nn.Linear(features, width, bias=bias)
    nn.init.kaiming_normal_(linear.weight)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


def block(features, width):
    # Keras's momentum of 0.99 is the weight of the old value; PyTorch's is the weight of the new one.
    norm = nn.BatchNorm1d(width, eps=1e-3, momentum=0.01)
    return nn.Sequential(he_linear(features, width, bias=False), norm, nn.ReLU(), nn.Dropout(0.2))


def build():
    return nn.Sequential(block(14, 32), block(32, 16), he_linear(16, 3, bias=True))


def loss():
    return nn.CrossEntropyLoss()


def optimizer(parameters):
    parameters = list(parameters)
    kernels = [parameter for parameter in parameters if parameter.ndim == 2]
    others = [parameter for parameter in parameters if parameter.ndim != 2]
    return Adam([{"params": kernels, "l2": 1e-3}, {"params": others}])
