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
    return w.keeping(f"{layer.random_module(hint, constructor)}({x})", x)


@writes("Dropout", channels="same")
def dropout(w: Writer, layer: Layer) -> Var:
    x, rate = w.tensor(layer.x), Setting("dropout", layer["rate"])
    if not layer["rate"]:
        return x
    if layer["noise_shape"] is None:
        return in_training(w, layer, w.floating(x), "dropout", f"nn.Dropout({rate})")
    shape = [*[1] * (x.rank - len(layer["noise_shape"])), *layer["noise_shape"]]
    shared = tuple(dim for dim, n in enumerate(x.layout) if shape[n] == 1 and (x.shape[n] != 1 or x.free[n]))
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
    x, is_added = w.floating(layer.x), layer.kind == "GaussianNoise"
    amount = Setting("std", layer["stddev"]) if is_added else Setting("dropout", layer["rate"])
    kind = "nn.AlphaDropout" if layer.kind == "AlphaDropout" else layer.kind
    return in_training(w, layer, x, "noise" if is_added else "dropout", f"{kind}({amount})") if amount.value else x
