"""Translate a model's calls into one flat list of lines, node by node."""

import inspect
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.program.calls import NUMBERS, Call, Opaque, Program, Scope, StockCall
from parity.program.nodes import Node, Ref, leaves, substitute
from parity.recording.blueprint import Blueprint, Calls, place
from parity.translation import over_time, simplifying, strings
from parity.translation.code import Text, Unwritable, commas, quoted
from parity.translation.layer import Layer
from parity.translation.lines import Frame, Layout, Member, Var, channels_at, plain
from parity.translation.modes import ONLY, merged
from parity.translation.raw_weights import RawWeights
from parity.translation.registry import Translator, translator_of
from parity.translation.sizes import UNWRITABLE, compared
from parity.translation.wishes import Wishes
from parity.translation.writer import Result, Writer

# Keras wraps raw code between the layers of a functional model in these. They become no class.
_INLINE = ("Operation", "TFOpLambda", "SlicingOpLambda", "InstanceMethod", "InstanceProperty", "ClassMethod")


@dataclass
class Lowered:
    result: Any  # what the model returns, nested as it is
    heads: dict[int, str]  # by output, the softmax or sigmoid that Keras ends in
    masks: dict[int, Var]  # by output


def lower(
    calls: Calls,
    training: Calls | None,
    blueprint: Blueprint,
    raw_weights: RawWeights,
    writer: Writer,
    *,
    logits: bool = False,
    moves_channels: bool = True,
) -> Lowered:
    """Add a whole model's lines to the writer.

    With `logits`, a final softmax or sigmoid is left out. With `moves_channels`, an input is expected with its channels
    where the layers that read it want them.
    """
    modes = [compared(each) for each in (calls, training) if each]
    for mode in modes:
        mode.program = simplifying.simplified(mode.program)
    sized = merged(*modes) if training else modes[0]
    program, heads = sized.program, simplifying.final_activations(sized.program)
    if logits:
        program.nodes = simplifying.without(program.nodes, list(heads.values()))
    lowering = Lowering(program, sized.free, blueprint, raw_weights, writer, moves_channels)
    lowering.nodes(program.nodes[:-1])
    masks = {
        value: mask for node in program.nodes if isinstance(node, Call) for value, mask in node.result_masks.items()
    }
    return Lowered(
        substitute(lowering.resolved(program.nodes[-1].args[0]), (Var, np.ndarray), lowering.returned),
        {position: simplifying.activation_of(node) for position, node in heads.items()},
        {n: lowering.resolved(Ref(masks[value])) for n, value in enumerate(program.outputs) if value in masks},
    )


