"""Say what it means that no binding fits a Keras step."""

from collections.abc import Callable, Sequence

from parity.pairing.binding import Binding, Choice, Problem
from parity.pairing.board import Board
from parity.pairing.inventory import balance, needs, offers
from parity.pairing.sites import Site
from parity.recording.data import Step

_DIFFERENT, _MISSING = 2, 3  # trouble, where a step that only computes otherwise has 1


def explain(board: Board, remaining: Sequence[Step], may_misfit: Callable[[Site], bool]) -> Choice:
    """`remaining` begins with the step."""
    step = remaining[0]
    if not step.weights:
        return Choice(trouble=1, problems=[Problem("missing-draw")])
    is_trained = any(board.scene.weights[weight].trainable for weight in step.weights.values())
    if step.kind in ("Custom", "Normalization") and not is_trained:
        return Choice(problems=[Problem("constant-weight")])
    if site := _reused(board, step):
        board.put(board.claimed, site)
        tied = Problem("tied-weights", site=site, facts={"tied in": "PyTorch"})
        return Choice(Binding([site]), trouble=_DIFFERENT, problems=[tied])
    if step.kind != "Custom" and (site := _misfit(board, remaining, may_misfit)):
        sites = [site, *_rest_of_layer(board, step, site)]
        binding = Binding(sites, [], site.port, sites[-1].output, [Problem("layer-shape", site=site)])
        board.bind(step, binding, port=True, output="recurrent_kernel" not in step.weights)
        return Choice(binding, trouble=_DIFFERENT)
    return Choice(trouble=_MISSING, problems=[Problem("missing-layer")])


def _reused(board: Board, step: Step) -> Site | None:
    """A site that has run on this step's input already, with another layer's weights."""
    done = (
        s for s in board.sites.all if s.output in board.values and s not in board.claimed and s.op not in board.released
    )
    alike = (site for site in done if needs(board, step)[0] in offers(board, site))
    return next((site for site in alike if any(board.match(tensor, site.port) for tensor in step.inputs)), None)


def _misfit(board: Board, remaining: Sequence[Step], allowed: Callable[[Site], bool]) -> Site | None:
    """A waiting site of the step's family that no later step could use."""
    step, spare = remaining[0], balance(board, remaining)
    family = any(role.endswith(("kernel", "depthwise")) for role in step.weights), "table" in step.weights
    sites = [
        site
        for site in board.open_sites()
        if site.tensors
        and family == ("kernel" in site.slots, site.kind == "embedding")
        and (spare[offers(board, site)[0]] > 0 or needs(board, step)[0] in offers(board, site))
        and allowed(site)
    ]
    return min(sites, key=lambda s: (not any(board.match(t, s.port) for t in step.inputs), s.rank), default=None)


def _rest_of_layer(board: Board, step: Step, site: Site) -> list[Site]:
    """The sites that belong with one of the wrong size: its other direction, or its bias."""
    if "backward_kernel" in step.weights:
        return [other for other in board.sites.at[site.op] if other is not site]
    size = site.slots["kernel"].shape[0] if "kernel" in site.slots else offers(board, site)[0][1]
    added = board.sites.added_bias(site, size) if len(step.weights) > len(site.slots or site.tensors) else None
    return [added[0]] if added else []
