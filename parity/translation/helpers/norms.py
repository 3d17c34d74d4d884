import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FrozenBatchNorm2d(nn.BatchNorm2d):
    """Keras's layer uses its moving statistics in training too."""

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class TrainingBatchNorm2d(nn.BatchNorm2d):
    """Keras's layer is told that it trains, in inference too."""

    def forward(self, x: Tensor) -> Tensor:
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        return F.batch_norm(x, *tensors, True, self.momentum, self.eps)  # type: ignore[arg-type]


class MaskedBatchNorm2d(nn.BatchNorm2d):
    """Keras leaves masked positions out of a batch's statistics."""

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        if not self.training:
            return super().forward(x)
        x = x.movedim(1, -1)
        variance, mean = torch.var_mean(x[mask], dim=0, correction=0)
        self.running_mean.lerp_(mean.detach(), self.momentum)  # type: ignore[union-attr,arg-type]
        self.running_var.lerp_(variance.detach(), self.momentum)  # type: ignore[union-attr,arg-type]
        x = (x - mean) * torch.rsqrt(variance + self.eps)
        return (x * self.weight + self.bias if self.affine else x).movedim(-1, 1)


class ChannelNorm(nn.LayerNorm):
    """A layer norm over the channels, where they come first."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class DeviationNorm(nn.RMSNorm):
    """Keras's rms_scaling divides by the deviation, and not by the root mean square."""

    def forward(self, x: Tensor) -> Tensor:
        dims = tuple(range(-self.weight.ndim, 0))
        return x * torch.rsqrt(x.var(dims, correction=0, keepdim=True) + self.eps) * self.weight  # type: ignore[operator]


class Normalize(nn.Module):
    """Standardise by the data's statistics, which do not train."""

    mean: Tensor
    variance: Tensor

    def __init__(self, mean: Tensor, variance: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("variance", variance)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.variance.sqrt().clamp(min=1e-7)


class Denormalize(Normalize):
    def forward(self, x: Tensor) -> Tensor:
        return self.mean + x * self.variance.sqrt().clamp(min=1e-7)
