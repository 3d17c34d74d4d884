"""A Transformer encoder block: self-attention, then a feed-forward network, each added back and normalised."""

from torch import nn

from parity.optim import Adam, initialize


def build():
    return initialize(
        nn.TransformerEncoderLayer(
            d_model=16, nhead=2, dim_feedforward=32, dropout=0.0, layer_norm_eps=1e-6, batch_first=True
        )
    )


def loss():
    return nn.MSELoss()


def optimizer(parameters):
    return Adam(parameters, beta_2=0.98)
