"""MLP-Mixer (Tolstikhin et al., 2021): dense layers that mix across patches and across channels in turn."""

from torch import nn

from parity.optim import SGD, initialize


def mlp(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class Block(nn.Module):
    def __init__(self, tokens, width, token_hidden, channel_hidden):
        super().__init__()
        self.token_norm = nn.LayerNorm(width, eps=1e-6)
        self.tokens = mlp(tokens, token_hidden)
        self.channel_norm = nn.LayerNorm(width, eps=1e-6)
        self.channels = mlp(width, channel_hidden)

    def forward(self, x):
        x = x + self.tokens(self.token_norm(x).transpose(1, 2)).transpose(1, 2)
        return x + self.channels(self.channel_norm(x))


class Mixer(nn.Module):
    def __init__(self, image, patch, blocks, width, token_hidden, channel_hidden, classes):
        super().__init__()
        tokens = (image // patch) ** 2
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.blocks = nn.Sequential(*(Block(tokens, width, token_hidden, channel_hidden) for _ in range(blocks)))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.head = nn.Linear(width, classes) if classes else nn.Identity()

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        return self.head(self.norm(self.blocks(x)).mean(dim=1))


def build(image=12, patch=4, blocks=2, width=16, token_hidden=8, channel_hidden=24, classes=10):
    """With `classes=0` there is no head, and the model returns the pooled features."""
    return initialize(Mixer(image, patch, blocks, width, token_hidden, channel_hidden, classes))


def loss():
    return nn.CrossEntropyLoss()


def optimizer(parameters):
    return SGD(parameters, momentum=0.9)
