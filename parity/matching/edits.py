"""The edits that let a traced graph be compared with Keras step by step."""

from dataclasses import dataclass

from parity.layers import family_of_operation
from parity.layers.norms import Norm
from parity.program.edits import Edit, Fix
from parity.program.graph import Graph, Op, TracedValue
from parity.program.nodes import Ref
from parity.torch_side import stock


def stand_in(path: str) -> str:
    """The name of a tensor that only the edited graph has."""
    return f"<{path}>"


def _add_tensor(graph: Graph, name: str, shape: tuple[int, ...]) -> int:
    graph.tensors[name] = graph.add_value(TracedValue(shape, "float32", tensor=name))
    return graph.tensors[name]


@dataclass(frozen=True)
class Supply(Fix):
    """Give an operation the bias or scale that it lacks."""

    index: int
    op: Op
    argument: str
    name: str
    shape: tuple[int, ...]

    def apply(self, graph: Graph) -> None:
        operand = Ref(_add_tensor(graph, self.name, self.shape))
        graph.ops[self.index] = graph.ops[self.index].with_arguments(**{self.argument: operand})

    def __str__(self) -> str:
        if not self.op.in_module:
            return f"pass an nn.Parameter of the shape {self.shape} to F.{self.op.kind}, as {self.argument}="
        is_norm = issubclass(family_of_operation(self.op.kind), Norm)
        return "pass affine=True, or elementwise_affine=True and bias=True" if is_norm else "pass bias=True"


@dataclass(frozen=True)
class ShareNoise(Edit):
    """Replace a draw by the tensor `name`, which holds Keras's."""

    index: int
    name: str

    def apply(self, graph: Graph) -> None:
        op = graph.ops[self.index]
        graph.ops[self.index] = op.as_tap(_add_tensor(graph, self.name, graph.values[op.outputs[0]].shape))


@dataclass(frozen=True)
class ShareMask(Edit):
    """Make a dropout use Keras's rate, and the tensor `name`, which holds Keras's mask."""

    index: int
    name: str
    rate: float

    def apply(self, graph: Graph) -> None:
        op = graph.ops[self.index]
        keep = Ref(_add_tensor(graph, self.name, graph.values[op.outputs[0]].shape))
        arguments = {"input": op.kwargs["input"], "keep": keep, "p": self.rate}
        graph.ops[self.index] = op.beside("masked", (), arguments, op.outputs, stock.masked)


@dataclass(frozen=True)
class SkipDropout(Fix):
    """Leave out a dropout that Keras does not have, in training or in evaluation mode."""

    index: int
    in_training: bool

    def apply(self, graph: Graph) -> None:
        op = graph.ops[self.index]
        graph.ops[self.index] = op.as_tap(op.inputs[0])

    def __str__(self) -> str:
        return "remove the dropout" if self.in_training else "pass training=self.training, or use nn.Dropout"
