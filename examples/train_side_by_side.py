"""Train mlp on MNIST in both frameworks, from the same weights on the same batches, and plot how far they drift."""

import copy
import itertools
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import torch

import models_keras.mlp
import models_torch.mlp
import parity
from examples import digits

BATCH = 50
PATIENCE = 5
SEEDS = range(5)
PLOT = Path("build/mnist.png")


class Run(NamedTuple):
    losses: list[float]  # by batch
    validation_losses: list[float]  # by epoch
    predictions: np.ndarray  # for the held-out digits, at the best epoch

    @property
    def best_epoch(self):
        return int(np.argmin(self.validation_losses)) + 1


class KerasLearner:
    def __init__(self, model):
        self.model = model

    def step(self, batch):
        self.model.reset_metrics()  # or the loss returned is a running mean
        return float(self.model.train_on_batch(*batch))

    def loss(self, data):
        return float(self.model.compute_loss(y=data.labels, y_pred=self.model(data.images)))

    def predict(self, data):
        return self.model(data.images).numpy().argmax(axis=1)


class TorchLearner:
    def __init__(self, model):
        self.model = model
        self.criterion = models_torch.mlp.loss()
        self.optimizer = models_torch.mlp.optimizer(model.parameters())

    def scores(self, data):
        return self.model(torch.tensor(data.images, dtype=next(self.model.parameters()).dtype))

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.criterion(self.scores(batch), torch.from_numpy(batch.labels))
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def loss(self, data):
        return self.criterion(self.scores(data), torch.from_numpy(data.labels)).item()

    def predict(self, data):
        return self.scores(data).argmax(dim=1).numpy()


def train_until_stale(learner, train, validation, held_out, seed):
    """Stop after PATIENCE epochs without a better validation loss. The seed fixes the batches."""
    rng = np.random.default_rng(seed)
    losses, validation_losses = [], []
    for epoch in itertools.count():
        losses += map(learner.step, train.batches(BATCH, rng))
        validation_losses.append(learner.loss(validation))
        stale_epochs = epoch - np.argmin(validation_losses)
        if stale_epochs == 0:
            predictions = learner.predict(held_out)
        elif stale_epochs == PATIENCE:
            return Run(losses, validation_losses, predictions)


def train_side_by_side(data, seed):
    keras.utils.set_random_seed(seed)
    keras_model, torch_model = models_keras.mlp.build(), models_torch.mlp.build()
    parity.copy_weights(keras_model, torch_model)
    learners = {
        "Keras": KerasLearner(keras_model),
        "PyTorch": TorchLearner(torch_model),
        # The control: the same code with other rounding shows how much drift rounding alone causes.
        "PyTorch in float64": TorchLearner(copy.deepcopy(torch_model).double()),
    }
    return {name: train_until_stale(learner, *data, seed) for name, learner in learners.items()}


def distance(run, other):
    """Between the losses of each batch that both runs reached."""
    return np.array([abs(a - b) for a, b in zip(run.losses, other.losses, strict=False)])


def describe(runs, labels):
    reference = runs["PyTorch"]
    for name, run in runs.items():
        yield (
            f"{name:>20}: best at epoch {run.best_epoch} of {len(run.validation_losses)}, "
            f"validation loss {min(run.validation_losses):.6f}, {(run.predictions == labels).mean():.1%} right"
        )
        if run is not reference:
            yield (
                f"{'':>22}against PyTorch: losses up to {distance(run, reference).max():.0e} apart, "
                f"{(run.predictions != reference.predictions).sum()} of {len(labels):,} predictions differ"
            )


def plot(runs, title):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    losses, distances = figure.subplots(2, sharex=True)
    for name, colour, width in [("Keras", "C0", 3), ("PyTorch", "C1", 1)]:
        validation = runs[name].validation_losses
        training = np.reshape(runs[name].losses, (len(validation), -1))
        steps = np.cumsum([len(epoch) for epoch in training])
        losses.plot(steps, training.mean(axis=1), color=colour, linewidth=width, label=f"{name}, training")
        losses.plot(steps, validation, "o", color=colour, markersize=3 + 2 * width, label=f"{name}, validation")
    for name, colour in [("PyTorch in float64", "C7"), ("Keras", "C0")]:
        distances.plot(distance(runs[name], runs["PyTorch"]), ".", markersize=2, color=colour, label=name)
    losses.set(yscale="log", ylabel="loss, by epoch", title=title)
    distances.set(ylabel="distance from PyTorch's loss", xlabel="SGD step")
    distances.set_yscale("log", nonpositive="mask")
    losses.legend()
    distances.legend(markerscale=4)
    return figure


def main():
    torch.set_num_threads(1)  # two frameworks' thread pools slow each other down
    *_, held_out = data = digits.load()
    by_seed = {}
    for seed in SEEDS:
        by_seed[seed] = train_side_by_side(data, seed)
        print(f"Seed {seed}", *describe(by_seed[seed], held_out.labels), sep="\n", flush=True)

    worst = max(SEEDS, key=lambda seed: distance(by_seed[seed]["Keras"], by_seed[seed]["PyTorch"]).max())
    PLOT.parent.mkdir(exist_ok=True)
    plot(by_seed[worst], f"mlp on MNIST, same weights and batches: seed {worst}, which drifts most").savefig(PLOT)
    print(f"Wrote {PLOT}")


if __name__ == "__main__":
    main()
