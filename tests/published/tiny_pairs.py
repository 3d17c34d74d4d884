"""Models that their authors published for both Keras 2 and PyTorch, in tiny configurations with fresh weights."""

import importlib
import os
import sys
import types

import numpy as np
import torch
import transformers

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # deepctr imports tensorflow.keras

VOCABULARIES = {"user": 7, "item": 9, "city": 7}
MEASUREMENTS = ("age", "price")


def swin(**changes):
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 4], "window_size": 2}
    keras_model = transformers.TFSwinModel(transformers.SwinConfig(**sizes))
    torch_model = transformers.SwinModel(transformers.SwinConfig(**sizes | changes))
    return keras_model, torch_model, np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype("float32")


def deberta(*, shares_keys=True, is_masked=False, **changes):
    """With a mask, the second row is padded after four tokens."""
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 24, "max_position_embeddings": 16, "position_biased_input": False}
    sizes |= {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    sizes |= {"norm_rel_ebd": "layer_norm", "share_att_key": shares_keys}
    keras_model = transformers.TFDebertaV2Model(transformers.DebertaV2Config(**sizes))
    torch_model = transformers.DebertaV2Model(transformers.DebertaV2Config(**sizes | changes))
    mask = (np.arange(7) < np.array([[7], [4]])).astype("int32")
    ids = np.random.default_rng(0).integers(1, 30, mask.shape, dtype="int32")
    return keras_model, torch_model, {"input_ids": ids * mask, "attention_mask": mask} if is_masked else ids


class Columns(torch.nn.Module):
    """deepctr takes an input for each feature, and deepctr-torch one matrix."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *features):
        return self.model(torch.cat(features, 1))


def _imported(name):
    """Each deepctr package would ask PyPI for its latest version when it is imported."""
    sys.modules[f"{name}.utils"] = types.SimpleNamespace(check_version=lambda version: None)
    importlib.import_module(f"{name}.models")
    return sys.modules[name]


deepctr, deepctr_torch = _imported("deepctr"), _imported("deepctr_torch")


def _columns(library):
    sparse = [library.SparseFeat(name, size, 4) for name, size in VOCABULARIES.items()]
    return [sparse + [library.DenseFeat(name, 1) for name in MEASUREMENTS]] * 2


def _features():
    rng = np.random.default_rng(0)
    ids = [rng.integers(0, size, (8, 1), dtype="int32") for size in VOCABULARIES.values()]
    return ids + [rng.normal(size=(8, 1)).astype("float32") for _ in MEASUREMENTS]


def dcn(form="vector", **changes):
    sizes = {"cross_num": 3, "cross_parameterization": form, "dnn_hidden_units": (8, 6)}
    keras_model = deepctr.models.DCN(*_columns(deepctr.feature_column), **sizes)
    torch_model = deepctr_torch.models.DCN(*_columns(deepctr_torch.inputs), **sizes | changes)
    return keras_model, Columns(torch_model), _features()


def autoint(**changes):
    sizes = {"att_layer_num": 2, "att_head_num": 2, "dnn_hidden_units": (8, 6)}
    keras_model = deepctr.models.AutoInt(*_columns(deepctr.feature_column), att_embedding_size=2, **sizes)
    torch_model = deepctr_torch.models.AutoInt(*_columns(deepctr_torch.inputs), **sizes | changes)
    return keras_model, Columns(torch_model), _features()
