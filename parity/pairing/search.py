"""Pair each weighted Keras step with PyTorch operations, by data flow and values.

The steps are taken depth first from the outputs. A step tries the sites that wait for weights,
and keeps the first binding whose result equals its own. Branches of equal shape pass that test
either way round, so when a later step finds nothing, the latest such ties are tried the other way.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from parity.errors import CannotCheck
from parity.pairing import edits
from parity.pairing.align import Anchor
from parity.pairing.binding import Binding, Problem
from parity.pairing.board import Board
from parity.pairing.flow import Flow
from parity.pairing.layouts import layout_of
from parity.pairing.lookahead import doubt
from parity.pairing.sites import Site
from parity.recording.data import Step

_TIES_TRIED = 8
_TRIALS = 48  # for one failure
_FORCED_TRIALS = 24
_UNPAIRED = 3  # how much worse a step without a counterpart is than one that differs


@dataclass
class Choice:
    mark: int  # the board before it
    binding: Binding | None = None
    options: int = 0  # bindings that were as likely
    taken: int = 1  # which of them, from one
    trouble: int = 0
    doubt: float = 0.0  # decides between pairings of equal trouble
    problems: list[Problem] = field(default_factory=list)


class Search:
    def __init__(
        self,
        board: Board,
        pins: Mapping[str, str],
        preferred: Callable[[Binding], bool] | None,
        ends: Callable[[], int],
    ) -> None:
        self._board, self._scene, self._pins, self._preferred, self._ends = board, board.scene, pins, preferred, ends
        self._steps, self._flow = board.run.steps, Flow(board.run)
        self.units = [i for i in self._flow.upstream(board.run.outputs) if layout_of(self._steps[i])]
        self.choices: list[Choice] = []
        self._overtook: dict[Site, int] = {}  # a site that ran early, and the step that had to wait for it
        self._picks: dict[int, int] = {}
        self._budget = 2000 + 8 * len(self.units)  # steps that may be taken again

    def start(self, inputs: dict[int, Anchor]) -> None:
        """Buffers and draws that no Keras step could claim hold nothing up."""
        board = self._board
        wanted = {size for unit in self.units for size in self._needs(self._steps[unit])}
        for site in board.sites.all:
            if not any(self._scene.tensors[name].is_parameter for name in site.tensors):
                if not wanted.intersection(self._offers(site)):
                    self._release(site)
        board.start(inputs)

    def run(self) -> None:
        while len(self.choices) <= len(self.units):
            self.choices.append(self._choose(len(self.choices)))
            if self.choices[-1].trouble:
                self._reconsider()

    def _reconsider(self) -> None:
        last = len(self.choices) - 1
        ends = self._board.run.outputs if last == len(self.units) else self._steps[self.units[last]].inputs
        ties = [position for position in range(last + 1) if self.choices[position].options > 1]
        upstream = set(self._flow.upstream(ends)) if ties else set()
        ties = sorted(
            ties[-64:], key=lambda position: (position < last and self.units[position] not in upstream, -position)
        )[:_TIES_TRIED]
        singles = [{p: n} for p in ties for n in range(1, self.choices[p].options + 1) if n != self.choices[p].taken]
        doubles = (a | b for a, b in itertools.combinations(singles, 2) if a.keys() != b.keys())
        original = best = current = self._picks
        least = self._cost()
        mended = least - self.choices[last].trouble + 1e-6
        for change in itertools.islice(itertools.chain(singles, doubles), _TRIALS):
            if self._budget < 0 or least <= mended:
                break
            trial = {p: pick for p, pick in original.items() if p < min(change)} | change
            self._retake(current, trial, last)
            current = trial
            if self._cost() < least:
                best, least = trial, self._cost()
        if current != best:
            self._retake(current, best, last)

    def _cost(self) -> float:
        return round(sum(choice.trouble + choice.doubt for choice in self.choices), 6)

    def _retake(self, current: dict[int, int], picks: dict[int, int], last: int) -> None:
        first = min((p for p in current | picks if current.get(p, 0) != picks.get(p, 0)), default=last)
        self._board.rewind(self.choices[first].mark)
        del self.choices[first:]
        self._picks = picks
        self._budget -= last + 1 - first
        for position in range(first, last + 1):
            self.choices.append(self._choose(position))

    def _choose(self, position: int) -> Choice:
        board, choice = self._board, Choice(self._board.mark())
        if position == len(self.units):
            while sites := [site for site in board.open_sites(claimed=True) if site.op not in board.released]:
                self._release(sites[0])
            choice.trouble = self._ends()
            return choice
        step = self._steps[self.units[position]]
        if step.weights and all(map(board.map.has_weight, step.weights.values())):
            return self._again(step, choice)
        while not (options := self._of_its_kind(position, self._options(step))):
            if not self._clear_way(position):
                return self._unpaired(position, choice)
        likely = [option for option in options if option.port is None or board.match(step.inputs[0], option.port)]
        rivals = likely or [option for option in options if not option.speculative]
        pick = self._picks.get(position)
        tried = [rivals[(pick - 1) % len(rivals)]] if pick and rivals else rivals
        agreeing: list[tuple[float, Binding]] = []
        for option in tried if likely else ():
            mark = self._bind(step, option)
            if self._agrees(step):
                agreeing.append((doubt(board, self._flow, step), option))
                if not agreeing[-1][0] or len(tried) == 1:
                    return self._taken(choice, option, rivals, agreeing[-1][0])
            board.rewind(mark)
        # Some results need not exist in PyTorch at all. Such a binding is taken on trust, unless another agrees.
        trusted = [(0.0, o) for o in tried if likely and o.output is None and "recurrent_kernel" not in step.weights]
        if agreeing or trusted:
            least, option = min(agreeing or trusted, key=lambda entry: entry[0])
            self._bind(step, option)
            return self._taken(choice, option, rivals, least)
        tried = [option for option in tried if not option.speculative]
        return self._force(step, tried, rivals, choice) if tried else self._unpaired(position, choice)

    def _taken(self, choice: Choice, option: Binding, rivals: list[Binding], doubt: float) -> Choice:
        taken = next(index for index, rival in enumerate(rivals, 1) if rival is option)
        return replace(
            choice, binding=option, options=len(rivals), taken=taken, trouble=len(option.problems), doubt=doubt
        )

    def _options(self, step: Step) -> list[Binding]:
        board, layout = self._board, layout_of(step)
        assert layout is not None
        by_name = step.kind == "Custom" or "table" in step.weights  # these may meet their data late, or bit by bit
        sites = sorted(board.open_sites(claimed=by_name), key=lambda site: site.rank)
        options = [option for site in sites if self._may(step, site) for option in layout(step, site, self._scene)]
        if not options:
            late = (s for s in board.sites.all if s.op in board.released or (by_name and s.kind == "other"))
            late = (s for s in late if s not in board.claimed and s.tensors and self._may(step, s))
            options = [option for site in late for option in layout(step, site, self._scene)]
        if len(options) > 1:
            options.sort(key=lambda o: (not (self._preferred and self._preferred(o)), o.speculative))
        return options

    def _of_its_kind(self, position: int, options: list[Binding]) -> list[Binding]:
        """A norm of another kind stands in for this one only if no later Keras norm would go without."""
        if options and all(any(problem.rule == "layer-type" for problem in option.problems) for option in options):
            ours = sum(self._steps[unit].kind.endswith("Normalization") for unit in self.units[position:])
            if ours > sum(site.kind == "norm" for site in self._free_sites()):
                return []
        return options

    def _may(self, step: Step, site: Site) -> bool:
        module = self._board.graph.ops[site.op].place.module
        names = [module, *site.tensors]

        def within(owner: str) -> bool:
            return any(name == owner or name.startswith(f"{owner}.") for name in names)

        mine = [m for layer, m in self._pins.items() if f"{step.layer}/".startswith(f"{layer}/")]
        return all(map(within, mine)) if mine else not any(map(within, self._pins.values()))

    def _bind(self, step: Step, binding: Binding, *, port: bool = False, output: bool = False) -> int:
        """Returns the mark that undoes it."""
        board, mark = self._board, self._board.mark()
        if binding.port is not None and self._board.run.tensors[step.inputs[0]].dtype.kind == "f":
            anchor = (board.arrival if port else board.match)(step.inputs[0], binding.port)
            if anchor:
                board.pin(binding.port, anchor)
        board.bind(binding, step.outputs[0] if output else None)
        return mark

    def _agrees(self, step: Step) -> bool:
        return any(tensor in self._board.found for tensor in step.outputs) and step.kind != "Noise"

    def _force(self, step: Step, options: list[Binding], rivals: list[Binding], choice: Choice) -> Choice:
        """Nothing agrees as it stands. Give the step Keras's input, take the nearest, and hand on Keras's output."""
        board = self._board

        def gap(option: Binding) -> float:
            mark = self._bind(step, option, port=True)
            found = 0.0 if self._agrees(step) else self._gap(step.outputs[0], option.output)
            board.rewind(mark)
            return found

        option = min(options[:_FORCED_TRIALS], key=gap) if len(options) > 1 else options[0]
        site = option.sites[0]
        is_late = site in self._overtook and site.op in board.released
        is_late = is_late and any(self._scene.tensors[name].is_parameter for name in site.tensors)
        problems = [Problem("layer-order", site=site, facts={"before": self._overtook[site]})] if is_late else []
        # Of two pairings that both fail here, the one that brings the nearer input is likelier.
        nearness = 0.1 * min(self._gap(step.inputs[0], option.port), 1.0)
        self._bind(step, option, port=True, output=True)
        return replace(
            self._taken(choice, option, rivals, nearness), trouble=1 + len(option.problems), problems=problems
        )

    def _gap(self, tensor: int, value: int | None) -> float:
        anchor = self._board.arrival(tensor, value)
        if anchor is None or value is None:
            return math.inf
        return self._board.aligner.gap(tensor, anchor.arrangement, self._board.values[value])

    def _again(self, step: Step, choice: Choice) -> Choice:
        """A shared layer's later call has already run, unless PyTorch gives it weights of its own."""
        if not self._agrees(step):
            for option in self._options(step):
                is_free = not any(self._board.map.has_tensor(link.slot.tensor) for link in option.links)
                if is_free and not self._is_wanted(option.sites[0], len(self.choices) + 1):
                    self._bind(step, option, port=True, output=True)
                    tied = Problem("tied-weights", site=option.sites[0], facts={"tied in": "Keras"})
                    return replace(choice, binding=option, trouble=1, problems=[tied])
        return choice

    def _needs(self, step: Step) -> list[tuple[str, int]]:
        """What a step takes from the PyTorch side, in the terms of `_offers`. Biases are too common to count."""
        if not step.weights:
            return [("draw", self._board.run.tensors[step.outputs[0]].size)]
        weights = (weight for role, weight in step.weights.items() if not role.endswith("bias"))
        return [("weight", math.prod(self._scene.weights[weight].shape)) for weight in weights]

    def _offers(self, site: Site) -> list[tuple[str, int]]:
        if not site.tensors:
            return [("draw", self._board.graph.values[site.output].size)]
        slots = [slot for role, slot in site.slots.items() if not role.endswith("bias")]
        return [("weight", slot.size) for slot in slots or map(self._board.sites.tensor_slot, site.tensors)]

    def _balance(self, position: int) -> Counter[tuple[str, int]]:
        """How many more of each thing PyTorch has left than Keras's remaining steps need."""
        board = self._board
        free = {_identity(site): site for site in self._free_sites()}
        steps = {tuple(self._steps[unit].weights.values()) or unit: self._steps[unit] for unit in self.units[position:]}
        balance = Counter(thing for site in free.values() for thing in self._offers(site))
        balance.subtract(
            thing
            for step in steps.values()
            if not any(map(board.map.has_weight, step.weights.values()))
            for thing in self._needs(step)
        )
        return balance

    def _free_sites(self) -> Iterator[Site]:
        board = self._board
        return (s for s in board.sites.all if s not in board.claimed and s.output not in board.values)

    def _is_wanted(self, site: Site, position: int) -> bool:
        return self._balance(position)[self._offers(site)[0]] <= 0

    def _clear_way(self, position: int) -> bool:
        """If the step's counterpart waits behind layers that Keras does not have here, let the first of them run."""
        board, step = self._board, self._steps[self.units[position]]
        need, layout = self._needs(step)[0], layout_of(step)
        if self._balance(position)[need] < 0 or layout is None:
            return False
        for site in self._free_sites():
            if need in self._offers(site) and self._may(step, site) and site not in board.waiting:
                if site.tensors and not next(layout(step, site, self._scene), None):
                    continue
                upstream = set(board.graph.between([site.output], board.values)[0])
                blocking = [
                    s for s in board.open_sites(claimed=True) if s.op in upstream and s.op not in board.released
                ]
                if blocking and (step.weights or not blocking[0].tensors):
                    self._overtook[blocking[0]] = self.units[position]
                    self._release(blocking[0])
                    return True
                return False
        return False

    def _release(self, site: Site) -> None:
        if site.kind == "dropout":
            self._board.edit(partial(edits.skip_dropout, site.op), site.op)
        self._board.release(site)

    def _unpaired(self, position: int, choice: Choice) -> Choice:
        board, step = self._board, self._steps[self.units[position]]
        if not step.weights:
            return replace(choice, trouble=1, problems=[Problem("missing-draw")])
        if step.kind in ("Custom", "Normalization") and not any(
            self._scene.weights[w].trainable for w in step.weights.values()
        ):
            return replace(choice, problems=[Problem("constant-weight")])
        balance = self._balance(position)
        for site in board.sites.all:  # it has run already, on another layer's weights
            if site not in board.claimed and site.output in board.values and site.op not in board.released:
                if self._needs(step)[0] in self._offers(site) and board.match(step.inputs[0], site.port):
                    board.put(board.claimed, site)
                    tied = Problem("tied-weights", site=site, facts={"tied in": "PyTorch"})
                    return replace(choice, binding=Binding([site]), trouble=_UNPAIRED - 1, problems=[tied])
        has_kernel = any(role.endswith(("kernel", "depthwise")) for role in step.weights)
        for site in sorted(
            board.open_sites(),
            key=lambda site: (not any(board.match(tensor, site.port) for tensor in step.inputs), site.rank),
        ):
            alike = has_kernel == ("kernel" in site.slots) and ("table" in step.weights) == (site.kind == "embedding")
            spare = site.tensors and (balance[self._offers(site)[0]] > 0 or self._needs(step)[0] in self._offers(site))
            fits = next(layout_of(step)(step, site, self._scene), None)  # type: ignore[misc]
            if (
                alike
                and spare
                and not (fits and not fits.speculative)
                and step.kind != "Custom"
                and self._may(step, site)
            ):
                sites = [site, *self._rest_of_layer(step, site)]
                binding = Binding(sites, [], site.port, sites[-1].output, [Problem("layer-shape", site=site)])
                self._bind(step, binding, port=True, output="recurrent_kernel" not in step.weights)
                return replace(choice, binding=binding, trouble=_UNPAIRED - 1)
        if any(f"{step.layer}/".startswith(f"{layer}/") for layer in self._pins):
            raise CannotCheck(
                f"mapping pins the Keras layer {step.layer!r} to a module that cannot take its weights there"
            )
        return replace(choice, trouble=_UNPAIRED, problems=[Problem("missing-layer")])

    def _rest_of_layer(self, step: Step, site: Site) -> list[Site]:
        """The sites that belong with one of the wrong size: its other direction, its bias, or the rest of a norm."""
        sites = self._board.sites
        if "backward_kernel" in step.weights:
            return [other for other in sites.at[site.op] if other is not site]
        size = site.slots["kernel"].shape[0] if "kernel" in site.slots else self._offers(site)[0][1]
        added = sites.added_bias(site, size) if len(step.weights) > len(site.slots or site.tensors) else None
        return [added[0]] if added else []


def _identity(site: Site) -> object:
    """The calls of one shared module count once."""
    pieces = tuple((slot.tensor, None if slot.is_whole else slot.operand) for slot in site.slots.values())
    return pieces or tuple(site.tensors) or site.op
