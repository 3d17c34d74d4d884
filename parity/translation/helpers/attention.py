import torch
from torch import Tensor, nn


def later_positions(query: Tensor, key: Tensor) -> Tensor:
    """True where a key comes after a query."""
    return query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).triu(1)


def near_positions(query: Tensor, key: Tensor, window: int) -> Tensor:
    """True where a key is less than a window away from a query."""
    queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (query, key))
    return (queries[:, None] - keys).abs() < window


class MultiHeadAttention(nn.Module):
    """Unlike nn.MultiheadAttention, it takes heads of any width and masked queries."""

    def __init__(
        self, embed_dim: int, num_heads: int, head_dim: int, value_dim: int | None = None, out_dim: int | None = None,
        kdim: int | None = None, vdim: int | None = None, kv_heads: int | None = None, dropout: float = 0.0,
        bias: bool = True,
    ) -> None:  # fmt: skip
        super().__init__()
        value_dim, kv_heads = value_dim or head_dim, kv_heads or num_heads
        self.num_heads, self.kv_heads = num_heads, kv_heads
        self.query = nn.Linear(embed_dim, num_heads * head_dim, bias)
        self.key = nn.Linear(kdim or embed_dim, kv_heads * head_dim, bias)
        self.value = nn.Linear(vdim or embed_dim, kv_heads * value_dim, bias)
        self.output = nn.Linear(num_heads * value_dim, out_dim or embed_dim, bias)
        self.dropout = nn.Dropout(dropout)

    def split(self, x: Tensor, heads: int) -> Tensor:
        x = x.unflatten(-1, (heads, -1)).transpose(-2, -3)
        repeats = self.num_heads // heads
        return x.repeat_interleave(repeats, -3) if repeats > 1 else x

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, zero_masked: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The mask is True where a query may attend to a key."""
        query = self.split(self.query(query), self.num_heads)
        key = self.split(self.key(key), self.kv_heads)
        value = self.split(self.value(value), self.kv_heads)
        scores = query @ key.mT / query.shape[-1] ** 0.5
        if mask is not None:
            scores = scores.masked_fill(~mask, -1e9)
        weights = scores.softmax(-1) * mask if zero_masked else scores.softmax(-1)
        x = self.dropout(weights) @ value
        return self.output(x.transpose(-2, -3).flatten(-2)), weights
