"""Operations on images: their size, their colours and how alike they are."""

from typing import Any

import numpy as np

from parity.translation.code import Unwritable, arguments
from parity.translation.lines import Var, plain
from parity.translation.registry import writes
from parity.translation.stock.images import FILLS, resized
from parity.translation.writer import Writer

# TensorFlow's, with a row for each channel that goes in.
_COLOURS = {
    "rgb_to_yuv": [
        [0.299, -0.14714119, 0.61497538],
        [0.587, -0.28886916, -0.51496512],
        [0.114, 0.43601035, -0.10001026],
    ],
    "yuv_to_rgb": [[1, 1, 1], [0, -0.394642334, 2.03206185], [1.13988303, -0.58062185, 0]],
    "rgb_to_yiq": [[0.299, 0.59590059, 0.2115], [0.587, -0.27455667, -0.52273617], [0.114, -0.32134392, 0.31119955]],
    "yiq_to_rgb": [[1, 1, 1], [0.95598634, -0.27201283, -1.10674021], [0.6208248, -0.64720424, 1.70423049]],
}


def _batch(w: Writer, x: Any, data_format: Any = None) -> Var:
    if w.tensor(x).rank != 4:
        raise Unwritable("on one image alone")
    return w.channels_first(x, data_format)


@writes("image.resize tf.image.resize", channels=1)
def resize(
    w: Writer, kind: str, x: Any, size: Any, interpolation: str = "bilinear", method: Any = None,
    antialias: bool = False, data_format: Any = None, **rest: Any,
) -> Var:  # fmt: skip
    if rest.get("pad_to_aspect_ratio") or rest.get("preserve_aspect_ratio"):
        raise Unwritable("that keeps the aspect ratio")
    x, size, method, is_alone = w.floating(x), w.sizes(size), method or interpolation, w.out.rank == 3
    if is_alone:  # it is resized as a batch of one image
        x = w.line(f"{w.plain(x)}[None]", x, shape=(1, *x.shape), free=(False, *x.free), layout=plain(4))
        w.result.values = [w.out.like(shape=(1, *w.out.shape), free=(False, *w.out.free), layout=plain(4)), w.out]
    x = w.channels_first(x, data_format)
    if rest.get("crop_to_aspect_ratio"):
        x = w.line(f"crop_to_ratio({x}, {size[0]}, {size[1]})", x)
    if method == "bicubic" and antialias:  # with this, PyTorch has TensorFlow's kernel
        y = w.keeping(f"F.interpolate({x}, {tuple(size)}, mode='bicubic', antialias=True)", x)
    else:
        y = resized(w, x, size, method, antialias)
    return w.line(f"{y}[0]", w.result.values[1], layout=tuple(n - 1 for n in y.layout[1:])) if is_alone else y


@writes("kernel.resizebilinear kernel.resizenearestneighbor", channels=1)
def resize_kernel(w: Writer, kind: str, x: Any, size: Any, align_corners: bool, half_pixel_centers: bool) -> Var:
    """`tf.compat.v1.image` reaches these."""
    x, size, method = w.channels_first(x), w.sizes(size), "bilinear" if kind.endswith("bilinear") else "nearest"
    if half_pixel_centers:
        return resized(w, x, size, method)
    if bool(align_corners) != (method == "bilinear"):
        raise Unwritable("with TensorFlow 1's positions")
    option = ", align_corners=True" * bool(align_corners)
    return w.keeping(f"F.interpolate({x}, {tuple(size)}, mode={method!r}{option})", x)


@writes("tf.image.crop_to_bounding_box", channels="same")
def crop(w: Writer, kind: str, x: Any, *box: Any) -> Var:
    x, (top, left, height, width) = w.tensor(x), w.sizes(box)
    return w.keeping(f"{x}.narrow({x.dim(-3)}, {top}, {height}).narrow({x.dim(-2)}, {left}, {width})", x)


