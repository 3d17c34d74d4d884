"""Pair one Keras step: try the sites that wait for weights, and keep a binding whose result equals the step's."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from parity.errors import CannotCheck
from parity.pairing import unpaired
from parity.pairing.binding import Binding, Choice, Problem
from parity.pairing.board import Board
from parity.pairing.flow import Flow
from parity.pairing.inventory import balance, free_sites, needs, offers
from parity.pairing.layouts import layout_of
from parity.pairing.lookahead import doubt
from parity.pairing.sites import Site
from parity.recording.data import Step

_FORCED_TRIALS = 24
_UNWANTED = 0.3  # of doubt, so more than another activation after the step


class Chooser:
    def __init__(self, board: Board, pins: Mapping[str, str], preferred: Callable[[Binding], bool] | None) -> None:
        self.board, self.flow, self._pins, self._preferred = board, Flow(board.run), pins, preferred
        # Depth first from the outputs, like the sites, so that both follow operand order and not call order.
        self.units = [index for index in self.flow.upstream(board.run.outputs) if layout_of(board.run.steps[index])]
        self.steps = [board.run.steps[index] for index in self.units]
        self._overtook: dict[Site, int] = {}  # a site that ran early, and the step that had to wait for it

    def release_unwanted(self) -> None:
        """Buffers and draws that no Keras step could claim hold nothing up."""
        board = self.board
        wanted = {item for step in self.steps for item in needs(board, step)}
        for site in board.sites.all:
            if not board.has_parameters(site) and wanted.isdisjoint(offers(board, site)):
                board.release(site)

    def choose(self, position: int, pick: int | None) -> Choice:
        """`pick` names one of the equally likely bindings, in place of the best."""
        board, step = self.board, self.steps[position]
        if step.weights and all(map(board.map.has_weight, step.weights.values())):
            return self._again(position)
        while not (options := self._of_its_kind(position, self._options(step))):
            if not self._clear_way(position):
                return self._unpaired(position)
        likely = [option for option in options if option.port is None or board.match(step.inputs[0], option.port)]
        rivals = likely or [option for option in options if not option.speculative]
        tried = rivals if pick is None or not rivals else [rivals[pick % len(rivals)]]
        choice = (self._agreeing(step, tried) if likely else None) or self._nearest(step, tried)
        if choice is None:
            return self._unpaired(position)
        taken = next(index for index, rival in enumerate(rivals) if rival is choice.binding)
        return replace(choice, options=len(rivals), taken=taken)

    def _agreeing(self, step: Step, options: list[Binding]) -> Choice | None:
        board, found = self.board, []
        for option in options:
            mark = board.bind(step, option)
            if board.has_result(step):
                unwanted = _UNWANTED * (self._preferred is not None and not self._preferred(option))
                found.append(Choice(option, len(option.problems), doubt(board, self.flow, step) + unwanted))
                if not found[-1].doubt or len(options) == 1:
                    return found[-1]
            board.rewind(mark)
        # Some results need not exist in PyTorch at all. Such a binding is taken on trust, unless another agrees.
        trusted = [option for option in options if option.output is None and "recurrent_kernel" not in step.weights]
        found = found or [Choice(option, trouble=len(option.problems)) for option in trusted]
        best = min(found, key=lambda choice: choice.doubt, default=None)
        if best and best.binding:
            board.bind(step, best.binding)
        return best

    def _nearest(self, step: Step, options: list[Binding]) -> Choice | None:
        """Nothing agrees as it stands. Give the step Keras's input, take the nearest, and hand on Keras's output."""
        board, options = self.board, [option for option in options if not option.speculative][:_FORCED_TRIALS]
        if not options:
            return None

        def gap(option: Binding) -> float:
            mark = board.bind(step, option, port=True)
            found = 0.0 if board.has_result(step) else board.gap(step.outputs[0], option.output)
            board.rewind(mark)
            return found if option is options[0] else 2 * found  # the likeliest yields only to a clearly nearer one

        option = min(options, key=gap) if len(options) > 1 else options[0]
        site = option.sites[0]
        is_late = site in self._overtook and site.op in board.released and board.has_parameters(site)
        problems = [Problem("layer-order", site=site, facts={"before": self._overtook[site]})] if is_late else []
        # Of two pairings that both fail here, the likelier one brings more of the input.
        nearness = 0.1 * board.wrong_share(step.inputs[0], option.port)
        board.bind(step, option, port=True, output=True)
        return Choice(option, trouble=1 + len(option.problems), doubt=nearness, problems=problems)

    def _again(self, position: int) -> Choice:
        """A shared layer's later call has already run, unless PyTorch gives it weights of its own."""
        board, step = self.board, self.steps[position]
        for option in () if board.has_result(step) else self._options(step):
            is_free = not any(board.map.has_tensor(link.slot.tensor) for link in option.links)
            if is_free and balance(board, self.steps[position + 1 :])[offers(board, option.sites[0])[0]] > 0:
                board.bind(step, option, port=True, output=True)
                tied = Problem("tied-weights", site=option.sites[0], facts={"tied in": "Keras"})
                return Choice(option, trouble=1, problems=[tied])
        return Choice()

    def _options(self, step: Step) -> list[Binding]:
        board = self.board
        is_loose = step.kind == "Custom" or "table" in step.weights  # it may meet its data late, or bit by bit
        sites = sorted(board.open_sites(claimed=is_loose), key=lambda site: site.rank)
        options = [option for site in sites for option in self._bindings(step, site)]
        if not options:
            late = (s for s in board.sites.all if s.op in board.released or (is_loose and s.kind == "other"))
            options = [
                option for s in late if s.tensors and s not in board.claimed for option in self._bindings(step, s)
            ]
        if len(options) > 1:
            options.sort(key=lambda option: (not (self._preferred and self._preferred(option)), option.speculative))
        return options

    def _bindings(self, step: Step, site: Site) -> list[Binding]:
        layout = layout_of(step)
        return list(layout(step, site, self.board.scene)) if layout and self._may(step, site) else []

    def _of_its_kind(self, position: int, options: list[Binding]) -> list[Binding]:
        """A norm of another kind stands in for this one only if no later Keras norm would go without."""
        if options and all(any(problem.rule == "layer-type" for problem in option.problems) for option in options):
            ours = sum(step.kind.endswith("Normalization") for step in self.steps[position:])
            if ours > sum(site.kind == "norm" for site in free_sites(self.board)):
                return []
        return options

    def _pinned_to(self, step: Step) -> list[str]:
        return [module for layer, module in self._pins.items() if f"{step.layer}/".startswith(f"{layer}/")]

    def _may(self, step: Step, site: Site) -> bool:
        names = [self.board.graph.ops[site.op].place.module, *site.tensors]

        def within(owner: str) -> bool:
            return any(f"{name}.".startswith(f"{owner}.") for name in names)

        mine = self._pinned_to(step)
        return all(map(within, mine)) if mine else not any(map(within, self._pins.values()))

    def _clear_way(self, position: int) -> bool:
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
        self._overtook[blocking] = self.units[position]
        board.release(blocking)
        return True

    def _is_counterpart(self, step: Step, site: Site) -> bool:
        """Any bare bias further on would pass for part of a norm, so bare tensors have to fit it whole."""
        return any(site.kind != "other" or not option.problems for option in self._bindings(step, site))

    def _unpaired(self, position: int) -> Choice:
        step = self.steps[position]

        def may_misfit(site: Site) -> bool:
            return self._may(step, site) and all(option.speculative for option in self._bindings(step, site))

        choice = unpaired.explain(self.board, self.steps[position:], may_misfit)
        if self._pinned_to(step) and any(problem.rule == "missing-layer" for problem in choice.problems):
            raise CannotCheck(
                f"mapping pins the Keras layer {step.layer!r} to a module that cannot take its weights there"
            )
        return choice
