"""Say what it means that no binding fits a Keras step."""

from collections.abc import Callable, Sequence

from parity.layers.code import Custom
from parity.layers.embedding import Embedding
from parity.layers.kernel import Kernel
from parity.layers.recurrent import Recurrent
from parity.layers.step import Step
from parity.matching import scores
from parity.matching.binding import Binding, Choice
from parity.matching.board import Board
from parity.matching.differences import ConstantWeight, MissingDraw, MissingLayer, OtherSize, TiedWeights
from parity.matching.inventory import balance, needs, offers
from parity.matching.sites import Site


def explain(board: Board, remaining: Sequence[Step], may_be_misfit: Callable[[Site], bool]) -> Choice:
    """The choice for the first of the `remaining` steps."""
    step = remaining[0]
    if not step.weights:
        return Choice(trouble=scores.OTHER_RESULT, differences=[MissingDraw()])
    if step.may_be_constant and not any(board.scene.weights[weight].trainable for weight in step.weights.values()):
        return Choice(differences=[ConstantWeight()])
    if site := _reused(board, step):
        board.claim(site)
        return Choice(Binding([site]), scores.OTHER_LAYER, differences=[TiedWeights(site=site, in_keras=False)])
    if not isinstance(step, Custom) and (site := _misfit(board, remaining, may_be_misfit)):
        sites = [site, *_rest_of_layer(board, step, site)]
        binding = Binding(sites, [], site.data, sites[-1].output, [OtherSize(site=site)])
        board.bind(step, binding, force_input=True, force_output=not isinstance(step, Recurrent))
        return Choice(binding, scores.OTHER_LAYER)
    return Choice(trouble=scores.NO_COUNTERPART, differences=[MissingLayer()])


def _reused(board: Board, step: Step) -> Site | None:
    """A site that has run on this step's input already, with another layer's weights."""
    done = (site for site in board.sites.all if site.output in board.values)
    unclaimed = (site for site in done if site not in board.claimed and site.op not in board.released)
    alike = (site for site in unclaimed if needs(board, step)[0] in offers(board, site))
    return next((site for site in alike if any(board.match(tensor, site.data) for tensor in step.inputs)), None)


def _misfit(board: Board, remaining: Sequence[Step], allowed: Callable[[Site], bool]) -> Site | None:
    """A waiting site with the step's sort of weights that no later step could use."""
    step, spare = remaining[0], balance(board, remaining)
    sort = isinstance(step, Kernel | Recurrent), isinstance(step, Embedding)
    sites = [
        site
        for site in board.open_sites()
        if site.tensors
        and sort == ("kernel" in site.slots, site.family is Embedding)
        and (spare[offers(board, site)[0]] > 0 or needs(board, step)[0] in offers(board, site))
        and allowed(site)
    ]
    return min(sites, key=lambda s: (not any(board.match(t, s.data) for t in step.inputs), s.rank), default=None)


def _rest_of_layer(board: Board, step: Step, site: Site) -> list[Site]:
    """The sites that belong with one of the wrong size: its other direction, or its bias."""
    if isinstance(step, Recurrent) and len(step.directions) > 1:
        return [other for other in board.sites.at[site.op] if other is not site]
    size = site.slots["kernel"].shape[0] if "kernel" in site.slots else offers(board, site)[0][1]
    added = board.sites.added_bias(site, size) if len(step.weights) > len(site.slots or site.tensors) else None
    return [added[0]] if added else []
