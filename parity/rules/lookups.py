"""A lookup, a hash or a set of bins that sorts some value otherwise."""

from collections.abc import Iterator

import numpy as np

from parity.errors import some
from parity.layers.lookups import Categories, Encoding, Lookup, Vectorization
from parity.rules.difference import StepDifference
from parity.rules.draft import Draft

_ADVICE = {
    "Discretization": "use Keras's boundaries, with torch.bucketize(x, boundaries, right=True)",
    "CategoryEncoding": "encode as Keras's output_mode does",
}
_VOCABULARY = "take the order from the Keras layer's get_vocabulary(), which starts with the mask and the unknown token"


def other_vocabulary(difference: StepDifference) -> Iterator[Draft]:
    """Name the rows' values for which the two results differ. The cause is likely, but it is not shown."""
    steps = [*difference.steps(Categories), *difference.steps(Encoding)]
    if not steps or difference.distance is None:
        return
    index, step = steps[0]
    given = difference.tensors[step.inputs[0]]
    wrong = ~np.isclose(difference.expected, difference.result, rtol=1e-3, atol=1e-6)  # this only picks the examples
    shared = next((n for n in (given.ndim, 1) if wrong.shape[:n] == given.shape[:n]), 0)
    values = np.unique(given[wrong.reshape(*wrong.shape[:shared], -1).any(-1)]) if shared else given[:0]
    what = "another vocabulary" if isinstance(step, Lookup) else "other categories"
    message = f"PyTorch has {what} than Keras's {step.kind}"
    message += f": the rows that differ hold {some([repr(value) for value in values.tolist()])}" if len(values) else ""
    advice = _VOCABULARY if isinstance(step, Lookup) else _ADVICE.get(step.kind, "compute the categories as Keras does")
    if isinstance(step, Vectorization) and len(values) and all(map(step.cleans, values)):
        texts = some([repr(text) for text in values], 2)
        message = f"Keras cleans a text first ({step.settings['standardize']}), and PyTorch's ids differ for {texts}"
        advice = "lower the case and remove the punctuation as Keras does, before the text is split"
    yield difference.draft("lookup", message, advice, step=index)
