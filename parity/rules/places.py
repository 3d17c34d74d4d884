"""Find the Keras step that goes with a PyTorch value, and the other way round, and say in words what a value is."""

from parity.layers.stepped import SteppedPass
from parity.matching.binding import Pairing
from parity.measure.plan import Plan
from parity.program.graph import Graph, Op


def step_before(pairing: Pairing, run: SteppedPass, value: int) -> int | None:
    """The last Keras step whose output a PyTorch value is computed from, or else the first step."""
    starts = pairing.graph.between([value], pairing.anchors)[1]
    tensors = {pairing.anchors[start].tensor for start in starts if start in pairing.anchors}
    steps = (index for index, step in enumerate(run.steps) if tensors.intersection(step.outputs))
    return max(steps, default=0 if run.steps else None)


def op_before(pairing: Pairing, run: SteppedPass, step: int) -> Op | None:
    """A PyTorch operation that computes an input of a Keras step."""
    values = (value for value, anchor in pairing.anchors.items() if anchor.tensor in run.steps[step].inputs)
    return next(filter(None, map(pairing.graph.producer, values)), None)


def name_of(plan: Plan, tensor: int) -> str:
    """A Keras tensor in words."""
    step = plan.flow.producer.get(tensor)
    if step is not None:
        return f'the output of "{plan.steps[step].layer}"'
    inputs = plan.run.inputs
    is_one_of_several = len(inputs) > 1 and tensor in inputs
    return f'the input "{plan.outline.input_names[inputs.index(tensor)]}"' if is_one_of_several else "the model's input"


def name_of_value(plan: Plan, graph: Graph, value: int) -> str:
    """A PyTorch value in words."""
    op = graph.producer(value)
    if op is None and value in plan.anchors:
        return name_of(plan, plan.anchors[value].tensor)
    if op is None:
        return graph.values[value].tensor or "the constant"
    if op.kind == "tap":
        return name_of_value(plan, graph, op.inputs[0])
    result = f"result {op.outputs.index(value) + 1}" if len(op.outputs) > 1 else "the result"
    if op.in_module:
        return f"{result} of {op.scope or 'the module'}"
    return f"{result} of {op.kind}" + (f" in line {op.span.line}" if op.span else "")


def escaped(name: str) -> str:
    """A name as part of a fix's wording, in which braces would stand for the code."""
    return name.replace("{", "{{").replace("}", "}}")
