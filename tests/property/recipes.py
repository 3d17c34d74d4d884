"""Random ways to train a small model: a loss, an optimizer and a schedule, each written in both frameworks.

A recipe is a dict of settings. The port of a recipe with one setting changed is the wrong port.
"""

import math
from dataclasses import dataclass

import keras
import numpy as np
import torch
import torch.nn.functional as F
from keras.optimizers import schedules
from torch import nn
from torch.optim import lr_scheduler

from parity import optim

OPTIMIZERS = ("SGD", "Adam", "AdamW", "Adamax", "RMSprop", "Adagrad", "Adadelta", "Nadam")
SCHEDULES = ("staircase", "smooth", "piecewise", "cosine", "warm cosine", "linear")
CLASS_LOSSES = ("logits", "softmax", "smoothed", "ignoring")
CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")
FEATURES, HIDDEN = 4, 5


def draw(rng):
    def sometimes(*values, share=0.2):
        return rng.choice(values) if rng.random() < share else None

    name = rng.choice((*OPTIMIZERS, "SGD", "SGD", "Adam"))
    loss = rng.choice(("mse", "mae", "huber", "binary", *CLASS_LOSSES))
    return {
        "loss": loss,
        "outputs": rng.choice((3, 7, 30)) if loss in CLASS_LOSSES else rng.choice((1, 3)),
        "delta": rng.choice((4.0, 10.0, 50.0)),
        "ignored": None,
        "optimizer": name,
        "rate": rng.choice((2e-5, 1e-3, 0.05)),
        "momentum": sometimes(0.5, 0.9, share=0.5 * (name in ("SGD", "RMSprop"))),
        "amsgrad": sometimes(True, share=0.3 * (name in ("Adam", "AdamW"))),
        "epsilon": None if name == "SGD" else rng.choice((1e-7, 1e-7, 1e-6)),
        "schedule": sometimes(*SCHEDULES, share=0.35),
        "length": rng.choice((40, 700, 3000, 20_000)),
        "factor": rng.choice((0.1, 0.5, 0.9)),
        "decay": sometimes(1e-3, 0.01, share=1 if name == "AdamW" else 0.2),
        "spares_biases": sometimes(True, share=0.5),
        "l2": sometimes(1e-5, 1e-3),
        "max_norm": sometimes(3.0, 20.0),
        "clip": sometimes(*CLIPS),
        "limit": rng.choice((1.0, 500.0)),
        "ema": sometimes(0.9, 0.99, share=0.1),
        "overwrite": sometimes(7, 12, share=0.5),
        "accumulation": sometimes(2, 6, share=0.1),
        "prefers_stock": rng.random() < 0.6,
    }


def data(recipe, seed):
    rng, rows, width = np.random.default_rng(seed), 8, recipe["outputs"]
    inputs = rng.normal(size=(rows, FEATURES)).astype("float32")
    if recipe["loss"] in CLASS_LOSSES:
        classes = rng.integers(0, 2, rows)  # so that the batch lacks most of them
        return inputs, np.eye(width, dtype="float32")[classes] if recipe["loss"] == "smoothed" else classes
    numbers = rng.uniform(-0.3, 0.3, (rows, width))
    return inputs, (numbers > 0 if recipe["loss"] == "binary" else numbers).astype("float32")


def keras_model(recipe):
    constraint = recipe["max_norm"] and keras.constraints.MaxNorm(recipe["max_norm"])
    penalty = recipe["l2"] and keras.regularizers.L2(recipe["l2"])
    hidden = keras.layers.Dense(HIDDEN, "tanh", kernel_constraint=constraint, kernel_regularizer=penalty)
    head = keras.layers.Dense(recipe["outputs"], {"softmax": "softmax", "binary": "sigmoid"}.get(recipe["loss"]))
    model = keras.Sequential([keras.Input((FEATURES,)), hidden, head])
    optimizer = getattr(keras.optimizers, recipe["optimizer"])(_keras_rate(recipe), **_settings(recipe))
    if recipe["spares_biases"]:
        optimizer.exclude_from_weight_decay(var_names=["bias"])
    losses = keras.losses
    loss = {
        "huber": losses.Huber(recipe["delta"]),
        "binary": "binary_crossentropy",
        "logits": losses.SparseCategoricalCrossentropy(from_logits=True),
        "softmax": "sparse_categorical_crossentropy",
        "smoothed": losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1),
        "ignoring": losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=recipe["outputs"] - 1),
    }
    model.compile(optimizer, loss.get(recipe["loss"], recipe["loss"]))
    return model


def _settings(recipe):
    """Those that have the same names in Keras and in `parity.optim`."""
    settings = {key: recipe[key] for key in ("momentum", "amsgrad", "epsilon") if recipe[key]}
    settings["gradient_accumulation_steps"] = recipe["accumulation"]
    settings["weight_decay"] = recipe["decay"]
    if recipe["clip"]:
        settings[recipe["clip"]] = recipe["limit"]
    if recipe["ema"]:
        settings |= {"use_ema": True, "ema_momentum": recipe["ema"], "ema_overwrite_frequency": recipe["overwrite"]}
    return settings


