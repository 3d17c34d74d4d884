"""Pair one Keras step: try the sites that wait for weights, and keep a binding whose result equals the step's."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from parity.errors import CannotCheck
from parity.layers.code import Custom
from parity.layers.dropout import Dropout
from parity.layers.embedding import Embedding
from parity.layers.norms import Norm
from parity.layers.recurrent import Recurrent
from parity.layers.step import Step
from parity.matching import binders, scores, unpaired
from parity.matching.binders import pieces
from parity.matching.binding import Binding, Choice
from parity.matching.board import Board
from parity.matching.differences import MissingLayer, OtherOrder, OtherType, StructureDifference, TiedWeights
from parity.matching.inventory import balance, free_sites, needs, offers
from parity.matching.lookahead import doubt
from parity.matching.pins import allow, pinned_modules
from parity.matching.sites import Site

Preference = Callable[[Binding], bool]


class Chooser:
    """`pins` is the user's `mapping`. `preferred` breaks ties between bindings that the values cannot tell apart.

    With `in_pieces`, a step that fits no site as a whole is offered to `binders.pieces`.
    """

    def __init__(self, board: Board, pins: Mapping[str, str], preferred: Preference | None, *, in_pieces: bool) -> None:
        self.board, self._pins, self._preferred, self._in_pieces = board, pins, preferred, in_pieces
        run = board.run
        # Depth first from the outputs, like the sites, so that both follow operand order and not call order.
        self.indices = [index for index in run.flow.upstream(run.outputs) if binders.needs_binding(run.steps[index])]
        self.steps = [run.steps[index] for index in self.indices]
        self._overtaken: dict[Site, int] = {}  # for a site that ran early, the step that had to wait for it

    def release_unwanted(self) -> None:
        """Release the buffers and draws that no Keras step could claim, so that they hold nothing up."""
        board = self.board
        wanted = {item for step in self.steps for item in needs(board, step)}
        for site in board.sites.all:
            if not board.has_parameters(site) and wanted.isdisjoint(offers(board, site)):
                board.release(site)

    def choose(self, position: int, pick: int | None) -> Choice:
        """Bind `self.steps[position]`. `pick` names one of the equally likely bindings, in place of the best."""
        board, step = self.board, self.steps[position]
        if step.weights and all(map(board.map.has_weight, step.weights.values())):
            return self._called_again(position)
        while not (options := self._unless_norm_is_needed_later(position, self._options(position))):
            if not self._release_blocking_site(position):
                return self._unpaired(position)
        likely = [option for option in options if self._is_likely(step, option)]
        if self._may_be_drawn_by_hand(position) and all(
            option.differences and not board.match(step.inputs[0], option.sites[0].data) for option in options
        ):
            return self._unpaired(position)
        rivals = likely or [option for option in options if not option.speculative]
        if len(rivals) > 1 and any(rival.is_guess for rival in rivals):
            rivals = self._true_ties(step, _distinct(rivals))
        elif isinstance(step, Recurrent):
            rivals = _distinct(rivals)
        tried = rivals if pick is None or not rivals else [rivals[pick % len(rivals)]]
        choice = (self._agreeing(step, tried) if likely else None) or self._nearest(step, tried)
        if choice is None:
            return self._unpaired(position)
        taken = next(index for index, rival in enumerate(rivals) if rival is choice.binding)
        return replace(choice, options=len(rivals), taken=taken)

    def _may_be_drawn_by_hand(self, position: int) -> bool:
        """Whether a dropout may be a mask of the port's own, since later steps need all of PyTorch's dropouts."""
        board, step = self.board, self.steps[position]
        if not isinstance(step, Dropout) or all(op.kind != "random" for op in board.graph.ops):
            return False
        return balance(board, self.steps[position:])[needs(board, step)[0]] < 0

    def _true_ties(self, step: Step, options: list[Binding]) -> list[Binding]:
        """The options that give the step's result, or all if none does."""
        board = self.board

        def gives_result(option: Binding) -> bool:
            mark = board.bind(step, option)
            # A result of zeros, as from a first state, is never an anchor. It still rules out any that is not zero.
            found = board.has_result(step) or board.match(step.outputs[0], option.sites[0].output) is not None
            board.rewind(mark)
            return found

        return list(filter(gives_result, options)) or options

    def _agreeing(self, step: Step, options: list[Binding]) -> Choice | None:
        """Of the bindings that give the step's result, take the one with the least doubt (see `scores.py`)."""
        board, found = self.board, []
        for option in options:
            mark = board.bind(step, option)
            if board.has_result(step):
                unwanted = scores.NOT_PREFERRED * (self._preferred is not None and not self._preferred(option))
                found.append(Choice(option, _trouble(option), doubt(board, step) + unwanted))
                if not found[-1].doubt or len(options) == 1:
                    return found[-1]
            board.rewind(mark)
        # Some results need not exist in PyTorch at all. Such a binding is taken on trust, unless another agrees.
        trusted = [option for option in options if option.output is None and not _always_has_result(step)]
        found = found or [Choice(option, _trouble(option)) for option in trusted]
        best = min(found, key=lambda choice: choice.doubt, default=None)
        if best and best.binding:
            board.bind(step, best.binding)
        return best

    def _nearest(self, step: Step, options: list[Binding]) -> Choice | None:
        """When no binding agrees, give each Keras's input, take the nearest, and hand Keras's output on."""
        board, options = self.board, [option for option in options if not option.speculative][: scores.FORCED_BINDINGS]
        if not options:
            return None

        def gap(option: Binding) -> float:
            if option.data is None and option.output is None:  # it has failed already, and nothing can be measured
                return math.inf
            mark = board.bind(step, option, force_input=True)
            found = 0.0 if board.has_result(step) else board.gap(step.outputs[0], option.output)
            board.rewind(mark)
            return found if option is options[0] else scores.RIVAL_HANDICAP * found

        option = min(options, key=gap) if len(options) > 1 else options[0]
        site, differences = option.sites[0], list[StructureDifference]()
        if site in self._overtaken and site.op in board.released and board.has_parameters(site):
            differences.append(OtherOrder(site=site, overtaken=self._overtaken[site]))
        wrong_input = scores.WRONG_INPUT * board.wrong_share(step.inputs[0], option.data)
        board.bind(step, option, force_input=True, force_output=True)
        return Choice(option, scores.OTHER_RESULT + _trouble(option), wrong_input, differences)

    def _called_again(self, position: int) -> Choice:
        """A shared layer's later call has run by itself, unless PyTorch gives it weights of its own."""
        board, step = self.board, self.steps[position]
        if board.has_result(step):
            return Choice()
        for option in self._options(position):
            is_free = not any(board.map.has_tensor(link.slot.tensor) for link in option.links)
            if is_free and balance(board, self.steps[position + 1 :])[offers(board, option.sites[0])[0]] > 0:
                board.bind(step, option, force_input=True, force_output=True)
                tied = TiedWeights(site=option.sites[0], in_keras=True)
                return Choice(option, scores.OTHER_RESULT, differences=[tied])
        return Choice()

    def _options(self, position: int) -> list[Binding]:
        """The bindings at the sites that wait, or failing those at sites that have run already."""
        board, step = self.board, self.steps[position]
        is_loose = isinstance(step, Custom | Embedding)  # such weights may meet their data late, or bit by bit
        waiting = sorted(board.open_sites(claimed=True), key=lambda site: site.rank)
        sites = [site for site in waiting if is_loose or site not in board.claimed or self._has_free_layer(site)]
        options = [option for site in sites for option in self._bindings(step, site)]
        fitting = [option for option in options if not option.speculative]
        if self._in_pieces and not any(self._is_likely(step, option) for option in fitting):
            # Beside a layer that fits but has other data, only a piece that has the right data is a rival.
            found = self._pieces(position, waiting)
            options += [piece for piece in found if not fitting or board.match(step.inputs[0], piece.data)]
        if not options:
            late = (site for site in board.sites.all if site.op in board.released or (is_loose and site.is_bare))
            free = (site for site in late if site.tensors and site not in board.claimed)
            options = [option for site in free for option in self._bindings(step, site)]
        if not options and self._in_pieces:  # a site that takes several steps' data still waits for the rest
            options = self._pieces(position, [site for site in board.sites.all if site.output not in board.values])
        if len(options) > 1:
            options.sort(key=lambda option: (not (self._preferred and self._preferred(option)), option.speculative))
        return options

    def _is_likely(self, step: Step, option: Binding) -> bool:
        """Whether the binding's site gets the step's input, as far as that can be seen."""
        return option.data is None or self.board.match(step.inputs[0], option.data) is not None

    def _has_free_layer(self, site: Site) -> bool:
        """A layer that is applied to a weight, such as a table of positions, is claimed first for that weight."""
        return bool(site.slots) and site.data is None and all(map(self.board.map.is_free, site.slots.values()))

    def _pieces(self, position: int, sites: list[Site]) -> list[Binding]:
        """The bindings to pieces at these sites, other than layers that a later step needs as a whole."""
        board, step = self.board, self.steps[position]
        spare = balance(board, self.steps[position + 1 :])

        def is_spare(site: Site) -> bool:
            is_layer = site not in board.claimed and site.slots and all(slot.is_whole for slot in site.slots.values())
            return not is_layer or spare[offers(board, site)[0]] > 0

        roomy = (site for site in sites if board.has_room(site) and self._is_allowed(step, site) and is_spare(site))
        each = [pieces.bindings(step, site, board.scene) for site in roomy]
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*each)))
        return list(itertools.islice(in_turn, scores.LOOSE_BINDINGS))

    def _bindings(self, step: Step, site: Site) -> list[Binding]:
        return list(binders.bindings(step, site, self.board.scene)) if self._is_allowed(step, site) else []

    def _unless_norm_is_needed_later(self, position: int, options: list[Binding]) -> list[Binding]:
        """Drop the options if all are norms of another kind, and PyTorch has too few norms left to spare one."""
        if options and all(any(isinstance(d, OtherType) for d in option.differences) for option in options):
            needed = sum(isinstance(step, Norm) for step in self.steps[position:])
            if needed > sum(issubclass(site.family, Norm) for site in free_sites(self.board)):
                return []
        return options

    def _is_allowed(self, step: Step, site: Site) -> bool:
        return allow(self._pins, step, [self.board.graph.ops[site.op].scope, *site.tensors])

    def _release_blocking_site(self, position: int) -> bool:
        """If the step's counterpart waits behind layers that Keras does not have here, let the first of them run."""
        board, step = self.board, self.steps[position]
        need = needs(board, step)[0]
        if balance(board, self.steps[position:])[need] < 0:
            return False
        later = (site for site in free_sites(board) if site not in board.waiting and need in offers(board, site))
        site = next((site for site in later if not site.tensors or self._is_counterpart(step, site)), None)
        upstream = set(board.graph.between([site.output], board.values)[0]) if site else set()
        blocking = next((site for site in board.blocked() if site.op in upstream), None)
        if blocking is None or (blocking.tensors and not step.weights):
            return False
        self._overtaken[blocking] = self.indices[position]
        board.release(blocking)
        return True

    def _is_counterpart(self, step: Step, site: Site) -> bool:
        """Whether the site can take the step. A bare site must fit exactly, or any bias would pass for a norm."""
        return any(not site.is_bare or not option.differences for option in self._bindings(step, site))

    def _unpaired(self, position: int) -> Choice:
        step = self.steps[position]

        def may_be_misfit(site: Site) -> bool:
            return self._is_allowed(step, site) and all(option.speculative for option in self._bindings(step, site))

        choice = unpaired.explain(self.board, self.steps[position:], may_be_misfit)
        if pinned_modules(self._pins, step) and any(isinstance(each, MissingLayer) for each in choice.differences):
            raise CannotCheck(
                f"mapping pins the Keras layer {step.layer!r} to a module that cannot take its weights there"
            )
        return choice


def _distinct(options: list[Binding]) -> list[Binding]:
    """Leave out repeats. Each turn of a loop proposes the same links, and so does each layer of a hand-written cell."""
    first: dict[object, Binding] = {}
    for option in options:
        first.setdefault((option.data, frozenset(link.key for link in option.links)), option)
    return list(first.values())


def _always_has_result(step: Step) -> bool:
    return isinstance(step, Recurrent) and not step.is_one_step


def _trouble(binding: Binding) -> int:
    return scores.OTHER_RESULT * len(binding.differences)
