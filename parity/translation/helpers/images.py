import torch
import torch.nn.functional as F
from torch import Tensor, nn


def crop_or_pad(x: Tensor, height: int, width: int) -> Tensor:
    """Keeps the centre of an image, with zeros around it where it is too small."""
    rows, columns = height - x.shape[2], width - x.shape[3]
    top, left = int(rows / 2), int(columns / 2)
    return F.pad(x, (left, columns - left, top, rows - top))


def central_crop(x: Tensor, share: float) -> Tensor:
    top, left = (int((n - n * share) / 2) for n in x.shape[2:])
    return x[..., top : x.shape[2] - top, left : x.shape[3] - left]


def crop_and_resize(x: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """One box for each image, as shares (top, left, bottom, right). What is outside the image is zero."""
    top, left, bottom, right = boxes[:, :, None, None].unbind(1)
    rows, columns = (torch.linspace(0, 1, n).to(x) for n in size)
    places = torch.broadcast_tensors(left.lerp(right, columns), top.lerp(bottom, rows[:, None]))
    grid = 2 * torch.stack(places, -1) - 1
    return F.grid_sample(x, grid, align_corners=True) * (grid.abs() <= 1).all(-1).unsqueeze(1)


def standardize_images(x: Tensor) -> Tensor:
    """The floor under the deviation guards against an image of one colour."""
    deviation, mean = torch.std_mean(x, (-3, -2, -1), correction=0, keepdim=True)
    return (x - mean) / deviation.clamp(min=x.shape[-3:].numel() ** -0.5)


def sobel_edges(x: Tensor) -> Tensor:
    """Adds a last axis, of the change down and the change to the right."""
    down = x.new_tensor([[-1, -2, -1], [0, 0, 0], [1, 2, 1]])
    kernel = torch.stack([down, down.T]).unsqueeze(1).repeat(x.shape[1], 1, 1, 1)
    edges = F.conv2d(F.pad(x, (1, 1, 1, 1), mode="reflect"), kernel, groups=x.shape[1])
    return edges.unflatten(1, (-1, 2)).movedim(2, -1)


def ssim_map(
    a: Tensor, b: Tensor, max_val: float, size: int = 11, sigma: float = 1.5, k1: float = 0.01, k2: float = 0.03
) -> Tensor:
    """The structural similarity of two images in each Gaussian window."""
    bell = (-((torch.arange(size).to(a) - (size - 1) / 2) ** 2) / (2 * sigma**2)).softmax(0)
    kernel = torch.outer(bell, bell).expand(a.shape[1], 1, -1, -1)
    mean_a, mean_b, product, squares = (F.conv2d(x, kernel, groups=a.shape[1]) for x in (a, b, a * b, a**2 + b**2))
    cross, own, c1, c2 = 2 * mean_a * mean_b, mean_a**2 + mean_b**2, (k1 * max_val) ** 2, (k2 * max_val) ** 2
    return (cross + c1) / (own + c1) * (2 * product - cross + c2) / (squares - own + c2)


def warp_images(x: Tensor, transforms: Tensor, padding_mode: str) -> Tensor:
    """Eight numbers take each pixel of the result to its place in x. As in TensorFlow, they get no gradient."""
    matrices = F.pad(transforms.detach(), (0, 1), value=1).reshape(-1, 1, 3, 3)
    rows, columns = torch.meshgrid([torch.arange(n).to(x) for n in x.shape[2:]], indexing="ij")
    places = torch.stack([columns, rows, torch.ones_like(rows)], -1) @ matrices.mT
    grid = (2 * places[..., :2] / places[..., 2:] + 1) / x.new_tensor([x.shape[3], x.shape[2]]) - 1
    return F.grid_sample(x, grid.expand(len(x), -1, -1, -1), padding_mode=padding_mode, align_corners=False)


class CenterCrop(nn.Module):
    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width

    def forward(self, x: Tensor) -> Tensor:
        top, left = (x.shape[2] - self.height) // 2, (x.shape[3] - self.width) // 2
        return x[..., top : top + self.height, left : left + self.width]


def crop_to_ratio(x: Tensor, height: int, width: int) -> Tensor:
    """The largest centre of an image that has these proportions."""
    rows, columns = x.shape[2:]
    return CenterCrop(min(rows, columns * height // width), min(columns, rows * width // height)).forward(x)


def resize_bicubic(x: Tensor, height: int, width: int) -> Tensor:
    """TensorFlow has another kernel than F.interpolate, and rounds its positions."""

    def matrix(old: int, new: int) -> Tensor:
        ratio = torch.tensor(old / new, dtype=torch.float32)
        places = (torch.arange(new, dtype=torch.float32) + 0.5) * ratio - 0.5
        gap = ((places * 1024).round()[:, None] / 1024 - torch.arange(old)).abs().to(x)
        near, far = (1.5 * gap - 2.5) * gap**2 + 1, -0.5 * (gap - 1) * (gap - 2) ** 2
        weights = torch.where(gap < 1, near, far * (gap < 2))
        return weights / weights.sum(1, keepdim=True)

    return matrix(x.shape[2], height) @ x @ matrix(x.shape[3], width).T
