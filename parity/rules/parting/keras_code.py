"""Keras's side of a step that differs, one operation at a time, with the value of each.

A pass stores only the ends of steps, so the values inside raw code are computed again. They only guide the search
for a fix, and decide no verdict. One that cannot be computed is left out.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from parity.layers.code import RawCode
from parity.layers.step import Step
from parity.program.calls import Call, StockCall
from parity.program.nodes import Node, Ref, leaves, substitute
from parity.program.spelling import shortest, spell
from parity.recording.data import Array
from parity.rules.difference import StepDifference
from parity.torch_side.arrays import to_array, to_tensor
from parity.torch_side.evaluate import run_code

# The vocabulary follows NumPy, so NumPy computes these under their own names.
_IN_NUMPY = """add subtract multiply divide floor_divide power negative sqrt maximum minimum reshape ravel transpose
    swapaxes moveaxis expand_dims squeeze stack concatenate split tile repeat pad take take_along_axis einsum tensordot
    broadcast_to arange ones zeros full eye ones_like zeros_like array shape size argmax argmin"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    "axis_size": lambda x, axis: x.shape[axis],
    "get_item": lambda x, key: x[key],
    "cast": lambda x, dtype: np.asarray(x).astype(float if "float" in dtype else dtype),
    "unstack": lambda x, axis=0, num=None: list(np.moveaxis(x, axis, 0)),
    "moments": lambda x, axes, keepdims, **_: [f(x, tuple(axes), keepdims=keepdims) for f in (np.mean, np.var)],
}
_MASKED_SCORE = -1e9  # what Keras puts in the place of one
_MOST_AXES = 6  # a longer list of whole numbers is no shape
_BEYOND_PLAIN_ATTENTION = ("bias", "attn_logits_soft_cap")
_NO_ARITHMETIC = ("seed", "rate", "momentum")  # settings whose numbers are no constants of the code


