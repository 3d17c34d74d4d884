"""Count what each side has left, to tell a missing layer from an extra one or one of another size."""

from collections import Counter
from collections.abc import Iterator, Sequence

from parity.layers.step import Step
from parity.matching.board import Board
from parity.matching.sites import Site

Item = tuple[str, int]  # a weight or a random draw, and its size


def needs(board: Board, step: Step) -> list[Item]:
    """What a step needs a counterpart for. Biases are too common to count."""
    if not step.weights:
        return [("draw", board.run.tensors[step.outputs[0]].size)]
    weights = (weight for role, weight in step.weights.items() if not role.endswith("bias"))
    return [("weight", board.scene.size(weight)) for weight in weights]


def offers(board: Board, site: Site) -> list[Item]:
    """What a site has that a step could need."""
    if not site.tensors:
        return [("draw", board.graph.values[site.output].size)]
    slots = [slot for role, slot in site.slots.items() if not role.endswith("bias")]
    return [("weight", slot.size) for slot in slots or map(board.sites.tensor_slot, site.tensors)]


def free_sites(board: Board) -> Iterator[Site]:
    return (site for site in board.sites.all if site not in board.claimed and site.output not in board.values)


def balance(board: Board, remaining: Sequence[Step]) -> Counter[Item]:
    """How many more of each item PyTorch has than Keras's remaining steps need. A shared layer counts once."""
    sites = {_identity(site): site for site in free_sites(board)}
    steps = {tuple(step.weights.values()) or id(step): step for step in remaining}
    unbound = (step for step in steps.values() if not any(map(board.map.has_weight, step.weights.values())))
    spare = Counter(item for site in sites.values() for item in offers(board, site))
    spare.subtract(item for step in unbound for item in needs(board, step))
    return spare


def _identity(site: Site) -> object:
    """Something that is equal for the calls of one module."""
    pieces = tuple((slot.tensor, None if slot.is_whole else slot.operand) for slot in site.slots.values())
    return pieces or tuple(site.tensors) or site.op
