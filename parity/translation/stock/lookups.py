"""Layers that turn strings, codes or measurements into categories. Those that read strings go into `torch_inputs`."""

from typing import Any

import numpy as np

from parity.translation.code import Setting, Unwritable, arguments
from parity.translation.layer import Layer
from parity.translation.lines import Var, plain
from parity.translation.registry import writes
from parity.translation.writer import Writer


def _encoded(w: Writer, layer: Layer, ids: Var) -> Var:
    """Ids in the layer's output mode. A negative one counts for nothing."""
    mode, out, size = layer["output_mode"], w.out, Setting("num_classes", w.out.shape[-1] if w.out.rank else 0)
    if mode == "int":
        return w.floating(ids) if out.is_floating else ids
    if mode == "one_hot" and out.rank > ids.rank:
        ids = w.line(f"{ids}.unsqueeze(-1)", ids)
    code = f"count_ids({ids}, {size})" + ".clamp(max=1)" * (mode in ("one_hot", "multi_hot"))
    if mode == "tf_idf":
        code += f" * torch.tensor({w.values(np.array(layer.vocabulary['weights'], np.float32), 'idf')})"
    return w.line(code, dtype=w.precision)


def _table(w: Writer, layer: Layer, mask: Any, unknown: int) -> tuple[str, int, bool]:
    """Code for the known tokens, the id of the first one, and whether the mask has id 0."""
    if layer["invert"] or layer["sparse"] or layer["ragged"] or not layer.vocabulary:
        raise Unwritable("with these settings")
    has_mask_id = mask is not None and layer["output_mode"] == "int"
    tokens = layer.vocabulary["tokens"][has_mask_id + unknown :]
    return w.filed("vocabulary", layer.name or "tokens", tokens), has_mask_id + unknown, has_mask_id


@writes("IntegerLookup")
def integer_lookup(w: Writer, layer: Layer) -> Var:
    x, unknown, mask = w.ids(layer.x), layer["num_oov_indices"], layer["mask_token"]
    if unknown > 1 and layer["oov_method"] == "farmhash":
        raise Unwritable("with farmhash")
    tokens, _, has_mask_id = _table(w, layer, mask, unknown)
    settings = arguments("unknown=1, mask=None, mask_id=0", unknown, mask, 0 if has_mask_id or mask is None else -1)
    ids = w.line(f"{layer.module('lookup', f'IntegerLookup({tokens}, {settings})')}({x})", x)
    return _encoded(w, layer, ids)


@writes("StringLookup")
def string_lookup(w: Writer, layer: Layer) -> Var:
    unknown, mask = layer["num_oov_indices"], layer["mask_token"]
    if unknown > 1 and layer["salt"]:
        raise Unwritable("with a salt")
    tokens, first, has_mask_id = _table(w, layer, mask, unknown)
    special = f", special={{{mask}: {0 if has_mask_id else -1}}}" if mask is not None else ""
    bucket = f" + fingerprint(token) % {int(unknown)}" * (unknown > 1)
    other = f"lambda token: {int(has_mask_id)}{bucket}" if unknown else "None"
    with w.preparing():
        code = f"look_up({layer.x}, {tokens}, {first}, {other}{special})"
        ids = w.line(code, layer.x, dtype="int64", hint=layer.x.name or "ids")
        return _encoded(w, layer, ids)


@writes("TextVectorization")
def text_vectorization(w: Writer, layer: Layer) -> Var:
    cleaning, split, is_int = layer["standardize"], layer["split"], layer["output_mode"] == "int"
    if isinstance(cleaning, dict) or isinstance(split, dict) or (split is None and layer.x.shape[1:] not in ((), (1,))):
        raise Unwritable("with a function of your own")
    tokens, first, _ = _table(w, layer, "", 1)
    sizes = layer["ngrams"]
    ngrams = (1,) if sizes is None else tuple(range(1, sizes + 1)) if isinstance(sizes, int) else tuple(sizes)
    flags = "lower" in (cleaning or ""), "strip" in (cleaning or ""), split
    options = arguments("lower=True, strip=True, split='whitespace'", *flags)
    options += f", ngrams={Setting('ngrams', ngrams, (1,))}"
    length = f", length={Setting('length', layer['output_sequence_length'], None)}" if is_int else ", padding=-1"
    with w.preparing():
        like = Var((layer.x.shape[0], w.out.shape[-1]), "int64", (True, True), plain(2))
        code = f"vectorize(tokenize({layer.x}, {options}), {tokens}, {first}{length})"
        ids = w.line(code, w.out if is_int else like, hint="tokens")
        return _encoded(w, layer, ids)


@writes("Hashing")
def hashing(w: Writer, layer: Layer) -> Var:
    if layer["salt"] is not None or layer["sparse"]:
        raise Unwritable("with a salt or a sparse result")
    x, mask = w.plain(layer.x), layer["mask_value"] if layer["num_bins"] > 1 else None
    settings = arguments("bins, mask=None", layer["num_bins"], mask)
    if x.dtype != "string":
        return _encoded(w, layer, w.line(f"hash_values({w.ids(x)}, {settings}).to({x}.device)", x, dtype="int64"))
    with w.preparing():
        return _encoded(w, layer, w.line(f"hash_values({x}, {settings})", x, dtype="int64", hint=x.name or "ids"))


@writes("CategoryEncoding")
def category_encoding(w: Writer, layer: Layer) -> Var:
    if layer["sparse"] or layer.kwargs.get("count_weights") is not None:
        raise Unwritable("with these arguments")
    return _encoded(w, layer, w.ids(layer.x))


@writes("Discretization")
def discretization(w: Writer, layer: Layer) -> Var:
    x, edges = w.plain(w.floating(layer.x)), w.constant(np.array(layer["bin_boundaries"], np.float32), "boundaries")
    return _encoded(w, layer, w.line(f"torch.bucketize({x}, {edges}, right=True)", x, dtype="int64"))