class Lowering:
    """Gives each node to its translator, and keeps the operand that stands for each value of the program."""

    def __init__(
        self,
        program: Program,
        free: dict[int, tuple[bool, ...]],
        blueprint: Blueprint,
        raw_weights: RawWeights,
        writer: Writer,
        moves_channels: bool,
    ) -> None:
        self._program, self._free, self._blueprint = program, free, blueprint
        self._raw_weights, self.w = raw_weights, writer
        self._wishes = Wishes(program)
        self._modules: dict[str, dict[str, Member]] = defaultdict(dict)
        self._wrappers: dict[str, str] = {}  # a layer that has no name of its own takes its wrapper's
        raw_weights.expect(program, self._modules)
        writer.inputs = [self._input(value) if moves_channels else self._blank(value) for value in program.inputs]
        self._operands: dict[int, Any] = dict(zip(program.inputs, writer.inputs, strict=True))

    def nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node, Scope):
                self._scope(node)
            else:
                with self._attempt(node):
                    self._bind(node, self._translated(node))

    def resolved(self, structure: Any) -> Any:
        """Arguments with an operand for each reference, and with strings that cannot become code."""
        return substitute(quoted(structure), Ref, self._operand)

    def returned(self, operand: Any) -> Var:
        """A result keeps its channels where PyTorch's layers put them. Any other order of axes is undone."""
        x = self.w.tensor(operand)
        return x if x.layout in _usual_layouts(x.rank) else self.w.plain(x)

    def _operand(self, ref: Ref) -> Any:
        if ref.value in self._program.weights:
            return self._raw_weights.read(self._program.weights[ref.value], self.w)
        if ref.value in self._operands:
            return self._operands[ref.value]
        if ref.value not in self._program.constants:
            raise Unwritable("on a value whose origin was not seen")
        array = self._program.constants[ref.value]
        return self.w.static(array) if array.ndim == 0 else array

    def _blank(self, value: int) -> Var:
        """A variable that describes a value as Keras has it."""
        shape, dtype = self._program.values[value].shape, self._program.values[value].dtype
        free = self._free.get(value) or (False,) * len(shape)
        return Var(shape, dtype.removeprefix("python_"), free, plain(len(shape)), is_number=dtype in NUMBERS)

    def _input(self, value: int) -> Var:
        x, position = self._blank(value), self._wishes.channels.get(value)
        layout = channels_at(position, x.rank) if position and (x.is_floating or x.dtype == "uint8") else x.layout
        return x.like(layout=layout) if layout in _usual_layouts(x.rank) else x

    # Nodes.

    @contextmanager
    def _attempt(self, node: Node) -> Iterator[None]:
        """Where the translation fails, one line that raises takes its place."""
        w, count, first = self.w, len(self.w.lines), node.outputs[0] if node.outputs else -1
        wishes, name = self._wishes, self._name(node.scope) if isinstance(node, Call) else ""
        values, takes_any_order = list(map(self._blank, node.outputs)), first in wishes.any_order
        w.result = wanted = Result(values, wishes.channels.get(first), takes_any_order, wishes.images.get(first), name)
        try:
            yield
        except Exception as error:
            if not isinstance(error, Unwritable) and os.environ.get("PARITY_STRICT") == "1":
                raise
            w.take_back(count)
            w.result = wanted
            self._unwritten(node, str(error) if isinstance(error, Unwritable) else "with these arguments")

    def _gap(self, node: Node, detail: str) -> str:
        """What could not be written, and where the user's code has it."""
        name = "" if node.kind == "assume" else node.kind.removeprefix("kernel.")  # the user wrote neither word
        what = node.kwargs["what"] if node.kind == UNWRITABLE else f"{name} {detail}".strip()
        span = node.span or getattr(node, "definition", None)
        where = f"{span.file}:{span.line}" if span else ""
        source = self._blueprint.lines.get(where)
        message = what + (f" at {where}" if where else "") + (f": {source}" if source else "")
        layer = self._name(node.scope) if isinstance(node, Call) else ""
        return f"{message} (the layer {layer})" if layer else message

    def _unwritten(self, node: Node, detail: str) -> None:
        """Call `not_ported` with the node's tensors and weights, so that the user finds them at hand."""
        positions = node.kwargs["weights"] if node.kind == UNWRITABLE else getattr(node, "weights", {}).values()
        known = [value for value in node.inputs if value in self._operands or value in self._program.weights]
        operands = [
            self.w.plain(x) for x in self.resolved(list(map(Ref, known))) if isinstance(x, Var) and not x.is_number
        ]
        operands += [self._raw_weights.read(position, self.w, as_own=True) for position in dict.fromkeys(positions)]
        fresh = [value for value in node.outputs if value not in self._operands]
        targets = list(map(self._blank, fresh))
        code = f"not_ported({commas([Text(self._gap(node, detail)), *operands])})"
        if any(x.dtype == "string" for x in operands):
            with self.w.preparing():
                self.w.add(targets, code, unpacks=len(targets) > 1)
        else:
            self.w.add(targets, code, kind="unwritten" if targets else "effect")
        self._operands.update(zip(fresh, targets, strict=True))

    def _translated(self, node: Node) -> Any:
        if node.outputs and self._program.values[node.outputs[0]].dtype == "string":
            return strings.moved(self.w, node.kind, *self.resolved(node.args))
        translator = translator_of(node)
        if translator is None:
            raise Unwritable
        return self._stock(node, translator) if isinstance(node, StockCall) else self._operation(node, translator)

    def _operation(self, node: Node, translator: Translator) -> Any:
        args, kwargs = self.resolved((node.args, {k: v for k, v in node.kwargs.items() if k not in ("seed", "name")}))
        if any(leaves((args, kwargs), Opaque)):
            raise Unwritable("with an argument that is no tensor and no number")
        try:
            inspect.signature(translator.write).bind(self.w, node.kind, *args, **kwargs)
        except TypeError:
            raise Unwritable("with these arguments") from None
        return translator.write(self.w, node.kind, *args, **kwargs)

    def _stock(self, node: StockCall, translator: Translator) -> Any:
        layer, count = self._layer(node), _count_of_results(node)
        result = translator.write(self.w, layer)
        for value in (value for value in node.outputs[count:] if value not in self._operands):  # the masks that it made
            self._operands[value] = mask = layer.mask or self._blank(value)
            if layer.mask is None:  # this line stays only if something reads the mask
                self.w.add([mask], f"not_ported({Text(f'the mask of {node.kind}')})", kind="unwritten")
        return list(leaves(result, Var)) if count > 1 else result

    def _layer(self, node: Call) -> Layer:
        names, (x, *_) = self._blueprint.names, self.resolved(node.args)
        return Layer(
            node.kind, quoted(node.config), x, self.resolved(node.kwargs), node.weights, self._raw_weights.weights,
            self._modules[node.scope], self._name(node.scope), node.scope in names.attributes,
            node.scope in self._wishes.fixed, len(self._wishes.input_shapes[node.scope]) < 2,
            self._blueprint.vocabularies.get(node.scope, {}),
        )  # fmt: skip

    def _name(self, scope: str) -> str:
        names, outer = self._blueprint.names, self._wrappers.get(scope)
        return names.attributes.get(scope) or names.layers.get(scope) or (self._name(outer) if outer else "")

    def _bind(self, node: Node, result: Any) -> None:
        """Note what stands for each of a node's results, under the name that the user's code gives it."""
        count = _count_of_results(node)
        results = list(result) if count > 1 or (count == 1 and isinstance(result, tuple)) else [result] * count
        self._operands.update(zip(node.outputs[:count], results, strict=True))
        self._name_results(node, results)

    def _name_results(self, node: Node, results: list[Any]) -> None:
        names = self._blueprint.names.variables.get(place(node.span), []) if node.span else []
        is_part = node.kind == "axis_size" or (isinstance(node, Scope) and not node.body)  # of what gets the name
        if len(names) != len(results) or is_part:
            return
        # A translator may hand an older variable on, which keeps its name. Up to two lines may follow a new one.
        made_here = {target for line in self.w.lines[-len(results) - 2 :] for target in line.targets}
        for name, operand in zip(names, results, strict=True):
            if isinstance(operand, Var) and operand in made_here and name != "_":
                operand.name = operand.name or name

    # Scopes.

    def _scope(self, node: Scope) -> None:
        w = self.w
        if node.kind == ONLY:
            outer, w.guard = w.guard, node.config["training"]
            self.nodes(node.body)
            w.guard = outer
        elif node.stock in over_time.KINDS:
            with self._attempt(node):
                self._bind(node, self._over_time(node))
            for value, mask in zip(node.outputs[::-1], node.masks.values(), strict=False):  # it hands masks on
                self._operands.setdefault(value, self._operands.get(mask))
        elif (kind := _class_of(node)) is None:
            self.nodes(node.body)
        else:
            with self._framed(node, kind):
                self.nodes(node.body)

    @contextmanager
    def _framed(self, node: Scope, kind: str) -> Iterator[None]:
        """The lines that are written in here belong to one call of a class."""
        w, names = self.w, self._blueprint.names
        member = self._modules[node.scope].setdefault(kind, Member("", self._name(node.scope)))
        member.is_attribute = node.scope in names.attributes
        frame = Frame(member, kind, not node.custom and node.stock is None, node.config, {}, w.guard)
        given = {names.parameters.get(node.scope, ""): node.args, **node.kwargs}
        for name, argument in given.items():
            found = [self._operands.get(ref.value) for ref in leaves(argument, Ref)]
            label = name if len(found) == 1 and (node.definition or name == "mask") else ""
            frame.parameters |= {x: label for x in found if isinstance(x, Var) and x not in frame.parameters}
        w.frames, w.guard = (*w.frames, frame), None
        try:
            yield
        finally:
            w.frames, w.guard = w.frames[:-1], frame.guard
        frame.results = [self._operands.get(ref.value) for ref in leaves(node.result, Ref)]

    def _over_time(self, node: Scope) -> Any:
        step, inner = node.body[0], [each for each in node.body if isinstance(each, Call)][-1]
        layer, wanted = self._layer(node), self.w.result
        layer.config["is_stock"] = not any(isinstance(each, Scope) and each.kind != "Function" for each in node.body)
        self._wrappers[inner.scope.removesuffix("/activation")] = node.scope

        def one_step(given: Sequence[Var]) -> list[Var]:
            self._operands.update(zip(step.outputs, given, strict=False))
            self.nodes(node.body[1:])
            self.w.result = wanted
            return [self.w.tensor(x) for x in self.resolved(list(leaves(inner.result, Ref)))]

        return over_time.KINDS[str(node.stock)](self.w, layer, list(map(self._blank, step.outputs)), one_step)


def _usual_layouts(rank: int) -> list[Layout]:
    """PyTorch's users expect the channels after the rows, or in a video after the frames."""
    return [channels_at(1, rank), channels_at(2, rank)] if rank > 4 else [channels_at(1, rank)]


def _count_of_results(node: Node) -> int:
    """A layer's masks are among its outputs too, after what it returned."""
    return len(list(leaves(node.result, Ref))) if isinstance(node, Call) else len(node.outputs)


def _class_of(scope: Scope) -> str | None:
    """The name of the class that a scope becomes, or None if its code goes into its caller's."""
    if scope.stock == "Lambda" or scope.kind == "Function":
        name = scope.config.get("function", {})
        name = name.get("config", {}).get("name") if isinstance(name, dict) else name
        return name if scope.definition and name and name != "<lambda>" and len(scope.body) > 1 else None
    return None if scope.kind in _INLINE or (scope.stock == "Bidirectional" and not scope.custom) else scope.kind
