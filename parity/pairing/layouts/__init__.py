"""How each Keras layer's weights can lie in PyTorch.

A layout is a function from a Keras step and one PyTorch site to the bindings that fit, the
likeliest first. The operation picks the rearrangement, never the shape: a square kernel fits
either way round. The pairing then tries each binding on values.
"""

from collections.abc import Callable, Iterator

from parity.pairing.binding import Binding, Scene
from parity.pairing.layouts import custom, draws, kernels, norms, recurrent
from parity.pairing.sites import Site
from parity.recording.data import Step

Layout = Callable[[Step, Site, Scene], Iterator[Binding]]


def layout_of(step: Step) -> Layout | None:
    """None for a step that has nothing to give to PyTorch."""
    by_role: dict[str, Layout] = {
        "recurrent_kernel": recurrent.bindings,
        "depthwise": kernels.depthwise,
        "kernel": kernels.bindings,
        "table": custom.table,
        "slope": custom.bindings,
    }
    if step.kind == "Noise" or "keep" in step.settings:
        return draws.bindings
    if not step.weights:
        return None
    if step.kind == "Custom":
        return custom.bindings
    return next((layout for role, layout in by_role.items() if role in step.weights), norms.bindings)
