"""Give each node of a program one job, so that a translator sees one layer or one operation at a time."""

from collections.abc import Iterator
from dataclasses import replace

from parity.program.calls import Composite, Program, Scope, StockCall, descend
from parity.program.nodes import Node, Ref, leaves

_KEEP_VALUES = ("Reshape", "Flatten", "Permute", "Identity", "reshape", "squeeze", "expand_dims", "transpose", "cast")
_HEADS = ("softmax", "sigmoid")


def simplified(program: Program) -> Program:
    """Fused activations and activity penalties become nodes, and a layer's masks become its keyword "masks"."""
    return replace(program, nodes=list(_nodes(program.nodes)))


def _nodes(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        if isinstance(node, Scope):
            # This layer reads a value only to guard against a weight that is all zeros.
            is_guard = node.stock == "SpectralNormalization" and not node.custom
            yield replace(node, body=[each for each in _nodes(node.body) if not (is_guard and each.kind == "assume")])
        elif isinstance(node, StockCall):
            yield from _stock(node)
        elif isinstance(node, Composite):
            yield Node(node.kind, node.args, node.kwargs, node.outputs, node.scope, node.span)
        else:
            yield node


def _stock(call: StockCall) -> Iterator[Node]:
    masks = [Ref(call.masks[ref.value]) if ref.value in call.masks else None for ref in leaves(call.args, Ref)]
    by_name = {
        f"{name}_mask": Ref(call.masks[x.value])
        for name, x in call.kwargs.items()
        if isinstance(x, Ref) and x.value in call.masks
    }
    kwargs = {**by_name, **call.kwargs, "masks": masks}
    layer = replace(call, kwargs=kwargs, masks={}, activation=None, before_activation=None)
    result, between = call.outputs[:1], call.before_activation
    if between is not None:
        yield replace(layer, outputs=[between, *call.outputs[1:]], result=Ref(between))
    if call.activation:
        yield from _nodes([call.activation])
    elif between is not None:
        config = {"activation": call.config["activation"]}
        place = f"{call.scope}/activation"
        yield StockCall("Activation", (Ref(between),), {}, result, place, call.span, config, result=call.result)
    else:
        yield layer
    if penalty := call.config.get("activity_regularizer"):
        yield Node("activity_penalty", (Ref(result[0]), penalty), {}, [], call.scope, call.span)


def final_activations(program: Program) -> dict[int, Node]:
    """By output, the softmax or sigmoid that it comes from, with nothing after it that changes a value."""
    producers = {
        node.outputs[0]: node for node in descend(program.nodes) if node.outputs and not isinstance(node, Scope)
    }
    found = {}
    for position, value in enumerate(program.outputs):
        while (node := producers.get(value)) and node.inputs and value != node.inputs[0]:
            name = activation_of(node)
            if name in _HEADS:
                found[position] = node
            if name in _HEADS or not (node.kind in _KEEP_VALUES or name == "linear"):
                break
            value = node.inputs[0]
    return found


def activation_of(node: Node) -> str:
    name = node.config["activation"] if isinstance(node, StockCall) and node.kind == "Activation" else node.kind
    return str(name).lower()


def without(nodes: list[Node], left_out: list[Node]) -> list[Node]:
    """The nodes, in which those that are left out only hand their first operand on."""

    def changed(node: Node) -> Node:
        if any(node is each for each in left_out):
            return Node("copy", node.args[:1], {}, node.outputs[:1], node.scope, node.span)
        return replace(node, body=without(node.body, left_out)) if isinstance(node, Scope) else node

    return list(map(changed, nodes))
