"""Losses that a model's code calls as functions. `source/port/losses.py` writes those that it is compiled with."""

from typing import Any

from parity.translation.code import Setting, arguments
from parity.translation.lines import Var
from parity.translation.registry import writes
from parity.translation.writer import Writer


@writes("binary_crossentropy")
def binary_crossentropy(w: Writer, kind: str, target: Any, output: Any, from_logits: bool = False) -> Var:
    """`F.binary_cross_entropy` raises on a target outside [0, 1], which Keras takes."""
    target, output = w.plain(w.floating(target)), w.plain(output)
    scores = output if from_logits else f"{output}.logit(1e-7)"
    return w.line(f"F.binary_cross_entropy_with_logits({scores}, {target}, reduction='none')")


@writes("tf.nn.sigmoid_cross_entropy_with_logits")
def sigmoid_crossentropy(w: Writer, kind: str, labels: Any, logits: Any) -> Var:
    return binary_crossentropy(w, kind, labels, logits, from_logits=True)


@writes("categorical_crossentropy sparse_categorical_crossentropy")
def crossentropy(w: Writer, kind: str, target: Any, output: Any, from_logits: bool = False, axis: int = -1) -> Var:
    output, dim = w.plain(output), Setting("dim", int(axis))
    if from_logits:
        code = f"{output}.log_softmax({dim})"
    elif kind == "categorical_crossentropy":
        code = f"({output} / {output}.sum({dim}, keepdim=True)).clamp(1e-7, 1 - 1e-7).log()"
    else:  # here Keras clips first, and then normalises
        code = f"{output}.clamp(1e-7, 1 - 1e-7).log().log_softmax({dim})"
    logs = w.line(code, output)
    if kind == "categorical_crossentropy":
        return w.line(f"-({w.plain(target)} * {logs}).sum({dim})")
    ids = w.ids(target)
    column = f"{ids}.unsqueeze({dim})" if ids.rank < output.rank else ids
    return w.line(f"-{logs}.gather({dim}, {column}).squeeze({dim})")


@writes("tf.nn.softmax_cross_entropy_with_logits tf.nn.sparse_softmax_cross_entropy_with_logits")
def softmax_crossentropy(w: Writer, kind: str, labels: Any, logits: Any, axis: int = -1) -> Var:
    return crossentropy(w, "sparse" if "sparse" in kind else "categorical_crossentropy", labels, logits, True, axis)


@writes("tf.nn.weighted_cross_entropy_with_logits")
def weighted_crossentropy(w: Writer, kind: str, labels: Any, logits: Any, weight: Any) -> Var:
    operands = f"{w.plain(logits)}, {w.plain(labels)}, pos_weight={w.plain(w.floating(weight))}"
    return w.line(f"F.binary_cross_entropy_with_logits({operands}, reduction='none')")


@writes("ctc_loss")
def ctc_loss(
    w: Writer, kind: str, target: Any, output: Any, target_length: Any, output_length: Any, mask_index: int
) -> Var:
    logs = f"{w.plain(output)}.log_softmax(-1).transpose(0, 1)"
    operands = f"{logs}, {w.ids(target)}, {w.ids(output_length)}, {w.ids(target_length)}"
    return w.line(f"F.ctc_loss({operands}, {arguments('blank=0', mask_index)}, reduction='none')")
