"""Put a port's whole module together, from a blueprint."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity.program.nodes import leaves, substitute
from parity.recording.blueprint import Blueprint, Loss
from parity.recording.data import Array, Outline
from parity.source.port import classes, describing, helpers, repeats
from parity.source.port.blocks import Method, inputs_of, nested
from parity.source.port.initializing import initialize
from parity.source.port.losses import Term, loss_function
from parity.source.port.names import GLOBALS, Namespace, identifier
from parity.source.port.optimizers import optimizer_function, parameter_settings
from parity.source.port.polish import polished, tidied
from parity.source.port.statements import function
from parity.torch_side import written
from parity.translation.code import Code, Text, parsed, quoted
from parity.translation.lines import Frame, Line, Member, Stored, Var, needed
from parity.translation.lowering import lower
from parity.translation.raw_weights import RawWeights
from parity.translation.writer import Writer

_MOST_IN_SOURCE = 1000  # numbers in constants; more go into a file


@dataclass
class Module:
    text: str  # not formatted yet
    stored: dict[str, Stored]  # by key in the state dict
    data: dict[str, dict[str, Any]]  # what the code reads from files beside it, by the file's middle name
    unwritten: list[str]


def module(
    blueprint: Blueprint, outline: Outline, weight: Callable[[int], Array], *, logits: bool, trains: bool
) -> Module:
    """With `trains`, a compiled model gets its loss and its optimizer."""
    return _Assembly(blueprint, outline, RawWeights(outline.weights, weight, blueprint), logits, trains).module()


class _Assembly:
    def __init__(
        self, blueprint: Blueprint, outline: Outline, raw_weights: RawWeights, logits: bool, trains: bool
    ) -> None:
        self._blueprint, self._outline, self._raw_weights, self._logits = blueprint, outline, raw_weights, logits
        self._w = Writer(outline.precision, is_keras_2=blueprint.is_keras_2)
        self._lowered = lower(blueprint.inference, blueprint.training, blueprint, raw_weights, self._w, logits=logits)
        has_loss = any(blueprint.losses) or (bool(self._w.losses) and not blueprint.has_own_step)
        self._trains = trains and has_loss and bool(blueprint.settings["optimizer"])
        self._outputs: list[Var] = list(leaves(self._lowered.result, Var))
        self._extras = self._extra_outputs()

    def module(self) -> Module:
        result = self._result()
        lines = needed(self._w.lines, list(leaves(result, Var)))
        preparation = [line for line in lines if line.kind == "preparation"]
        lines = [line for line in lines if line.kind != "preparation"]
        inputs, root = self._inputs(preparation, lines), self._root(lines)
        blocks = nested(lines, root, inputs, substitute(result, Var, lambda x: x.original))
        reserved = GLOBALS | _reserved([*preparation, *lines])
        names = Namespace(reserved)
        repeats.fold(blocks)
        code = classes.define(blocks, names, root.member)
        defined, stored = names.taken - reserved, root.member.stored
        code += self._build(code, root.member, defined)
        code += [self._torch_inputs(preparation, inputs, names)] if preparation else []
        code += self._training(stored, names) if self._trains else []
        text = self._text(code, defined, self._docstring(None if preparation else inputs, root))
        data = {file: content for file, content in self._w.data.items() if f".{file}.json" in text}
        return Module(text, stored, data, _gaps(text))

    def _build(self, code: list[ast.stmt], root: Member, defined: set[str]) -> list[ast.stmt]:
        """`build`, and any `initialize` that it needs. The model is built here once, to learn its parameters."""
        model = root.constructor.source() + ".double()" * (self._w.precision == "float64")
        bare = ast.parse(f"def build(): return {model}").body
        places = written.places(self._text([*code, *bare], defined), self._w.data, defined)
        drawing = initialize(places, root.stored, self._blueprint.initial)
        if drawing is None:
            return bare
        is_short = "(" not in model.removesuffix("()")
        body = f"return initialize({model})" if is_short else f"model = {model}; return initialize(model)"
        return ast.parse(f"{drawing}\ndef build(): {body}").body

    def _text(self, code: list[ast.stmt], defined: set[str], docstring: str = "") -> str:
        """A whole file for this code. `defined` are the names of its classes, for which no helper is copied."""
        code = ast.parse("\n".join(map(_unparsed, code))).body
        if "CONSTANTS" in helpers.names_in(code) and not self._has_many_constants:
            code = [*ast.parse(f"CONSTANTS = {self._w.data['constants']}").body, *code]
            defined = {*defined, "CONSTANTS"}
        body = helpers.with_helpers(list(map(polished, code)), defined)
        head = [ast.Expr(ast.Constant(docstring))] if docstring else []
        return tidied(_unparsed(ast.Module([*head, *body], [])))

    @property
    def _has_many_constants(self) -> bool:
        return sum(map(np.size, self._w.data["constants"].values())) > _MOST_IN_SOURCE

    # What the model takes and returns.

    def _extra_outputs(self) -> dict[str, Var]:
        """A loss sees only what the model returns, so its masks and what it adds to the loss are returned too."""
        w, losses = self._w, self._blueprint.losses if self._trains else []
        masked = [n for n, loss in enumerate(losses) if loss and n in self._lowered.masks and self._outputs[n].rank > 2]
        extras = {f"mask{n if len(masked) > 1 else ''}": self._lowered.masks[n] for n in masked}
        if len(w.losses) > 1:
            extras["added_loss"] = w.line(" + ".join(map(repr, w.losses)), w.losses[0])
        elif w.losses:
            extras["added_loss"] = w.losses[0]
        return extras

    def _result(self) -> Any:
        result = self._lowered.result
        if isinstance(result, dict):
            return {**result, **self._extras}
        parts = (*(result if isinstance(result, list | tuple) else [result]), *self._extras.values())
        return parts[0] if len(parts) == 1 else parts

    def _inputs(self, preparation: list[Line], lines: list[Line]) -> list[Var]:
        """The parameters of `forward`. What is made of strings takes their place."""
        names = self._outline.input_names if self._outline.inputs_by_name else self._blueprint.names.inputs
        for position, x in enumerate(self._w.inputs):
            x.name = names[position] if position < len(names) else ""
        read = {*inputs_of(lines), *(x.original for x in self._outputs)}
        prepared = [x for line in preparation for x in line.targets if x in read]
        return [x for x in self._w.inputs if x.dtype != "string" and (x in read or not preparation)] + prepared

    def _root(self, lines: list[Line]) -> Frame:
        """The call of the model itself."""
        kind = self._blueprint.inference.given.kind
        calls = {line.frames[0] for line in lines if line.frames and line.frames[0].kind == kind}
        root = calls.pop() if len(calls) == 1 else Frame(Member(""), kind, kind in ("Sequential", "Functional"), {}, {})
        root.member.name = self._blueprint.names.model
        root.parameters |= {x: x.name for x in self._w.inputs if x.name}
        return root

    def _torch_inputs(self, preparation: list[Line], inputs: list[Var], names: Namespace) -> ast.stmt:
        outline, given, lines = self._outline, Var((), "string", (), ()), []
        for position, x in enumerate(self._w.inputs):
            key = Text(outline.input_names[position]) if outline.inputs_by_name else position
            source = f"{given}[{key}]" if outline.inputs_by_name or len(self._w.inputs) > 1 else f"{given}"
            moved = "" if x.is_plain else f".movedim(-1, {x.layout.index(x.rank - 1)})"
            lines.append(Line([x], Code.of(source if x.dtype == "string" else f"torch.as_tensor({source}){moved}")))
            x.name = ""
        body = needed([*lines, *(replace(line, kind="value") for line in preparation)], inputs)
        method = Method([given], body, inputs[0] if len(inputs) == 1 else tuple(inputs), {given: "inputs"})
        return function("torch_inputs", method, {}, names.taken, is_method=False)

    def _docstring(self, inputs: list[Var] | None, root: Frame) -> str:
        name = self._blueprint.names.model or ("" if root.is_container else root.kind)
        lines = describing.summary(name, inputs, self._outputs, self._extras)
        if self._logits:
            lines += [f"It leaves the last {head} out." for head in dict.fromkeys(self._lowered.heads.values())]
        if self._blueprint.has_own_step:
            lines.append("Keras's own train_step is not ported.")
        if not self._trains and parameter_settings(self._blueprint, root.member.stored, self._outline.weights):
            lines.append("Keras's weight penalties and constraints are left to your optimizer.")
        return "\n".join(lines) + "\n"

    # Training.

    def _training(self, stored: dict[str, Stored], names: Namespace) -> list[ast.stmt]:
        blueprint, result, code, terms = self._blueprint, self._result(), list[ast.stmt](), []
        keys = list(result) if isinstance(result, dict) else range(len(self._outputs) + len(self._extras))
        outputs = [f"outputs[{quoted(key)}]" for key in keys] if not isinstance(result, Var) else ["output"]
        extras = dict(zip(self._extras, outputs[len(self._outputs) :], strict=True))
        losses = {n: loss for n, loss in enumerate(blueprint.losses) if loss}
        # Without targets to look at, those of a model that returns a dict are taken to be a dict too.
        is_like_result = isinstance(result, dict) and not any(each.target_rank for each in losses.values())
        named = blueprint.target_names or (keys if is_like_result else [])
        is_single = len(self._outputs) == 1 or (len(losses) == 1 and 0 in losses)
        for n, loss in losses.items():
            target = f"targets[{Text(str(named[n]))}]" if named else "target" if is_single else f"targets[{n}]"
            own = names.add(identifier(loss.name, "own").lower()) if loss.code else None
            code += [self._own_loss(loss, own, names)] if own else []
            lacks = self._lowered.heads.get(n) if self._logits else None
            mask = extras.get(f"mask{n}") or (extras.get("mask") if n in self._lowered.masks else None)
            terms.append(Term(loss, self._outputs[n], outputs[n], target, mask, lacks, own))
        parameters = f"output{'s' * (not isinstance(result, Var))}, target{'s' * bool(named or not is_single)}"
        text = loss_function(terms, extras.get("added_loss"), parameters)
        return code + ast.parse(f"{text}\n{optimizer_function(blueprint, stored, self._outline.weights)}").body

    def _own_loss(self, loss: Loss, name: str, names: Namespace) -> ast.stmt:
        """A loss of the user's, as a function of the target and the output. Its constants are made in each call."""
        assert loss.code is not None
        w = Writer(self._w.precision, is_keras_2=self._w.is_keras_2)
        w.data = self._w.data
        lowered = lower(loss.code, None, self._blueprint, self._raw_weights, w, moves_channels=False)
        lines, (target, output) = needed(w.lines, [lowered.result]), w.inputs
        if any(member.kind != "constant" for line in lines for member in line.members):
            gap = Text(f"the loss {loss.name}, which has layers")
            lines = [Line([lowered.result], Code.of(f"not_ported({gap}, {output})"))]
        for line in lines:
            line.code = Code.of(line.code.text({m: f"{m.constructor.text()}.to({output})" for m in line.members}))
        method = Method([target, output], lines, lowered.result.original, {target: "target", output: "output"})
        return function(name, method, {}, names.taken, is_method=False)


def _unparsed(tree: ast.AST) -> str:
    return ast.unparse(ast.fix_missing_locations(tree))


def _reserved(lines: list[Line]) -> set[str]:
    """The names of the helpers and the imports that these lines need, which no class of the user's may take."""
    codes = (code for line in lines for code in (line.code, *line.modules, *(m.constructor for m in line.members)))
    return helpers.reserved(helpers.names_in(parsed(code.template) for code in codes))


def _gaps(text: str) -> list[str]:
    """What the calls of `not_ported` in a file say."""
    calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
    gaps = (ast.literal_eval(call.args[0]) for call in calls if getattr(call.func, "id", "") == "not_ported")
    return list(dict.fromkeys(gaps))
