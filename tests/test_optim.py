"""parity.optim against the real Keras optimizers."""

import copy
import io
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from parity import optim

STEPS = 20
SHAPES = [(5, 3), (3,)]
ROUNDING = 2e-6  # of the distance moved: twenty steps of float32 arithmetic, done in another order


def draw(scale):
    """Starting weights and each step's gradients. The weights are small, so that their rounding hides no update."""
    rng = np.random.default_rng(0)
    arrays = [[rng.normal(0, scale, shape).astype("float32") for shape in SHAPES] for _ in range(STEPS + 1)]
    return [array / 100 for array in arrays[0]], arrays[1:]


def keras_movement(optimizer, scale, kernel_regularizer=None):
    start, steps = draw(scale)
    weights = [keras.Variable(array) for array in start]
    for gradients in steps:
        gradients = [tf.constant(gradient) for gradient in gradients]
        if kernel_regularizer:
            with tf.GradientTape() as tape:
                penalty = kernel_regularizer(weights[0])
            gradients[0] += tape.gradient(penalty, weights[0])
        optimizer.apply(gradients, weights)
    return np.concatenate([(weight.numpy() - first).ravel() for weight, first in zip(weights, start, strict=True)])


def torch_movement(make_optimizer, scale, make_scheduler=None):
    start, steps = draw(scale)
    weights = [torch.tensor(array, requires_grad=True) for array in start]
    optimizer = make_optimizer(weights)
    scheduler = make_scheduler(optimizer) if make_scheduler else None
    for gradients in steps:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = torch.tensor(gradient)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return np.concatenate([(w.detach().numpy() - first).ravel() for w, first in zip(weights, start, strict=True)])


def gap(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


def descend(optimizer, steps):
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()
    return weight.tolist()


@pytest.fixture
def weight():
    return torch.tensor([1.0, -2.0], requires_grad=True)


@pytest.mark.parametrize("scale", [1, 1e-3, 1e-6])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.5}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"beta_1": 0.8, "beta_2": 0.5, "epsilon": 1e-4, "amsgrad": True}),
        ("AdamW", {}),
        ("Adamax", {}),
        ("Adamax", {"beta_1": 0.8, "beta_2": 0.5, "epsilon": 1e-4}),
        ("Adagrad", {}),
        ("Adadelta", {}),
        ("Nadam", {}),
        ("Adam", {"gradient_accumulation_steps": 3, "clipnorm": 1e-6}),
        ("SGD", {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": 6}),
        ("SGD", {"use_ema": True, "ema_overwrite_frequency": 3, "gradient_accumulation_steps": 2}),
        ("RMSprop", {}),
        ("RMSprop", {"rho": 0.8, "momentum": 0.9, "epsilon": 1e-9, "centered": True}),
    ],
    ids=str,
)
def test_takes_the_steps_that_keras_takes(name, settings, scale):
    expected = keras_movement(getattr(keras.optimizers, name)(**settings), scale)
    assert gap(torch_movement(lambda weights: getattr(optim, name)(weights, **settings), scale), expected) < ROUNDING


@pytest.mark.parametrize(
    ("name", "settings"), [("Adam", {}), ("Adamax", {"lr": 1e-3}), ("RMSprop", {"lr": 1e-3, "alpha": 0.9})]
)
def test_the_stock_optimizer_with_the_same_numbers_does_not(name, settings):
    expected = keras_movement(getattr(keras.optimizers, name)(), 1e-6)
    stock = torch_movement(lambda weights: getattr(torch.optim, name)(weights, eps=1e-7, **settings), 1e-6)
    assert gap(stock, expected) > 10 * ROUNDING