@writes("tf.image.pad_to_bounding_box", channels=1)
def pad_to_box(w: Writer, kind: str, x: Any, *box: Any) -> Var:
    x, (top, left, height, width) = _batch(w, x), w.sizes(box)
    right, bottom = f"{width} - {left} - {w.size(x, 2)}", f"{height} - {top} - {w.size(x, 1)}"
    return w.keeping(f"F.pad({x}, ({left}, {right}, {top}, {bottom}))", x)


@writes("tf.image.resize_with_crop_or_pad", channels=1)
def crop_or_pad(w: Writer, kind: str, x: Any, *size: Any) -> Var:
    x, (height, width) = _batch(w, x), w.sizes(size)
    return w.keeping(f"crop_or_pad({x}, {height}, {width})", x)


@writes("tf.image.central_crop", channels=1)
def central_crop(w: Writer, kind: str, x: Any, share: Any) -> Var:
    x = _batch(w, x)
    return w.keeping(f"central_crop({x}, {w.operand(share, 'share')})", x)


@writes("tf.image.crop_and_resize", channels=1)
def crop_and_resize(
    w: Writer, kind: str, x: Any, boxes: Any, rows: Any, size: Any, method: str, extrapolation_value: Any
) -> Var:
    if method != "bilinear" or extrapolation_value or 1 in w.out.shape[1:3]:
        raise Unwritable("with these arguments")
    x = _batch(w, x)
    return w.keeping(f"crop_and_resize({x}[{w.ids(rows)}], {w.plain(w.floating(boxes))}, {tuple(w.sizes(size))})", x)


@writes("image.affine_transform", channels=1)
def warp(
    w: Writer, kind: str, x: Any, transform: Any, interpolation: str, fill_mode: str, fill_value: Any, data_format: Any
) -> Var:
    if fill_mode not in FILLS or interpolation != "bilinear" or fill_value:
        raise Unwritable("with these arguments")
    x = _batch(w, x, data_format)
    return w.keeping(f"warp_images({x}, {w.plain(w.floating(transform))}, {FILLS[fill_mode]!r})", x)


@writes("tf.image.rot90", channels="same")
def rot90(w: Writer, kind: str, x: Any, k: Any = 1) -> Var:
    x = w.tensor(x)
    return w.keeping(f"{x}.rot90({w.operand(k, 'turns')}, {x.dims([-3, -2])})", x)


@writes("tf.image.transpose", channels="same")
def transpose(w: Writer, kind: str, x: Any) -> Var:
    x = w.tensor(x)
    return w.keeping(f"{x}.transpose{x.dims([-3, -2])}", x)


@writes("image.rgb_to_grayscale tf.image.rgb_to_grayscale", channels="same")
def grayscale(w: Writer, kind: str, x: Any, data_format: Any = None) -> Var:
    x = w.floating(x)
    red, green, blue = w.several(f"{x}.split(1, dim={x.dim(1 if data_format == 'channels_first' else -1)})", [x] * 3)
    red.hint, green.hint, blue.hint = "red", "green", "blue"
    return w.keeping(f"0.2989 * {red} + 0.587 * {green} + 0.114 * {blue}", x)


@writes("tf.image.grayscale_to_rgb", channels="same")
def to_rgb(w: Writer, kind: str, x: Any) -> Var:
    x = w.tensor(x)
    return w.keeping(f"{x}.repeat_interleave(3, dim={x.dim(-1)})", x)


@writes(*(f"tf.image.{name}" for name in _COLOURS))
def colours(w: Writer, kind: str, x: Any) -> Var:
    matrix = np.array(_COLOURS[kind.removeprefix("tf.image.")], np.float32)
    return w.line(f"{w.plain(x)} @ {w.tensor(matrix)}")


@writes("tf.image.convert_image_dtype", channels="same")
def converted(w: Writer, kind: str, x: Any, dtype: Any, saturate: bool = False) -> Var:
    x = w.tensor(x)
    if not w.out.is_floating:
        raise Unwritable("to integers")
    return x if x.is_floating else w.keeping(f"{w.floating(x)} / {np.iinfo(x.dtype).max}", x)


