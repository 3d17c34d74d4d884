"""The data flow between the steps of a Keras pass."""

from collections import defaultdict
from collections.abc import Container, Iterable

from parity.recording.data import Pass, Step

_MOVES = (
    "Flatten",
    "Reshape",
    "Permute",
    "Identity",
    "ZeroPadding",
    "Cropping",
    "Dropout",
    "SpatialDropout",
    "Masking",
)
_MOVING_OPS = {"Reshape", "Transpose", "ExpandDims", "Squeeze", "Identity", "Cast", "Pack", "Pad"}


class Flow:
    def __init__(self, run: Pass) -> None:
        self.steps = run.steps
        self.producer: dict[int, int] = {}
        self.users: dict[int, list[int]] = defaultdict(list)
        for index, step in enumerate(run.steps):
            for tensor in step.inputs:
                self.users[tensor].append(index)
            for tensor in step.outputs:
                if tensor not in step.inputs:
                    self.producer.setdefault(tensor, index)

    def upstream(self, tensors: Iterable[int], cuts: Container[int] = ()) -> list[int]:
        """The steps that make `tensors` from `cuts`, depth first in argument order."""
        order: list[int] = []
        seen: set[int] = set()
        stack = [(self.producer.get(t), False) for t in reversed(list(tensors)) if t not in cuts]
        while stack:
            index, finished = stack.pop()
            if index is not None and finished:
                order.append(index)
            elif index is not None and index not in seen:
                seen.add(index)
                stack.append((index, True))
                stack += [(self.producer.get(t), False) for t in reversed(self.steps[index].inputs) if t not in cuts]
        return order


def only_moves(step: Step) -> bool:
    """Its result need not exist in PyTorch, which may pad inside a convolution or keep another layout."""
    if step.kind == "Ops":
        return set(step.settings["ops"]) <= _MOVING_OPS
    return (step.kind.startswith(_MOVES) and "keep" not in step.settings) or (
        step.settings.get("activation") == "linear" and step.kind == "Activation"
    )