@pytest.mark.parametrize("name", ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Nadam", "RMSprop"])
def test_defaults_are_those_of_keras(name, weight):
    defaults = getattr(optim, name)([weight]).defaults
    config = getattr(keras.optimizers, name)().get_config()
    expected = config | {"lr": config["learning_rate"], "l1": 0, "l2": 0, "packed": 1, "constraint": None}
    expected |= {"clip_together": False, "ema_from_start": False, "legacy": False}
    assert defaults == pytest.approx({setting: expected[setting] for setting in defaults})


@pytest.mark.parametrize("clip", [{}, {"clipnorm": 2.0}, {"global_clipnorm": 4.0}, {"clipvalue": 0.5}], ids=str)
def test_a_groups_penalty_is_added_before_clipping(clip):
    expected = keras_movement(keras.optimizers.SGD(0.1, **clip), 1, keras.regularizers.L1L2(0.2, 0.5))

    def make_optimizer(weights):
        return optim.SGD([{"params": weights[:1], "l1": 0.2, "l2": 0.5}, {"params": weights[1:]}], 0.1, **clip)

    assert gap(torch_movement(make_optimizer, 1), expected) < ROUNDING


@pytest.mark.parametrize("name", ["SGD", "RMSprop"])
def test_a_function_and_a_scheduler_both_follow_a_keras_schedule(name):
    settings = {"momentum": 0.9, "weight_decay": 0.5}
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, decay_steps=4, decay_rate=0.5, staircase=True)
    expected = keras_movement(getattr(keras.optimizers, name)(schedule, **settings), 1)
    make = getattr(optim, name)

    by_function = torch_movement(lambda weights: make(weights, lambda step: 0.1 * 0.5 ** (step // 4), **settings), 1)
    by_scheduler = torch_movement(
        lambda weights: make(weights, 0.1, **settings),
        1,
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.5),
    )

    assert gap(by_function, expected) < ROUNDING
    assert gap(by_scheduler, expected) < ROUNDING


def test_a_copy_and_a_checkpoint_both_carry_on_where_it_stopped(weight):
    def schedule(step):
        return 0.1 / (step + 1)

    optimizer = optim.Adam([weight], schedule)
    descend(optimizer, 3)
    copied = copy.deepcopy(optimizer)
    torch.save(optimizer.state_dict(), checkpoint := io.BytesIO())
    resumed = optim.Adam([weight.detach().clone().requires_grad_()], schedule)
    resumed.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True))

    assert descend(optimizer, 3) == descend(copied, 3) == descend(resumed, 3)


def test_a_penalty_reaches_an_unused_weight_but_not_a_frozen_one(weight):
    frozen = torch.ones(2)
    optim.SGD([weight, frozen], lr=0.5, l2=0.5).step()
    assert (weight.tolist(), frozen.tolist()) == ([0.5, -1.0], [1.0, 1.0])


def test_step_runs_a_closure_and_leaves_its_gradient_alone(weight):
    def closure():
        loss = weight.square().sum()
        loss.backward()
        return loss

    assert optim.SGD([weight], lr=1.0, clipvalue=0.5, l2=1.0).step(closure).item() == 5
    assert (weight.tolist(), weight.grad.tolist()) == ([0.5, -1.5], [2.0, -4.0])


def test_a_sparse_gradient_is_summed_over_repeated_ids():
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    table(torch.tensor([2, 0, 2])).sum().backward()
    optim.SGD(table.parameters(), lr=1.0, momentum=0.9).step()
    assert table.weight.ravel().tolist() == [-1, 0, -2]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"eps": 1e-7}, TypeError, "no argument 'eps'; it takes lr, beta_1, beta_2, epsilon"),
        ({"gradient_accumulation_steps": 0.5}, ValueError, "a whole number of steps"),
        ({"constraint": "max_norm"}, TypeError, "must be a function"),
        ({"lr": -1.0}, ValueError, "lr must be between 0"),
        ({"beta_1": 9}, ValueError, "beta_1 must be between 0 and 1, not 9"),
        ({"epsilon": float("nan")}, ValueError, "epsilon must be between 0"),
        ({"clipnorm": 1.0, "clipvalue": 1.0}, ValueError, "clipnorm and clipvalue are set"),
    ],
)
def test_bad_settings_are_refused(settings, error, message, weight):
    with pytest.raises(error, match=message):
        optim.Adam([weight], **settings)


def test_an_unknown_setting_in_a_group_is_refused(weight):
    with pytest.raises(TypeError, match="no argument 'betas'"):
        optim.Adam([{"params": [weight], "betas": (0.5, 0.9)}])


def test_a_checkpoint_without_the_newer_settings_loads(weight):
    optimizer = optim.SGD([weight])
    state = optimizer.state_dict()
    del state["param_groups"][0]["use_ema"]
    optimizer.load_state_dict(state)
    assert descend(optimizer, 1) == pytest.approx([0.98, -1.96])


def test_training_does_not_import_the_compiler():
    script = (
        "import sys, torch, parity.optim\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "optimizer = parity.optim.Adam([weight])\n"
        "optimizer.zero_grad(); weight.sum().backward(); optimizer.step()\n"
        "print('torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