@writes("tf.image.adjust_brightness tf.image.adjust_contrast tf.image.adjust_gamma", channels="same")
def adjusted(w: Writer, kind: str, x: Any, *amount: Any, gamma: Any = 1, gain: Any = 1) -> Var:
    if not (x := w.tensor(x)).is_floating:
        raise Unwritable("on integers")
    if kind.endswith("gamma"):
        return w.keeping(f"{'' if gain == 1 else f'{w.operand(gain)} * '}{x} ** {w.operand(gamma, 'gamma')}", x)
    if kind.endswith("brightness"):
        return w.keeping(f"{x} + {w.operand(amount[0], 'delta')}", x)
    mean = w.line(f"{x}.mean({x.dims([-3, -2])}, keepdim=True)", x, hint="mean")
    return w.keeping(f"({x} - {mean}) * {w.operand(amount[0], 'factor')} + {mean}", x)


@writes("tf.image.random_brightness tf.image.random_contrast", channels="same")
def randomly_adjusted(w: Writer, kind: str, x: Any, *bounds: Any) -> Var:
    """One amount is drawn for the whole batch. A single bound holds on both sides of zero."""
    x, (first, *others) = w.tensor(x), map(w.operand, bounds)
    share = f"torch.rand((){w.placed('float')})"
    amount = f"{first} + ({others[0]} - {first}) * {share}" if others else f"{first} * (2 * {share} - 1)"
    return adjusted(w, kind, x, w.line(amount, Var.of_shape((), x.dtype)))


@writes("tf.image.random_flip_left_right tf.image.random_flip_up_down", channels="same")
def random_flip(w: Writer, kind: str, x: Any) -> Var:
    x = w.tensor(x)
    x = x if x.rank == 3 or x.layout[0] == 0 else w.plain(x)
    is_flipped = f"torch.rand({f'len({x}), 1, 1, 1' if x.rank == 4 else '()'}, device={x}.device) < 0.5"
    return w.keeping(f"torch.where({is_flipped}, {x}.flip({x.dim(-2 if kind.endswith('right') else -3)}), {x})", x)


@writes("tf.image.per_image_standardization", channels="same")
def standardized(w: Writer, kind: str, x: Any) -> Var:
    x = w.floating(x)
    x = x if x.layout[:-3] == plain(x.rank - 3) else w.plain(x)
    return w.keeping(f"standardize_images({x})", x)


@writes("tf.image.sobel_edges image.sobel_edges", channels=1)
def sobel_edges(w: Writer, kind: str, x: Any, data_format: Any = None) -> Var:
    x = _batch(w, x, data_format)
    return w.line(f"sobel_edges({x})", layout=(*x.layout, 4))


@writes("tf.image.image_gradients", channels=1)
def differences(w: Writer, kind: str, x: Any) -> tuple[Var, Var]:
    x = _batch(w, x)
    return w.keeping(f"F.pad({x}.diff(dim=2), (0, 0, 0, 1))", x), w.keeping(f"F.pad({x}.diff(dim=3), (0, 1))", x)


@writes("tf.image.total_variation")
def total_variation(w: Writer, kind: str, x: Any) -> Var:
    x = w.tensor(x)
    return w.line(" + ".join(f"{x}.diff(dim={x.dim(axis)}).abs().sum({x.dims([-3, -2, -1])})" for axis in (-3, -2)))


@writes("tf.image.psnr", channels=1)
def psnr(w: Writer, kind: str, a: Any, b: Any, max_val: Any) -> Var:
    a, b = _batch(w, a), _batch(w, b)
    return w.line(f"10 * torch.log10({w.operand(max_val, 'max_val')} ** 2 / ({a} - {b}).square().mean((1, 2, 3)))")


@writes("tf.image.ssim", channels=1)
def ssim(
    w: Writer, kind: str, a: Any, b: Any, max_val: Any, filter_size: int, filter_sigma: float, k1: float, k2: float,
    return_index_map: bool = False,
) -> Var:  # fmt: skip
    settings = arguments(
        "max_val, size=11, sigma=1.5, k1=0.01, k2=0.03", w.static(max_val), filter_size, filter_sigma, k1, k2
    )
    return w.line(f"ssim_map({_batch(w, a)}, {_batch(w, b)}, {settings}).mean({1 if return_index_map else (1, 2, 3)})")