class KerasCode:
    """`nodes` are in the order in which they ran. Their small constants are numbers, wherever they came from."""

    def __init__(self, difference: StepDifference) -> None:
        run = difference.replay.run
        assert run.program is not None
        self._program, self._stored, self._fresh = run.program, run.stored, count(len(run.program.values))
        self._weight = difference.keras_weight
        self.tensor_of = {value: tensor for tensor, value in enumerate(run.stored)}
        self.result = run.stored[difference.tensor]
        self.values: dict[int, Array] = {}
        self.nodes: list[Node] = []
        self.steps: list[int] = []  # for each node, the step that it is part of
        self._recorded, self._numbers = run.tensors, dict[int, Any]()
        seen = set[tuple[int, ...]]()
        for index in difference.region:
            for node in self._nodes_of(run.steps[index]):
                if node.outputs and tuple(node.outputs) not in seen:
                    seen.add(tuple(node.outputs))
                    for part in self._parts(node):
                        self._add(part, index)
        self._value(self.result)

    def _nodes_of(self, step: Step) -> Iterator[Node]:
        """The step's own code, or else the operations that its family says it equals, or else one opaque call."""
        inputs, outputs = ([self._stored[tensor] for tensor in ends] for ends in (step.inputs, step.outputs))
        call = step.nodes[0] if step.nodes else None
        inside = call.activation.body if isinstance(call, StockCall) and call.activation and step.activation else []
        body = step.nodes if isinstance(step, RawCode) else inside
        if body and not any(isinstance(node, Call) for node in body) and outputs[0] in body[-1].outputs:
            yield from body
        elif inputs and (operations := step.as_operations()):
            for turn, node in enumerate(operations, 1):
                made = outputs if turn == len(operations) else [next(self._fresh)]
                args = substitute(node.args, Ref, lambda ref: Ref(inputs[ref.value]))
                yield replace(node, args=args, outputs=made, scope=step.layer)
                inputs[0] = made[0]
        else:
            settings = {key: item for key, item in step.settings.items() if key not in _NO_ARITHMETIC}
            yield Call(step.kind, tuple(map(Ref, inputs)), {}, outputs, step.layer, config=settings)

    def _parts(self, node: Node) -> list[Node]:
        """Fused attention, as the operations that a port writes by hand. Any other node is its own only part."""
        given = node.kwargs
        if node.kind != "dot_product_attention" or len(node.args) != 3 or any(map(given.get, _BEYOND_PLAIN_ATTENTION)):
            return [node]
        query, key, value = node.args
        scale = given.get("scale") or self._program.values[query.value].shape[-1] ** -0.5
        parts: list[Node] = []

        def made(kind: str, *args: Any, **kwargs: Any) -> Ref:
            parts.append(replace(node, kind=kind, args=args, kwargs=kwargs, outputs=[next(self._fresh)]))
            return Ref(parts[-1].outputs[0])

        scores = made("multiply", made("einsum", "btnh,bsnh->bnts", query, key), scale)
        if given.get("is_causal"):
            scores = made(
                "where", made("greater", made("tril", made("ones_like", scores), k=0), 0), scores, _MASKED_SCORE
            )
        if given.get("mask"):
            scores = made("where", given["mask"], scores, _MASKED_SCORE)
        made("einsum", "bnts,bsnh->btnh", made("softmax", scores, axis=-1), value)
        return [*parts[:-1], replace(parts[-1], outputs=node.outputs)]

    def _add(self, node: Node, step: int) -> None:
        """Compute a node's values and list it. One that only gives a size or a constant becomes a number instead."""
        node = replace(
            node, args=substitute(node.args, Ref, self._inlined), kwargs=substitute(node.kwargs, Ref, self._inlined)
        )
        with suppress(Exception), np.errstate(all="ignore"):
            if not isinstance(node, Call) and not self.tensor_of.keys() >= set(node.outputs):
                self.values.update(zip(node.outputs, self._computed(node), strict=True))
        is_number = node.kind in ("axis_size", "shape", "size") or not node.inputs
        for value in node.outputs:
            if (array := self._value(value)) is not None and is_number and _is_few(array):
                self._numbers[value] = array.tolist()
        if not self._numbers.keys() >= set(node.outputs):
            self.nodes.append(node)
            self.steps.append(step)

    def _inlined(self, ref: Ref) -> Any:
        array = self._value(ref.value)
        if array is not None and ref.value in self._program.constants and _is_few(array):
            return array.tolist()
        return self._numbers.get(ref.value, ref)

    def _value(self, value: int) -> Array | None:
        program = self._program
        if value not in self.values:
            if value in self.tensor_of:
                self.values[value] = self._recorded[self.tensor_of[value]]
            elif value in program.weights:
                self.values[value] = self._weight(program.weights[value])
            elif value in program.constants:
                self.values[value] = program.constants[value]
        return self.values.get(value)

    def _computed(self, node: Node) -> list[Array]:
        held = {value: self.values[value] for value in node.inputs}
        arrays = {value: a.astype(np.float64) if a.dtype.kind == "f" else a for value, a in held.items()}
        if node.kind in _FUNCTIONS:
            args, kwargs = substitute((node.args, node.kwargs), Ref, lambda ref: arrays[ref.value])
            given = {key: item for key, item in kwargs.items() if item is not None and key not in ("dtype", "sparse")}
            result = _FUNCTIONS[node.kind](*args, **given)
            return [np.asarray(part) for part in (result if isinstance(result, list) else [result])]
        code = spell(node, lambda ref: f"v{ref.value}") or ""
        return [to_array(run_code(code, **{f"v{value}": to_tensor(array) for value, array in arrays.items()}))]

    def constant(self, value: int) -> Array | None:
        """A value's array, if the code has it as a constant."""
        return self._program.constants.get(value)

    def numbers(self, nodes: list[Node]) -> list[float]:
        """The constants in these nodes, and in the settings of the stock layers among them."""
        held = [(node.args, node.kwargs, node.config if isinstance(node, Call) else ()) for node in nodes]
        return [shortest(number) for number in leaves(held, (int, float)) if not isinstance(number, bool)]


def _is_few(array: Array) -> bool:
    """Whether an array is one number, or the few whole numbers of a shape."""
    is_shape = array.dtype.kind in "iu" and array.ndim == 1 and array.size <= _MOST_AXES
    return is_shape or (array.dtype.kind in "iuf" and array.ndim == 0)
