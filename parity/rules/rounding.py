"""Low precision and random draws. Either would raise the rounding floor, so each is a finding of its own."""

from collections.abc import Iterator

from parity.errors import CannotCheck
from parity.layers.dropout import Noise
from parity.layers.recurrent import Recurrent
from parity.layers.stepped import SteppedPass
from parity.matching.binding import Pairing
from parity.matching.differences import ExtraDraw, MissingDraw
from parity.program.graph import Graph, Op
from parity.recording.data import Outline
from parity.rules.draft import Draft
from parity.rules.places import step_before


def precision(pairing: Pairing, run: SteppedPass, outline: Outline) -> Iterator[Draft]:
    """The first value that PyTorch computes in half precision, where Keras does not."""
    graph = pairing.graph
    for op in () if outline.precision.endswith("16") else graph.live_ops().values():
        if (dtype := graph.values[op.outputs[0]].dtype).endswith("float16"):
            message = f"PyTorch computes in {dtype} from here, and Keras in {outline.precision}"
            advice = "remove the cast or autocast; check the float32 model"
            step = step_before(pairing, run, op.outputs[0])
            yield Draft("precision", message, advice, outline.precision, dtype, step, op)
            return


def hidden_draws(graph: Graph) -> dict[int, Op]:
    """The random operations that cannot be given Keras's draws, by position."""
    return {index: op for index, op in graph.live_ops().items() if op.kind == "random"}


def cannot_share(pairing: Pairing, run: SteppedPass) -> bool:
    """Whether both sides draw numbers that the other cannot be given, and not only dropouts in different places."""
    is_hidden = pairing.graph.is_training and any(step.has_hidden_draws for step in run.steps)
    extra = [difference for difference in pairing.differences if isinstance(difference, ExtraDraw)]
    missing = [run.steps[d.step or 0] for d in pairing.differences if isinstance(d, MissingDraw)]
    has_noise = bool(hidden_draws(pairing.graph)) or any(not difference.is_dropout for difference in extra)
    # In inference only a uniform draw can be a raw dropout, such as `tf.nn.dropout`.
    has_raw = any(isinstance(s, Noise) and (pairing.graph.is_training or s.is_uniform) for s in missing)
    return (bool(missing) and has_noise) or ((is_hidden or has_raw) and (has_noise or bool(extra)))


def randomness(pairing: Pairing, run: SteppedPass) -> Iterator[Draft]:
    """Draws that only one side makes. If both make some that cannot be shared, only training has a way to a verdict."""
    keras = [index for index, step in enumerate(run.steps) if step.has_hidden_draws and pairing.graph.is_training]
    torch = hidden_draws(pairing.graph).values()
    if not pairing.graph.is_training and cannot_share(pairing, run):
        first = next(difference.step or 0 for difference in pairing.differences if isinstance(difference, MissingDraw))
        raise CannotCheck(
            f"PyTorch cannot be given the draws of the Keras layer {run.steps[first].layer!r}: "
            "draw with rand or randn, as Keras does, and use a Dropout layer in Keras for dropout"
        )
    for index in keras:
        what = "random numbers"
        if isinstance(step := run.steps[index], Recurrent):
            what = "dropout on its inputs or state, which nn.LSTM and nn.GRU do not have"
        message = f"Keras's {step.kind} draws {what}; PyTorch draws none"
        yield Draft("randomness", message, "remove it in Keras, or write it in PyTorch", step=index)
    for op in torch:
        message = "PyTorch draws random numbers here, and Keras does not"
        yield Draft("randomness", message, "remove the draw", step=step_before(pairing, run, op.outputs[0]), op=op)
