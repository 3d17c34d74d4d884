"""Textbook results in both frameworks. None of this goes through the checker, so it is a third opinion."""

import itertools
import operator

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import models_keras.mlp
import models_keras.perceptron
import models_keras.xor
import models_torch.mlp
import models_torch.perceptron
import models_torch.xor
from parity import optim


class InKeras:
    twins = models_keras

    def stack(self, *widths):
        return keras.Sequential([keras.Input(widths[:1]), *map(keras.layers.Dense, widths[1:])])

    def set(self, model, weights):
        model.set_weights(weights)
        return model

    def get(self, model):
        return model.get_weights()

    def call(self, model, x):
        return model(np.asarray(x, "float32")).numpy()

    def cross_entropy_gradients(self, model, x, labels):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, labels, model(x))
        return [gradient.numpy() for gradient in tape.gradient(loss, model.weights)]

    def raise_score(self, model, x, amount):
        with tf.GradientTape() as tape:
            loss = -amount * model(np.asarray(x, "float32"))
        keras.optimizers.SGD(1.0).apply(tape.gradient(loss, model.weights), model.weights)

    def train_with_adam(self, model, x, labels, steps):
        model.compile("adam", model.loss)
        for _ in range(steps):
            model.train_on_batch(x, labels)


class InTorch:
    """Takes and gives weights in Keras's layout."""

    twins = models_torch

    def stack(self, *widths):
        return nn.Sequential(*map(nn.Linear, widths, widths[1:]))

    def set(self, model, weights):
        values = [torch.tensor(weight.T) for weight in weights]
        model.load_state_dict(dict(zip(model.state_dict(), values, strict=True)))
        return model

    def get(self, model):
        return [parameter.detach().numpy().T for parameter in model.parameters()]

    def call(self, model, x):
        return model(torch.tensor(x, dtype=torch.float32)).detach().numpy()

    def cross_entropy_gradients(self, model, x, labels):
        model.zero_grad()
        models_torch.mlp.loss()(model(torch.tensor(x)), torch.tensor(labels)).backward()
        return [parameter.grad.numpy().T for parameter in model.parameters()]

    def raise_score(self, model, x, amount):
        model.zero_grad()
        (-amount * model(torch.tensor(x, dtype=torch.float32))).sum().backward()
        optim.SGD(model.parameters(), 1.0).step()

    def train_with_adam(self, model, x, labels, steps):
        optimizer = optim.Adam(model.parameters())
        for _ in range(steps):
            self.cross_entropy_gradients(model, x, labels)
            optimizer.step()


@pytest.fixture(params=[InKeras(), InTorch()], ids=["keras", "torch"])
def side(request):
    return request.param


def random_weights(*widths):
    """Kernels and biases in turn. The biases are not zero, which would hide a missing one."""
    rng = np.random.default_rng(0)
    return [
        rng.normal(0, features**-0.5, shape).astype("float32")
        for features, units in itertools.pairwise(widths)
        for shape in [(features, units), (units,)]
    ]


def numpy_forward(weights, x):
    """The input of each of mlp's layers, and then its scores, in float64."""
    w1, b1, w2, b2, w3, b3 = weights
    x = x.astype("float64")
    h1 = np.maximum(x @ w1 + b1, 0)
    h2 = np.maximum(h1 @ w2 + b2, 0)
    return x, h1, h2, h2 @ w3 + b3


def numpy_backward(weights, x, labels):
    """The delta rule, for the mean cross-entropy of mlp's scores."""
    *layer_inputs, scores = numpy_forward(weights, x)
    probabilities = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    delta = (probabilities - np.eye(10)[labels]) / len(x)
    gradients = []
    for kernel, layer_input in zip(weights[-2::-2], layer_inputs[::-1], strict=True):
        gradients[:0] = [layer_input.T @ delta, delta.sum(axis=0)]
        delta = delta @ kernel.T * (layer_input > 0)
    return gradients


def assert_equal_to_rounding(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


def learn_by_the_perceptron_rule(side, truth, epochs):
    """(w1, w2, b) and whether the answer was wrong, at each step."""
    model = side.set(side.stack(2, 1), [np.zeros((2, 1), "float32"), np.zeros(1, "float32")])
    history = []
    for x in [(1, 1), (0, 0), (0, 1), (1, 0)] * epochs:
        error = truth(*x) - int(side.call(model, [x]).item() > 0)
        side.raise_score(model, [x], error)
        history.append((np.concatenate(side.get(model), axis=None).tolist(), error != 0))
    return history


def test_the_perceptron_rejects_one_case_and_approves_the_other(side):
    scores = side.call(side.twins.perceptron.build(), [[6, 3, 1], [6, 3, 0]])
    assert scores.ravel() == pytest.approx([-0.2, 1.3], abs=1e-6)


def test_xor_gives_its_truth_table(side):
    assert side.call(side.twins.xor.build(), [[0, 0], [0, 1], [1, 0], [1, 1]]).ravel().tolist() == [0, 1, 1, 0]


def test_mlp_agrees_with_a_numpy_forward_pass(side):
    weights, x = random_weights(784, 128, 64, 10), models_keras.mlp.inputs()
    model = side.set(side.twins.mlp.build(), weights)
    assert_equal_to_rounding(side.call(model, x), numpy_forward(weights, x)[-1])


def test_mlp_gradients_agree_with_the_delta_rule(side):
    weights, x, labels = random_weights(784, 128, 64, 10), models_keras.mlp.inputs(), models_keras.mlp.targets()
    gradients = side.cross_entropy_gradients(side.set(side.twins.mlp.build(), weights), x, labels)
    for actual, expected in zip(gradients, numpy_backward(weights, x, labels), strict=True):
        assert_equal_to_rounding(actual, expected)


def test_the_perceptron_rule_learns_and(side):
    weights, wrong = zip(*learn_by_the_perceptron_rule(side, operator.and_, epochs=10), strict=True)
    assert weights[4] == [2, 1, 0]
    assert weights[-1] == [2, 1, -2]
    assert not any(wrong[-4:])


def test_the_perceptron_rule_never_learns_xor(side):
    history = learn_by_the_perceptron_rule(side, operator.xor, epochs=6)
    # An epoch with mistakes ends on the weights it began with, so every later one repeats it.
    assert history[-4:] == history[-8:-4]
    assert any(wrong for _, wrong in history[-4:])


def test_a_network_without_activations_is_one_linear_layer(side):
    w1, b1, w2, b2, w3, b3 = weights = random_weights(7, 12, 9, 4)
    deep = side.set(side.stack(7, 12, 9, 4), weights)
    single = side.set(side.stack(7, 4), [w1 @ w2 @ w3, (b1 @ w2 + b2) @ w3 + b3])
    x = np.random.default_rng(1).normal(size=(16, 7))
    assert_equal_to_rounding(side.call(deep, x), side.call(single, x))


def test_mlp_memorises_eight_examples_in_300_adam_steps(side):
    x, labels = models_keras.mlp.inputs(), models_keras.mlp.targets()
    model = side.set(side.twins.mlp.build(), random_weights(784, 128, 64, 10))
    side.train_with_adam(model, x, labels, steps=300)
    odds = np.exp(side.call(model, x))
    assert (odds[np.arange(8), labels] / odds.sum(axis=1)).min() > 0.99
