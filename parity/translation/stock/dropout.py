"""Dropout and noise."""

from parity.layers.step import each_rank
from parity.translation.code import Setting, Unwritable
from parity.translation.layer import Layer
from parity.translation.lines import Var
from parity.translation.registry import writes
from parity.translation.writer import Writer


def in_training(w: Writer, layer: Layer, x: Var, hint: str, constructor: str) -> Var:
    """Call a module that acts only in training, or always or never where the layer is told so."""
    if layer.mode is False:
        return x
    return w.keeping(f"{layer.module(hint, f'AlwaysTraining({constructor})' if layer.mode else constructor)}({x})", x)


@writes("Dropout", channels="same")
def dropout(w: Writer, layer: Layer) -> Var:
    x, rate = w.tensor(layer.x), Setting("dropout", layer["rate"])
    if not layer["rate"] or layer["noise_shape"] is None:
        return in_training(w, layer, w.floating(x), "dropout", f"nn.Dropout({rate})") if layer["rate"] else x
    shape = [*[1] * (x.rank - len(layer["noise_shape"])), *layer["noise_shape"]]
    shared = tuple(
        dim for dim, axis in enumerate(x.layout) if shape[axis] == 1 and (x.shape[axis] != 1 or x.free[axis])
    )
    return in_training(w, layer, x, "dropout", f"SharedDropout({rate}, dims={shared})")


@writes(*each_rank("SpatialDropout{}D"), channels=1, least_rank=4)
def spatial_dropout(w: Writer, layer: Layer) -> Var:
    x, rate = w.floating(layer.x), Setting("dropout", layer["rate"])
    if not layer["rate"] or layer.mode is False:
        return x
    x = w.channels_first(x, layer["data_format"])
    return in_training(w, layer, x, "dropout", f"nn.Dropout{x.rank - 2}d({rate})")


@writes("AlphaDropout GaussianDropout GaussianNoise", channels="same")
def noise(w: Writer, layer: Layer) -> Var:
    if layer["noise_shape"] is not None:
        raise Unwritable("with a noise_shape")
    amount = Setting("std", layer["stddev"]) if layer.kind == "GaussianNoise" else Setting("dropout", layer["rate"])
    kind = {"AlphaDropout": "nn.AlphaDropout", "GaussianDropout": "GaussianDropout"}.get(layer.kind, "GaussianNoise")
    x = w.floating(layer.x)
    return (
        in_training(w, layer, x, "noise" if kind == "GaussianNoise" else "dropout", f"{kind}({amount})")
        if amount.value
        else x
    )