def _keras_rate(recipe):
    rate, length, factor = recipe["rate"], recipe["length"], recipe["factor"]
    return {
        None: rate,
        "staircase": schedules.ExponentialDecay(rate, length, factor, staircase=True),
        "smooth": schedules.ExponentialDecay(rate, length, factor),
        "piecewise": schedules.PiecewiseConstantDecay([length, 2 * length], [rate, rate * factor, rate * factor**2]),
        "cosine": schedules.CosineDecay(rate, length),
        "warm cosine": schedules.CosineDecay(0.0, length, warmup_target=rate, warmup_steps=20),
        "linear": schedules.PolynomialDecay(rate, length, rate * factor),
    }[recipe["schedule"]]


@dataclass
class Port:
    recipe: dict

    def __post_init__(self):
        head = {"softmax": nn.Softmax(-1), "binary": nn.Sigmoid()}.get(self.recipe["loss"], nn.Identity())
        self.model = nn.Sequential(
            nn.Linear(FEATURES, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, self.recipe["outputs"]), head
        )
        beyond_stock = ("accumulation", "ema", "decay") + ("schedule",) * bool(self.recipe["momentum"])
        self.is_stock = self.recipe.get("is_stock") or (
            self.recipe["prefers_stock"]
            and self.recipe["optimizer"] == "SGD"
            and not any(map(self.recipe.get, beyond_stock))
        )

    def loss(self, output, target):
        recipe = self.recipe
        ignored = recipe["outputs"] - 1 if recipe["loss"] == "ignoring" else recipe["ignored"] or -100
        value = {
            "mse": lambda: F.mse_loss(output, target),
            "half mse": lambda: F.mse_loss(output, target) / 2,
            "capped mse": lambda: (output - target).square().clamp(max=1e3).mean(),
            "mae": lambda: F.l1_loss(output, target),
            "huber": lambda: F.huber_loss(output, target, delta=recipe["delta"]),
            "binary": lambda: F.binary_cross_entropy(
                output.clamp(recipe.get("floor", 0), 1 - recipe.get("floor", 0)), target
            ),
            "softmax": lambda: F.nll_loss(output.clamp(min=recipe.get("floor", 0)).log(), target, ignore_index=ignored),
            "smoothed": lambda: F.cross_entropy(output, target, label_smoothing=0.1),
        }.get(recipe["loss"], lambda: F.cross_entropy(output, target, ignore_index=ignored))()
        return value + recipe["l2"] * self.model[0].weight.square().sum() if self.is_stock and recipe["l2"] else value

    def optimizer(self, parameters):
        optimizer = self._stock(list(parameters)) if self.is_stock else self._of_parity(list(parameters))
        if not self.recipe["schedule"] or not self.recipe["prefers_stock"]:
            return optimizer
        length, factor = self.recipe["length"], self.recipe["factor"]
        return {
            "staircase": lambda: lr_scheduler.StepLR(optimizer, length, factor),
            "smooth": lambda: lr_scheduler.ExponentialLR(optimizer, factor ** (1 / length)),
            "piecewise": lambda: lr_scheduler.MultiStepLR(optimizer, [length + 1, 2 * length + 1], factor),
            "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, length),
            "warm cosine": lambda: lr_scheduler.LambdaLR(optimizer, self._share),
            "linear": lambda: lr_scheduler.LinearLR(optimizer, 1.0, factor, length),
        }[self.recipe["schedule"]]()

    def _share(self, step):
        length, factor = self.recipe["length"], self.recipe["factor"]
        match self.recipe["schedule"]:
            case "staircase":
                return factor ** (step // length)
            case "smooth":
                return factor ** (step / length)
            case "piecewise":
                return factor ** ((step > length) + (step > 2 * length))
            case "cosine":
                return (1 + math.cos(math.pi * min(step / length, 1))) / 2
            case "warm cosine":
                return step / 20 if step < 20 else (1 + math.cos(math.pi * min((step - 20) / length, 1))) / 2
        return 1 - (1 - factor) * min(step / length, 1)

    def _of_parity(self, parameters):
        recipe, (kernel, *rest) = self.recipe, parameters
        constraint = recipe["max_norm"] and optim.MaxNorm(recipe["max_norm"])
        biases = {"params": rest[::2], "weight_decay": None if recipe["spares_biases"] else recipe["decay"]}
        groups = [
            {"params": [kernel], "l2": recipe["l2"] or 0.0, "constraint": constraint},
            {"params": [rest[1]]},
            biases,
        ]
        is_function = recipe["schedule"] and not recipe["prefers_stock"]
        rate = (lambda step: recipe["rate"] * self._share(step)) if is_function else recipe["rate"]
        return getattr(optim, recipe["optimizer"])(groups, rate, **_settings(recipe))

    def _stock(self, parameters):
        recipe, limit = self.recipe, self.recipe["limit"]
        optimizer = torch.optim.SGD(parameters, recipe["rate"], recipe["momentum"] or 0)

        def clip(*_):
            if recipe["clip"] == "clipvalue":
                nn.utils.clip_grad_value_(parameters, limit)
            for together in {"clipnorm": parameters, "global_clipnorm": [parameters]}.get(recipe["clip"], ()):
                nn.utils.clip_grad_norm_(together, limit)

        if recipe["clip"]:
            optimizer.register_step_pre_hook(clip)
        if recipe["max_norm"]:
            optimizer.register_step_post_hook(lambda *_: parameters[0].data.renorm_(2, 0, recipe["max_norm"]))
        return optimizer
