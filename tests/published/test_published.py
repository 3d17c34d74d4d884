"""Pairs that other people wrote, on their real checkpoints. docs/published.md says how to run them.

Each verdict is also confirmed without the checker: by calling both frameworks, or against keras-hub's own converters.
"""

import os

import numpy as np
import pytest

import parity

if os.environ.get("PARITY_PUBLISHED") != "1":
    pytest.skip("downloads 1.2 GB of weights: set PARITY_PUBLISHED=1", allow_module_level=True)

import huggingface_hub
import keras
import keras_hub
import published_pairs as pairs
import tensorflow as tf
import torch


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def check(keras_model, torch_model, inputs):
    report = parity.check(keras_model, torch_model, inputs, weights="torch")
    print(report)
    return report


def layers_with(rule, findings):
    return [finding.keras_layer for finding in findings if finding.rule == rule]


def rules(findings):
    return {finding.rule for finding in findings}


def converted_by_keras_hub(checkpoint):
    folder = huggingface_hub.snapshot_download(checkpoint, allow_patterns=["config.json", "model.safetensors"])
    return keras_hub.models.Backbone.from_preset(folder)


def call_torch(model, inputs):
    if isinstance(inputs, dict):
        ids, mask = (torch.from_numpy(inputs[name]).long() for name in ("token_ids", "padding_mask"))
        return model(input_ids=ids, attention_mask=mask)[0]
    return model(torch.from_numpy(inputs).permute(0, 3, 1, 2))[0]


def gap(keras_model, torch_model, inputs):
    """The largest difference between the outputs of two plain calls, as a share of the largest output."""
    ours, theirs = keras_model(inputs).numpy(), call_torch(torch_model, inputs).detach().numpy()
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def test_resnet_strides_sit_on_different_convolutions():
    keras_model, torch_model = pairs.keras_resnet(), pairs.torch_resnet()

    report = check(keras_model, torch_model, pairs.images())

    assert rules(report.findings) == {"stride", "norm-epsilon"}
    assert layers_with("stride", report.findings) == [f"conv{s}_block1_{n}_conv" for s in (3, 4, 5) for n in (1, 2)]
    block = torch_model.resnet.encoder.stages[1].layers[0].layer
    assert [keras_model.get_layer(f"conv3_block1_{n}_conv").strides for n in (1, 2)] == [(2, 2), (1, 1)]
    assert [layer.convolution.stride for layer in block[:2]] == [(1, 1), (2, 2)]


def test_resnet_matches_with_the_strides_and_epsilon_of_keras():
    keras_model, torch_model = pairs.keras_resnet(), pairs.torch_resnet_as_keras()

    report = check(keras_model, torch_model, pairs.images())

    assert report.ok
    convolutions = [layer for layer in keras_model.layers if isinstance(layer, keras.layers.Conv2D)]
    assert sorted(layers_with("folded-bias", report.notes)) == sorted(layer.name for layer in convolutions)
    surplus = report.parameters["keras"].total - report.parameters["torch"].total
    assert surplus == sum(layer.filters for layer in convolutions)

    parity.copy_weights(torch_model, keras_model, pairs.images())
    assert gap(keras_model, torch_model, pairs.images()) < 1e-5
    assert gap(keras_model, pairs.torch_resnet(), pairs.images()) > 0.1


def test_gpt2_matches():
    report = check(pairs.keras_gpt2(), pairs.torch_gpt2(), pairs.tokens())

    assert report.ok
    assert report.parameters["keras"] == report.parameters["torch"]
    assert report.parameters["torch"].trainable == 124_439_808


def test_distilbert_differs_only_in_the_gradient_of_the_padding_row():
    report = check(pairs.keras_distilbert(), pairs.torch_distilbert(), pairs.tokens())

    assert [(finding.rule, finding.keras_layer) for finding in report.findings] == [
        ("padding-index", "token_and_position_embedding/token_embedding")
    ]


def test_distilbert_matches_without_padding_idx():
    torch_model = pairs.torch_distilbert()
    torch_model.embeddings.word_embeddings.padding_idx = None

    assert check(pairs.keras_distilbert(), torch_model, pairs.tokens()).ok


def test_only_keras_trains_the_padding_row_of_distilbert():
    keras_model, torch_model = converted_by_keras_hub(pairs.DISTILBERT), pairs.torch_distilbert()

    with tf.GradientTape() as tape:
        total = tf.reduce_sum(keras_model(pairs.tokens()) ** 2)
    keras_gradient = tf.convert_to_tensor(tape.gradient(total, keras_model.token_embedding.embeddings))
    call_torch(torch_model, pairs.tokens()).square().sum().backward()

    assert gap(keras_model, torch_model, pairs.tokens()) < 1e-5
    assert np.abs(keras_gradient[0]).max() > 0.1
    assert not torch_model.embeddings.word_embeddings.weight.grad[0].any()


def test_vit_differs_in_the_epsilon_of_every_layer_norm():
    report = check(pairs.keras_vit(), pairs.torch_vit(), pairs.images())

    assert rules(report.findings) == {"norm-epsilon"}
    assert len(report.findings) == 2 * 12 + 1
    assert all(finding.verified for finding in report.findings)


def test_vit_matches_with_the_epsilon_of_the_checkpoint():
    assert check(pairs.keras_vit(layer_norm_epsilon=1e-12), pairs.torch_vit(), pairs.images()).ok


def test_the_epsilon_shows_in_the_outputs_of_vit():
    torch_model, converted = pairs.torch_vit(), converted_by_keras_hub(pairs.VIT)
    corrected = pairs.keras_vit(layer_norm_epsilon=torch_model.config.layer_norm_eps)
    corrected.set_weights(converted.get_weights())

    gaps = [gap(model, torch_model, pairs.images()) for model in (converted, corrected)]

    print("as converted and corrected:", gaps)
    assert gaps[0] > 10 * gaps[1]


@pytest.mark.parametrize(
    ("checkpoint", "build_keras", "build_torch", "inputs"),
    [
        (pairs.GPT2, pairs.keras_gpt2, pairs.torch_gpt2, pairs.tokens),
        (pairs.DISTILBERT, pairs.keras_distilbert, pairs.torch_distilbert, pairs.tokens),
        (pairs.VIT, pairs.keras_vit, pairs.torch_vit, pairs.images),
    ],
    ids=["gpt2", "distilbert", "vit"],
)
def test_copied_weights_equal_those_of_the_converter_in_keras_hub(checkpoint, build_keras, build_torch, inputs):
    keras_model = build_keras()

    parity.copy_weights(build_torch(), keras_model, inputs())

    for ours, theirs in zip(keras_model.weights, converted_by_keras_hub(checkpoint).weights, strict=True):
        assert np.array_equal(ours.numpy(), theirs.numpy()), ours.path
