"""What a finding calls for in a PyTorch port: the line to cite, and the edits to try."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from parity.checks.options import Options
from parity.measure.plan import Plan
from parity.program.edits import Fix, Rewire, SetArguments
from parity.program.graph import Graph, Op
from parity.program.nodes import Span
from parity.report.data import Side
from parity.rules.draft import Draft
from parity.source.edits import (
    changes,
    torch_gaps,
    torch_guesses,
    torch_idle,
    torch_modules,
    torch_settings,
    torch_training,
)
from parity.source.edits.proposals import Proposal, Remedy, Way, ways_from
from parity.source.edits.reading import given_as
from parity.source.edits.text import Files, NoEdit, Piece
from parity.source.edits.torch_code import ways_to_make
from parity.source.edits.torch_constructors import Constructors
from parity.source.edits.torch_places import RECURRENT_MODULES, Places
from parity.source.edits.wiring import Wiring
from parity.torch_side.losses import UseLoss
from parity.torch_side.model import TorchModel
from parity.torch_side.optimizer_fixes import Freeze, UseOptimizer

# The check would pass with the softmax, and then training with a loss that expects logits would go wrong.
_LEFT_TO_THE_USER = ("output-logits",)
_APPLIED_WITH = {"missing-scale": "*", "missing-bias": "+"}


class TorchPort:
    """`calls` has the user's call of the Python interface, if that is how the check began."""

    side: Side = "torch"

    def __init__(self, model: Any, options: Options, files: Files, calls: tuple[Span, ...] = ()) -> None:
        self._model, self._options, self._files, self._calls = model, options, files, calls
        self._places: dict[int, Places] = {}

    @cached_property
    def constructors(self) -> Constructors:
        given = given_as(self._files, self._calls, "torch_model")
        return Constructors(TorchModel(self._model).module, self._files, given)

    def remedy(self, draft: Draft, plan: Plan) -> Remedy:
        graph = plan.pairing.graph
        if id(graph) not in self._places:
            self._places[id(graph)] = Places(Wiring(graph), self.constructors)
        places, index, proposals = self._places[id(graph)], _position(graph, draft.op), []
        with suppress(NoEdit):
            for proposal in () if draft.rule in _LEFT_TO_THE_USER else self._proposals(places, draft, plan, index):
                if proposal.changes and all(proposal.changes):
                    proposals.append(proposal)
        return Remedy(self._cited(places, draft, plan, index), proposals)

    def _cited(self, places: Places, draft: Draft, plan: Plan, index: int | None) -> Piece | None:
        if in_code := _in_code(places, draft, plan, index):
            return in_code
        if isinstance(draft.bare_fix, UseOptimizer) and (factory := self._written("torch_optimizer")):
            return next(iter(torch_training.optimizer_calls(factory)), factory)
        if draft.op and index is not None and not _in_loss(places.graph, index) and places.in_module(index):
            op = places.ops[index]
            is_called_here = bool(op.calls) and op.calls[0].module == op.scope
            if draft.op.kind == op.kind or not is_called_here:  # a draft at a tap is about the call, if there is one
                return self.constructors.call(self.constructors.builder(op.scope))
        return self._written("torch_loss") if draft.op is None and draft.rule.startswith("loss-") else None

    def _proposals(self, places: Places, draft: Draft, plan: Plan, index: int | None) -> Iterator[Proposal]:
        fix, step = draft.bare_fix, None if draft.step is None else plan.steps[draft.step]
        if draft.torch == "nothing" and _is_lacking(draft):
            index = None  # its operation only comes before the gap, and is not at fault
        if index is not None and (needed := torch_settings.certain(places, draft, step, index)):
            yield Proposal(needed, is_sure=True)
        elif isinstance(fix, SetArguments) and _in_loss(places.graph, fix.op) and places.ops[fix.op].in_module:
            if loss := self._written("torch_loss"):
                way = torch_training.set_loss_arguments(loss, self._options.torch_loss, dict(fix.arguments))
                yield Proposal([[way]], draft.is_tried)
        elif isinstance(fix, Fix):
            needed = [ways_to_make(places, change) for change in changes.changes(fix, places.wiring)]
            yield Proposal(needed, draft.is_tried and not changes.drops_weights(fix, places.graph))
        elif isinstance(fix, Freeze):
            frozen = [list(torch_modules.freeze(places, name)) for name in fix.names]
            yield Proposal(frozen, draft.is_tried)
        elif isinstance(fix, UseLoss) and (loss := self._written("torch_loss")):
            way, is_whole = torch_training.use_loss(loss, fix.code)
            yield Proposal([[way]], draft.is_tried and is_whole)
        elif isinstance(fix, UseOptimizer) and (factory := self._written("torch_optimizer")):
            yield Proposal([ways_from(lambda: torch_training.same_optimizer(factory, fix))], is_sure=False)
            way, is_whole = torch_training.use_optimizer(factory, fix)
            yield Proposal([[way]], draft.is_tried and is_whole)
        if index is not None:
            yield Proposal(torch_settings.likely(places, draft, step, index), is_sure=False)
        yield from (Proposal([[way]], is_sure=False) for way in _guesses(places, draft, plan, index))

    def _written(self, name: str) -> Piece | None:
        passed = given_as(self._files, self._calls, name)
        return torch_training.written(getattr(self._options, name), passed, self._files)


