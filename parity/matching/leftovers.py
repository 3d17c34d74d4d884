"""Decide what weights without a counterpart show.

If one side has values that the other has no room for, a layer is missing or of another size, and that is a mismatch.
If the two sides' leftovers could hold each other's values, they may only lie in a way that was not found. That shows
nothing, so there is no verdict.
"""

import math
from collections import Counter
from dataclasses import dataclass

from parity.errors import CannotPair, some
from parity.layers.code import Custom
from parity.layers.convolution import Convolution, TransposedConvolution
from parity.layers.step import Step
from parity.layers.stepped import SteppedPass
from parity.matching.binding import Pairing
from parity.matching.differences import ConstantWeight, MissingLayer, OtherSize
from parity.matching.sites import Site
from parity.program.graph import Graph
from parity.recording.data import Outline
from parity.torch_side.model import TorchModel

MORE_ROWS = "give more rows as inputs, so that each branch or expert gets some"


@dataclass(frozen=True)
class Leftovers:
    keras: dict[int, Step]  # by weight, the step that uses it
    torch: dict[str, Site]  # by trained tensor that is not wholly paired, the site that uses it

    @classmethod
    def of(cls, pairing: Pairing, run: SteppedPass, model: TorchModel) -> "Leftovers":
        constant = {each.step for each in pairing.differences if isinstance(each, ConstantWeight)}
        steps = [run.steps[index] for index in run.flow.upstream(run.outputs) if index not in constant]
        keras = {w: step for step in steps for w in step.weights.values() if not pairing.map.has_weight(w)}
        used = ((name, site) for site in pairing.sites.all for name in site.tensors)
        return cls(keras, {n: site for n, site in used if model.tensors[n].trainable and not pairing.map.covers(n)})

    def __len__(self) -> int:
        return len(self.keras) + len(self.torch)


def require_proven_differences(pairing: Pairing, run: SteppedPass, outline: Outline, model: TorchModel) -> None:
    """Raise `CannotPair` if the pairing's differences may come only from weights that could not be paired."""
    if not pairing.trouble and not pairing.differences:
        return
    _require_plain_weights(pairing, run, model)
    left = Leftovers.of(pairing, run, model)
    unplaced = (each.step for each in pairing.differences if isinstance(each, MissingLayer | OtherSize))
    steps = [run.steps[index] for index in unplaced if index is not None]
    if steps and (merged := [name for name in model.acted_on_by_mode if not pairing.map.has_tensor(name)]):
        raise CannotPair(
            f"PyTorch's train() method may merge {merged[0]} into other weights, so it cannot be paired",
            "keep the weights apart under eval(), as in training",
            steps[0].layer,
        )
    if steps and (skipped := _skipped(left, pairing, run, model)):
        raise CannotPair(
            f"PyTorch's code follows the values, and no row of the probe reaches {some(skipped, 4)}",
            MORE_ROWS,
        )
    if steps and left.torch and _may_correspond(left, pairing, outline, model):
        paths = ", ".join(outline.weights[weight].path for weight in steps[0].weights.values())
        advice = "give its layout with parity.register_layout" if isinstance(steps[0], Custom) else ""
        raise CannotPair(
            f"no way was found in which PyTorch's {', '.join(list(left.torch)[:4])} could hold {paths}",
            advice or "give it a PyTorch layer of its own, with the same sizes",
            steps[0].layer,
        )


def fed(graph: Graph) -> set[str]:
    """The tensors that meet some data in this call."""
    return _meeting_data(graph, is_empty=False)


def starved(graph: Graph) -> set[str]:
    """The tensors that are applied only to empty selections, so that any code around them would agree with Keras's."""
    return _meeting_data(graph, is_empty=True) - fed(graph) if graph.follows_data else set()


def _meeting_data(graph: Graph, *, is_empty: bool) -> set[str]:
    values = graph.values
    results = ((op, values[op.outputs[0]]) for op in graph.live_ops().values())
    ops = (op for op, result in results if result.varies and (not result.size) == is_empty)
    fixed = [value for op in ops for value in op.inputs if not values[value].varies]
    return {name for start in graph.between(fixed)[1] if (name := values[start].tensor)}


def _skipped(left: Leftovers, pairing: Pairing, run: SteppedPass, model: TorchModel) -> list[str]:
    """The tensors that the port may have left out only on these rows, as a mixture does an expert that gets none.

    Keras's counterparts then have no effect on the same rows. A layer that the port never calls does have one.
    """
    idle = [each for each in run.weight_gradients if each and not (each.samples.any() or each.projections.any())]
    if not pairing.graph.follows_data or not left.keras or len(idle) < len(left.keras):
        return []
    return [name for name, tensor in model.tensors.items() if tensor.trainable and name not in pairing.graph.tensors]


def _require_plain_weights(pairing: Pairing, run: SteppedPass, model: TorchModel) -> None:
    """A stock Keras layer holds its kernel itself, and a reparametrised PyTorch module only what gives one."""
    raw = {w for step in run.steps if isinstance(step, Custom) for w in step.weights.values()}
    for module, names in model.reparametrised.items():
        links = [link for name in names for link in pairing.map.by_tensor.get(name, ())]
        is_used = any(name in pairing.graph.tensors for name in names)
        if is_used and not any(link.weight in raw for link in links):
            raise CannotPair(
                f"{module or 'the model'} computes its weight from other tensors (weight norm, spectral norm or"
                " pruning), and no Keras layer does the same",
                "remove that first, as with parametrize.remove_parametrizations",
            )


def _may_correspond(left: Leftovers, pairing: Pairing, outline: Outline, model: TorchModel) -> bool:
    shapes = {weight: tuple(outline.weights[weight].shape) for weight in left.keras}
    # Code can make one weight from any number of values, so counting proves nothing.
    is_computed = any(isinstance(step, Custom) and len(step.weights) > 1 for step in left.keras.values())
    if is_computed or any(map(pairing.sites.combines_tensors, left.torch.values())):
        return True
    # The same layers on both sides are only in other places.
    layers = Counter((_plain(type(step)), math.prod(shapes[weight])) for weight, step in left.keras.items())
    if layers == Counter((_plain(s.family), math.prod(model.tensors[name].shape)) for name, s in left.torch.items()):
        return False
    keras, torch = _counts(list(shapes.values())), _counts([model.tensors[name].shape for name in left.torch])
    return any(first == second > 0 for first, second in zip(keras, torch, strict=True))


def _plain(family: type[Step]) -> type[Step]:
    """A transposed convolution counts as a plain one, since the binder has tried the one way to exchange the two."""
    return Convolution if family is TransposedConvolution else family


def _counts(shapes: list[tuple[int, ...]]) -> tuple[int, int]:
    """The number of values, and that without the vectors, since one bias can do the work of several."""
    return sum(map(math.prod, shapes)), sum(math.prod(shape) for shape in shapes if len(shape) > 1)
