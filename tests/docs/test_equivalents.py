"""Each row of the migration guide's tables is a pair, read from the page and checked."""

import keras
import numpy as np
import pytest
import torch
from torch import nn

import parity
from tests.docs import pages, snippets
from tests.docs.pages import code

# Notes about a difference that this check happens not to reach.
LATENT = {"dropout-rate", "norm-momentum", "optimizer-epsilon"}


def each_row(*header, named_by=1):
    rows = pages.rows("docs/migration-guide.md", *header)
    return pytest.mark.parametrize("row", rows, ids=lambda row: row[named_by].strip("`"))


def value(cell, *modules, **variables):
    """A cell's first piece of code, with these modules' names at hand."""
    names = {name: item for module in modules for name, item in vars(module).items()}
    return eval(code(cell)[0], names | snippets.run() | variables)


class Port(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.m = value(cell)
        self.compute = eval(f"lambda m, x: {(code(cell)[1:] or ['m(x)'])[0]}", snippets.run())

    def forward(self, x):
        return self.compute(self.m, x)


def keras_model(shape_cell, cell):
    x = keras.Input(value(shape_cell), dtype="int32" if "ids" in shape_cell else "float32")
    result = value(cell, keras.layers, x=x)
    return keras.Model(x, result(x) if isinstance(result, keras.Layer) else result)


def assert_equivalent(*models, **options):
    report = parity.assert_parity(*models, **options)
    assert not {note.rule for note in report.notes} & LATENT, str(report)


@each_row("Input", "Keras", "PyTorch", "Mind")
def test_layers(row):
    model, port = keras_model(*row[:2]), Port(row[2])
    if not model.weights:  # a check needs some
        *positions, width = shape = value(row[0])
        first = keras.layers.Conv2D(width, 1) if positions else keras.layers.Dense(width)
        model = keras.Sequential([keras.Input(shape), first, model])
        port = nn.Sequential(nn.Conv2d(width, width, 1) if positions else nn.Linear(width, width), port)
    assert_equivalent(model, port)


@each_row("Input", "Keras", "PyTorch", "State")
def test_weights(row):
    model, port, random = keras_model(*row[:2]), Port(row[2]), np.random.default_rng(0)
    model.set_weights([random.uniform(0.01, 0.2, weight.shape) for weight in model.weights])
    state = value(row[3], w=model.get_weights())
    port.load_state_dict(dict(zip(port.state_dict(), map(torch.tensor, state), strict=True)))
    assert_equivalent(model, port, weights="own")


@each_row("Targets", "Keras head", "Keras loss", "PyTorch loss", named_by=2)
def test_heads_and_losses(row):
    head, random = value(row[1], keras.layers), np.random.default_rng(0)
    model = keras.Sequential([keras.Input((4,)), head])
    model.compile(keras.optimizers.SGD(0.1), value(row[2], keras.losses))
    targets = {
        "0 or 1": random.integers(0, 2, (16, head.units)).astype("float32"),
        "class ids": random.integers(0, head.units, 16),
        "distributions": random.dirichlet(np.ones(head.units), 16),
        "numbers": random.normal(size=(16, head.units)),
    }
    assert_equivalent(
        model,
        nn.Linear(4, head.units),
        torch_logits=head.activation is not keras.activations.linear,
        targets=targets[row[0]],
        torch_loss=eval(f"lambda output, target: {code(row[3])[0]}", snippets.run()),
        torch_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    )


@each_row("Keras", "PyTorch", "Default for", named_by=0)
def test_initialisers(row):
    fan_in, fan_out, quantiles = 300, 500, [0.001, 0.01, 0.1, 0.3, 0.7, 0.9, 0.99, 0.999]
    ours = np.asarray(value(row[0], keras.initializers)((fan_in, fan_out)))
    theirs = value(row[1], w=torch.empty(fan_out, fan_in), fan_in=fan_in)
    np.testing.assert_allclose(np.quantile(theirs, quantiles), np.quantile(ours, quantiles), rtol=0.04)


@each_row("Keras", "PyTorch", "Mind", named_by=0)
def test_optimizers(row):
    optimizer = value(row[0], keras.optimizers, keras.optimizers.schedules)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    model.compile(optimizer, "mse")
    factory = eval(f"lambda p: {code(row[1])[0]}", snippets.run())
    assert_equivalent(
        model, nn.Linear(4, 3), targets=np.ones((16, 3)), torch_loss=nn.MSELoss(), torch_optimizer=factory
    )


@each_row("Task", "Keras", "PyTorch", named_by=0)
def test_training_loops(row):
    snippets.seed()
    x, y = np.random.default_rng(0).normal(size=(8, 4)).astype("float32"), np.arange(8) % 3
    # The batch norm makes the two modes differ.
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.BatchNormalization()])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, eps=1e-3, momentum=0.01))
    parity.copy_weights(model, net)
    with torch.no_grad():
        theirs = value(row[2], net=net, x=torch.tensor(x), y=torch.tensor(y))
    np.testing.assert_allclose(theirs, value(row[1], model=model, x=x, y=y), atol=1e-5)
