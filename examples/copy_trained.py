"""Train mlp on MNIST in one framework, copy it to the other, and compare the two on held-out digits."""

import keras
import numpy as np
import torch

import models_keras.mlp
import models_torch.mlp
import parity
from examples import digits

EPOCHS = 10
BATCH = 50


def keras_to_torch(train):
    keras.utils.set_random_seed(0)
    keras_model, torch_model = models_keras.mlp.build(), models_torch.mlp.build()
    keras_model.fit(train.images, train.labels, batch_size=BATCH, epochs=EPOCHS, verbose=0)
    parity.copy_weights(keras_model, torch_model)
    return keras_model, torch_model


def torch_to_keras(train):
    torch.manual_seed(0)
    keras_model, torch_model = models_keras.mlp.build(), models_torch.mlp.build()
    loss, optimizer = models_torch.mlp.loss(), models_torch.mlp.optimizer(torch_model.parameters())
    rng = np.random.default_rng(0)
    for _ in range(EPOCHS):
        for images, labels in train.batches(BATCH, rng):
            optimizer.zero_grad()
            loss(torch_model(torch.from_numpy(images)), torch.from_numpy(labels)).backward()
            optimizer.step()
    parity.copy_weights(torch_model, keras_model)
    return keras_model, torch_model


def predictions(keras_model, torch_model, images):
    return keras_model(images).numpy().argmax(axis=1), torch_model(torch.from_numpy(images)).argmax(dim=1).numpy()


def main():
    torch.set_num_threads(1)  # two frameworks' thread pools slow each other down
    train, _, held_out = digits.load()
    for title, train_and_copy in [("Keras to PyTorch", keras_to_torch), ("PyTorch to Keras", torch_to_keras)]:
        models = train_and_copy(train)
        # "own" copies nothing, so it judges the weights that copy_weights wrote.
        report = parity.check(*models, held_out.images, weights="own")
        in_keras, in_torch = predictions(*models, held_out.images)
        print(f"{title}\n{report}")
        print(f"Same prediction for {(in_keras == in_torch).sum():,} of {len(in_keras):,} held-out digits", end="; ")
        print(f"{(in_keras == held_out.labels).mean():.1%} are right.\n")
        if not report.ok or (in_keras != in_torch).any():
            raise SystemExit(1)


if __name__ == "__main__":
    main()
