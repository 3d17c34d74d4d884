"""Models published for Keras, beside the transformers checkpoints of the same architecture.

The Keras models are built with fresh weights and are given the checkpoint's by `weights="torch"`.
"""

import keras
import keras_hub
import numpy as np
import torch
import transformers

RESNET = "microsoft/resnet-50"
GPT2 = "openai-community/gpt2"
DISTILBERT = "distilbert/distilbert-base-uncased"
VIT = "google/vit-base-patch16-224"


def images():
    return np.random.default_rng(0).normal(size=(1, 224, 224, 3)).astype("float32")


def tokens():
    """Two rows, the second padded at the end."""
    mask = (np.arange(12) < np.array([[12], [7]])).astype("int32")
    ids = np.random.default_rng(0).integers(1000, 20000, mask.shape, dtype="int32")
    return {"token_ids": ids * mask, "padding_mask": mask}


def keras_resnet():
    return keras.applications.ResNet50(weights=None, classifier_activation=None)


def torch_resnet(**config):
    return transformers.ResNetForImageClassification.from_pretrained(RESNET, **config)


def torch_resnet_as_keras():
    model = torch_resnet(downsample_in_bottleneck=True)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eps = 1.001e-5
    return model


def keras_gpt2():
    return keras_hub.models.GPT2Backbone(
        vocabulary_size=50257, num_layers=12, num_heads=12, hidden_dim=768, intermediate_dim=3072
    )


def torch_gpt2():
    return transformers.GPT2Model.from_pretrained(GPT2)


def keras_distilbert():
    return keras_hub.models.DistilBertBackbone(
        vocabulary_size=30522, num_layers=6, num_heads=12, hidden_dim=768, intermediate_dim=3072
    )


def torch_distilbert():
    return transformers.DistilBertModel.from_pretrained(DISTILBERT)


def keras_vit(**config):
    return keras_hub.models.ViTBackbone(
        image_shape=(224, 224, 3), patch_size=16, num_layers=12, num_heads=12, hidden_dim=768, mlp_dim=3072, **config
    )


def torch_vit():
    return transformers.ViTModel.from_pretrained(VIT, add_pooling_layer=False)