def _in_code(places: Places, draft: Draft, plan: Plan, index: int | None) -> Piece | None:
    """The line for a finding that is about how the layers are connected, and not about an operation of its own."""
    fix, step = draft.bare_fix, draft.step
    if step is not None and _is_lacking(draft):
        return torch_gaps.gap(places, plan, step)
    is_open = step is not None and draft.rule in ("unexplained", "missing-shortcut")
    if is_open and (after := torch_gaps.after_unread(places, plan, step or 0)):
        return after
    if draft.rule == "missing-shortcut" and isinstance(fix, Rewire):
        return torch_gaps.handed_on(places, places.wiring.plain(fix.value))
    if index is None:
        return None
    op = places.ops[index]
    if draft.rule == "tied-weights":
        return next((way.cited for way in torch_idle.in_place_of_shared(places, index)), None)
    if draft.rule in ("unexplained", "wrong-axis") and places.constructors.made[op.scope].kind in RECURRENT_MODULES:
        return places.piece(index)  # its settings were compared, so what it is given is wrong
    return torch_gaps.returned(places) if op.outputs[0] in places.graph.outputs else None


def _guesses(places: Places, draft: Draft, plan: Plan, index: int | None) -> Iterator[Way]:
    if draft.step is not None and (_is_lacking(draft) or draft.rule == "missing-activation"):
        yield from torch_idle.calls(places, plan, draft.step)
        if draft.rule in _APPLIED_WITH:
            yield from torch_idle.parameters(places, plan, draft.step, _APPLIED_WITH[draft.rule])
        yield from torch_idle.in_placeholder(places, plan, draft.step) if _is_lacking(draft) else ()
    elif index is not None and draft.rule == "tied-weights":
        yield from torch_idle.in_place_of_shared(places, index)
    elif index is not None and places.in_module(index):
        if draft.rule == "wrong-input" and (call := places.piece(index)):
            yield from torch_guesses.with_a_neighbour(call, index)
        elif call := places.constructors.call(places.ops[index].scope):
            yield from torch_guesses.without_an_option(call, index)


def _is_lacking(draft: Draft) -> bool:
    """Whether the finding is about a layer that only Keras has, and has no fix that would show where it goes."""
    is_draw = draft.rule in ("dropout-rate", "randomness") and draft.torch in (0, "nothing")
    is_weight = draft.rule in _APPLIED_WITH and draft.torch == "nothing"
    return not draft.is_tried and (is_draw or is_weight or draft.rule == "missing-layer")


def _position(graph: Graph, op: Op | None) -> int | None:
    """Where a draft's operation is. The draft may come from another trace that took the same path."""
    index = graph.values[op.outputs[0]].op if op and op.outputs and op.outputs[0] < len(graph.values) else None
    return index if op and index is not None and graph.ops[index].span == op.span else None


def _in_loss(graph: Graph, index: int) -> bool:
    return graph.is_training and index not in graph.between(graph.outputs)[0]
