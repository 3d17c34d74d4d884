"""The changes for findings whose fix no graph can show: a size, a mode, or something that the pairing has put right."""

from collections.abc import Callable, Iterator
from typing import Any

from parity.layers.kernel import Kernel
from parity.layers.recurrent import Recurrent
from parity.layers.step import Step
from parity.layers.window import Windowed
from parity.rules.draft import Draft
from parity.rules.operations import is_of
from parity.source.edits import layout, torch_modules
from parity.source.edits.changes import Argument, NewWeight, bypass
from parity.source.edits.proposals import Way, ways_from
from parity.source.edits.settings import UNKNOWN
from parity.source.edits.templates import Verbatim
from parity.source.edits.torch_code import ways_to_make
from parity.source.edits.torch_places import Places

_FOLLOW_MODE = {"training": Verbatim("self.training")}
# For each rule, the arguments that mend it. They are read from Keras's layer, so they need no trial.
_ARGUMENTS: dict[str, Callable[[Draft, Any], dict[str, Any]]] = {
    "kernel-size": lambda draft, _: {"kernel_size": draft.keras},
    "convolution-groups": lambda draft, _: {"groups": draft.keras},
    "attention-heads": lambda draft, _: {"num_heads": draft.keras},
    "attention-batch-first": lambda *_: {"batch_first": True},
    "recurrent-activation": lambda _, step: (
        {"nonlinearity": step.torch_nonlinearity} if step.torch_nonlinearity else {}
    ),
    "recurrent-direction": lambda draft, _: {"bidirectional": True} if draft.keras == 2 else {},
    "missing-scale": lambda *_: {"weight": NewWeight()},
    "missing-bias": lambda *_: {"bias": NewWeight()},
    "dropout-rate": lambda draft, _: {"p": draft.keras} if draft.keras and draft.torch else {},
    "dropout-in-evaluation": lambda *_: _FOLLOW_MODE,
}
_CLASSES = {
    **{f"Conv{n}D{kind}": f"Conv{kind}{n}d" for n in (1, 2, 3) for kind in ("", "Transpose")},
    **{"LSTM": "LSTM", "GRU": "GRU", "SimpleRNN": "RNN"},
    **{"LayerNormalization": "LayerNorm", "RMSNormalization": "RMSNorm", "BatchNormalization": "BatchNorm{}d"},
}
_WIDTHS_OUT = ("out_features", "out_channels", "hidden_size", "embedding_dim")
_WIDTHS_IN = ("in_features", "in_channels", "input_size", "num_features", "num_channels", "normalized_shape")


def certain(places: Places, draft: Draft, step: Step | None, index: int) -> list[list[Way]]:
    """For each change that a finding calls for, the ways to make it."""
    op = places.ops[index]
    arguments = _ARGUMENTS[draft.rule](draft, step) if draft.rule in _ARGUMENTS else {}
    if draft.rule == "norm-mode":
        if places.in_module(index):
            arguments = {} if op.kwargs.get("running_mean") else {"track_running_stats": True}
        elif op.kwargs.get("training") != places.graph.is_training:
            arguments = _FOLLOW_MODE
    if draft.rule == "pooling-window" and isinstance(step, Windowed) and not _has_stride(places, index):
        # A stride that is left out follows the window.
        stride = {} if step.window.stride == draft.keras else {"stride": step.window.stride}
        arguments = {"kernel_size": draft.keras, **stride}
    if draft.rule == "dropout-rate" and not draft.keras:
        # A rate that is handed down to the layer is a setting of the code around it, and is turned off there.
        rates = ways_to_make(places, Argument(index, ("p",), UNKNOWN, 0.0)) if places.in_module(index) else []
        return [rates[:-1] + _removals(places, index)]
    if draft.rule == "dropout-shape" and places.in_module(index):
        rank = len(places.graph.values[op.outputs[0]].shape)
        name = "Dropout" if draft.torch != "dropout" else f"Dropout{rank - 2}d"
        return [ways_from(lambda: torch_modules.use_class(places, index, name))]
    return [ways_to_make(places, Argument(index, (name,), UNKNOWN, new)) for name, new in arguments.items()]


def likely(places: Places, draft: Draft, step: Step | None, index: int) -> list[list[Way]]:
    """The same for changes that only a second check can bear out."""
    op = places.ops[index]
    if draft.rule in ("extra-layer", "precision") and len(places.wiring.data(op)) == 1:
        return [_removals(places, index)]
    if draft.rule == "attention-scale" and op.kind == "scaled_dot_product_attention":
        return [ways_to_make(places, Argument(index, ("scale",), UNKNOWN, None))]
    if draft.rule == "frozen" and draft.keras == "frozen" and places.in_module(index):
        return [ways_from(lambda: torch_modules.freeze(places, f"{op.scope}."))]
    builder = places.constructors.modules[places.constructors.builder(op.scope)]
    if draft.rule == "layer-order" and hasattr(builder, "norm_first"):
        return [ways_to_make(places, Argument(index, ("norm_first",), builder.norm_first, not builder.norm_first))]
    if draft.rule == "layer-type" and step and step.kind in _CLASSES and places.in_module(index):
        name = _CLASSES[step.kind].format(max(len(places.graph.values[op.outputs[0]].shape) - 2, 1))
        return [ways_from(lambda: torch_modules.use_class(places, index, name))]
    if draft.rule == "layer-width" and step and step.table_rows and isinstance(draft.keras, tuple):
        rows = ways_to_make(places, Argument(index, ("num_embeddings",), UNKNOWN, draft.keras[0]))
        return [rows, *(ways_to_make(places, change) for change in _resized(places, index, draft.keras[1]))]
    if draft.rule == "layer-width" and isinstance(step, Kernel | Recurrent) and places.in_module(index):
        width = step.settings.get("units") or step.settings.get("filters")
        return [ways_to_make(places, change) for change in _resized(places, index, width)] if width else []
    return []


def _has_stride(places: Places, index: int) -> bool:
    if not places.in_module(index):
        return places.argument(index, ("stride",)) is not None
    call = places.constructors.call(places.ops[index].scope)
    return bool(call and layout.argument(call, "stride", ("kernel_size", "stride")))


def _removals(places: Places, index: int) -> list[Way]:
    op = places.ops[index]
    return [way for data in places.wiring.data(op)[:1] for way in ways_to_make(places, bypass(op.outputs[0], data))]


def _resized(places: Places, index: int, width: int) -> Iterator[Argument]:
    """Give a layer another width, and so the layers that take its result."""

    def size(at: int, names: tuple[str, ...]) -> tuple[str, Any]:
        module = places.constructors.modules[places.ops[at].scope]
        return next(((n, getattr(module, n)) for n in names if hasattr(module, n) and places.in_module(at)), ("", 0))

    name, old = size(index, _WIDTHS_OUT)
    if old == width:
        return
    yield Argument(index, (name,), old, width)
    pending, seen = [index], {index}
    while pending:
        for user in (user for value in places.ops[pending.pop()].outputs for user in places.wiring.users(value)):
            if user not in seen:
                seen.add(user)
                name, taken = size(user, _WIDTHS_IN)
                yield from [Argument(user, (name,), taken, width)] if taken in (old, (old,)) else []
                pending += [] if is_of(places.ops[user], Kernel | Recurrent) else [user]
