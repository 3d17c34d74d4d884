"""Say what it means that no binding fits a Keras step, or that no step has claimed a PyTorch site."""

from collections.abc import Callable, Iterator, Sequence

from parity.layers.code import Custom
from parity.layers.dropout import Dropout
from parity.layers.embedding import Embedding
from parity.layers.kernel import Kernel
from parity.layers.recurrent import Recurrent
from parity.layers.step import Step
from parity.matching import differences as kinds
from parity.matching import scores
from parity.matching.binders.biases import added_biases
from parity.matching.binding import Binding, Choice
from parity.matching.board import Board
from parity.matching.differences import StructureDifference
from parity.matching.inventory import balance, needs, offers
from parity.matching.sites import Site
from parity.torch_side.model import TorchModel


def explain(board: Board, remaining: Sequence[Step], may_be_misfit: Callable[[Site], bool]) -> Choice:
    """The choice for the first of the `remaining` steps."""
    step = remaining[0]
    if not step.weights:
        return Choice(trouble=scores.OTHER_RESULT, differences=[kinds.MissingDraw()])
    if step.may_be_constant and not any(board.scene.weights[weight].trainable for weight in step.weights.values()):
        return Choice(differences=[kinds.ConstantWeight()])
    if site := _reused(board, step):
        board.claim(site)
        return Choice(Binding([site]), scores.OTHER_LAYER, differences=[kinds.TiedWeights(site=site, in_keras=False)])
    if not isinstance(step, Custom) and (site := _misfit(board, remaining, may_be_misfit)):
        sites = [site, *_rest_of_layer(board, step, site)]
        binding = Binding(sites, [], site.data, sites[-1].output, [kinds.OtherSize(site=site)])
        board.bind(step, binding, force_input=True, force_output=not isinstance(step, Recurrent))
        return Choice(binding, scores.OTHER_LAYER)
    return Choice(trouble=scores.NO_COUNTERPART, differences=[kinds.MissingLayer()])


def _reused(board: Board, step: Step) -> Site | None:
    """A site that has run on this step's input already, with another layer's weights."""
    done = (site for site in board.sites.all if site.output in board.values)
    free = (site for site in done if site not in board.claimed and site.op not in board.released)
    alike = (site for site in free if needs(board, step)[0] in offers(board, site))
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
    lacks_bias = len(step.weights) > len(site.slots or site.tensors)
    return [added.site for added in added_biases(site, size, board.scene) if added.is_direct] if lacks_bias else []


def unclaimed(board: Board, model: TorchModel, known: list[StructureDifference]) -> Iterator[StructureDifference]:
    """The layers and draws that only PyTorch has. Each parameter is named once."""
    explained = {each.site for each in known}
    has_misfit = any(isinstance(each, kinds.OtherSize) for each in known)
    named = set(board.map.fills)
    for site in board.sites.all:
        if not has_misfit and (rest := sorted(set(_read_beyond_links(board, model, site)) - named)):
            named.update(rest)
            yield kinds.ExtraLayer(site=site, tensors=tuple(rest))
        if site in board.claimed and (not site.tensors or site in explained or has_misfit):
            continue
        tensors = ((name, model.tensors[name]) for name in site.tensors if not board.map.has_tensor(name))
        unpaired = [n for n, info in tensors if info.trainable or (info.is_parameter and not _is_constant(board, site))]
        if not site.tensors:
            yield kinds.ExtraDraw(site=site, is_dropout=site.family is Dropout)
        elif not named.issuperset(unpaired):
            named.update(unpaired)
            yield kinds.ExtraLayer(site=site, tensors=tuple(unpaired))


def _read_beyond_links(board: Board, model: TorchModel, site: Site) -> Iterator[str]:
    """The trained tensors of which a layer reads a piece that no Keras weight fills. A copy would zero that piece."""
    for slot in () if site.family is Embedding else site.slots.values():
        is_partial = board.map.has_tensor(slot.tensor) and not board.map.covers(slot.tensor)
        if is_partial and model.tensors[slot.tensor].trainable and not board.map.taken(slot).any():
            yield slot.tensor


def _is_constant(board: Board, site: Site) -> bool:
    """Whether a site's frozen parameters may be constants in Keras's code."""
    return site.is_bare or site.family is Embedding or site in board.claimed or site.output in board.anchors
