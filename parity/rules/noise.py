"""Low precision and random draws. Either would raise the rounding floor, so each is a finding of its own."""

from collections.abc import Iterator

from parity.errors import CannotCheck
from parity.pairing.binding import Pairing
from parity.recording.data import Outline, Pass
from parity.rules.fault import Cause
from parity.rules.structure import step_before
from parity.torch_side.model import TorchModel

_PRECISIONS = ("bfloat16", "float16", "float32", "float64")


def precision(pairing: Pairing, run: Pass, outline: Outline, model: TorchModel) -> Iterator[Cause]:
    """The first value that PyTorch computes more coarsely than Keras does."""
    graph, least = pairing.graph, min(_PRECISIONS.index(outline.precision), _PRECISIONS.index("float32"))
    for op in (graph.ops[index] for index in graph.between(graph.outputs)[0]):
        dtype = graph.values[op.outputs[0]].dtype
        if dtype in _PRECISIONS[:least] and not outline.precision.endswith("16"):
            message = f"PyTorch computes in {dtype} from here, and Keras in {outline.precision}"
            step = step_before(pairing, run, op.outputs[0])
            yield Cause(
                "precision",
                step,
                op.place,
                message,
                "remove the cast or autocast; check the float32 model",
                False,
                outline.precision,
                dtype,
            )
            return


def randomness(pairing: Pairing, run: Pass) -> Iterator[Cause]:
    """Random operations that cannot be given Keras's draws."""
    graph = pairing.graph
    ours = [index for index, step in enumerate(run.steps) if step.settings.get("random") and graph.loss is not None]
    theirs = [op for index in graph.between(graph.outputs)[0] if (op := graph.ops[index]).name == "random"]
    if ours and (theirs or any(problem.rule == "extra-draw" for problem in pairing.problems)):
        raise CannotCheck(
            f"the Keras layer {run.steps[ours[0]].layer!r} draws random numbers that PyTorch cannot be given"
        )
    unshared = [
        problem.step for problem in pairing.problems if problem.rule == "missing-draw" and problem.step is not None
    ]
    if unshared and (
        theirs or any(p.rule == "extra-draw" and p.site and p.site.kind == "noise" for p in pairing.problems)
    ):
        raise CannotCheck(
            f"PyTorch cannot be given the draws of the Keras layer {run.steps[unshared[0]].layer!r}: "
            "use F.dropout, rand or randn, as Keras does"
        )
    for index in ours:
        step = run.steps[index]
        what = (
            "dropout on its inputs or state, which nn.LSTM and nn.GRU do not have"
            if "dropout" in step.settings
            else "random numbers"
        )
        yield Cause(
            "randomness",
            index,
            None,
            f"Keras's {step.kind} draws {what}; PyTorch draws none",
            "remove it in Keras, or write it in PyTorch",
        )
    for op in theirs:
        step_index = step_before(pairing, run, op.outputs[0])
        yield Cause(
            "randomness",
            step_index,
            op.place,
            "PyTorch draws random numbers here, and Keras does not",
            "remove the draw",
        )
