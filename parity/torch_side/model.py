"""The user's PyTorch model: its tensors, and calls that leave it as it was."""

import copy
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parity.blame import blaming
from parity.errors import CannotCheck, CannotPair
from parity.program.graph import Graph, Op
from parity.program.nodes import Span
from parity.recording.data import Array, is_text
from parity.torch_side import origins
from parity.torch_side.arrays import to_array, to_tensor
from parity.torch_side.feeding import Feed, names_in
from parity.torch_side.judging import device_of
from parity.torch_side.preparing import Prepare
from parity.torch_side.state import attributes_kept, has_own_train, in_mode
from parity.torch_side.trace import Tracer

Loss = Callable[[Any, Any], Tensor]
TorchWeights = Callable[[str], Array]  # gives the values of a parameter or buffer, by its name

_REPARAMETRISED = re.compile(r"((?P<module>.*?)\.)?(parametrizations\..*|weight_(g|v|orig))")


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: str
    is_parameter: bool
    trainable: bool


@dataclass
class Call:
    """The result of one traced call."""

    graph: Graph
    outputs: list[Array]
    buffers: dict[str, Array]  # those that the call used, as it left them
    warnings: list[str]


class LossError(CannotCheck):
    """The user's loss raised."""


class TorchModel:
    """A module without its wrappers. `tensors` describes its floating-point parameters and buffers, by name."""

    def __init__(self, model: Any, prepare: Prepare | None = None) -> None:
        self.prepare = prepare  # the user's `torch_inputs`
        if not isinstance(model, nn.Module):
            raise CannotCheck(f"expected a torch.nn.Module, but got {type(model).__name__}")
        while hasattr(model, "_orig_mod") or isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = getattr(model, "_orig_mod", None) or model.module
        self.module: nn.Module = model
        self._read_tensors()

    def _read_tensors(self) -> None:
        self._tensors: dict[str, Tensor] = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        self.is_lazy = any(map(nn.parameter.is_lazy, self._tensors.values()))
        with self.calling(training=True):  # a `train()` of the user's may freeze some weights
            self.tensors = {
                name: TensorInfo(
                    tuple(t.shape), str(t.dtype).removeprefix("torch."), isinstance(t, nn.Parameter), t.requires_grad
                )
                for name, t in self._tensors.items()
                if not nn.parameter.is_lazy(t) and t.is_floating_point()
            }
        if self.device.type == "meta":
            raise CannotCheck("the PyTorch model is on the meta device and holds no values: call to_empty() first")
        used = {info.dtype for info in self.tensors.values() if info.is_parameter}
        self.precision = next((n for n in ("bfloat16", "float16", "float32", "float64") if n in used), "float32")

    @property
    def device(self) -> torch.device:
        return device_of(self.module)

    @cached_property
    def unsaved(self) -> set[str]:
        """The tensors that no state dict carries, such as buffers with `persistent=False`."""
        saved = {id(tensor) for tensor in self.module.state_dict(keep_vars=True).values()}
        return {name for name in self.tensors if id(self._tensors[name]) not in saved}

    @property
    def reparametrised(self) -> dict[str, list[str]]:
        """For each module that computes its weight by one of PyTorch's own tools, the tensors that it starts from."""
        found = defaultdict(list)
        for name in self.tensors:
            if match := _REPARAMETRISED.fullmatch(name):
                found[match["module"] or ""].append(name)
        return found

    @property
    def acted_on_by_mode(self) -> list[str]:
        """The trained tensors of the modules that have a `train()` of the user's, which may merge them."""
        modules = (item for item in self.module.named_modules() if has_own_train(item[1]))
        names = (name for prefix, module in modules for name, _ in module.named_parameters(prefix, recurse=False))
        return [name for name in names if name in self.tensors and self.tensors[name].trainable]

    def built(self, arrays: Sequence[Array], feed: Feed, *, in_place: bool = False) -> "TorchModel":
        """Lazy modules take their shapes from a first call, which only a copy of the model gets."""
        if not self.is_lazy:
            return self
        # PyTorch cannot copy a buffer that has no shape yet.
        lazy = (t for t in self._tensors.values() if isinstance(t, nn.UninitializedBuffer))
        blanks: dict[int, Any] = {id(t): nn.UninitializedBuffer().to(t.device, t.dtype) for t in lazy}
        # The copy shares the parameters that have their shapes, and so their hooks.
        blanks |= {id(p): p for p in self.parameters().values() if not nn.parameter.is_lazy(p)}
        with blaming("the PyTorch model"):
            model = TorchModel(self.module if in_place else copy.deepcopy(self.module, blanks))
            with in_mode(model.module, training=False), torch.no_grad():
                model.result(arrays, feed)
        model._read_tensors()
        return model

    def own(self, name: str) -> Array:
        """The values that the module itself has in a tensor."""
        return to_array(self._tensors[name])

    def call(
        self, arrays: Sequence[Array], feed: Feed, weights: TorchWeights | None = None, *,
        loss: Loss | None = None, targets: Sequence[Array] = (),
    ) -> Call:  # fmt: skip
        """One traced call: in training mode when there is a loss, and otherwise in evaluation mode."""
        for name, module in self.module.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise CannotPair(
                    f"{name or 'the model'} is TorchScript, which hides its layers", "use the Python module"
                )

        def fetch(name: str) -> Tensor:
            return to_tensor(weights(name)) if weights and name in self.tensors else self._tensors[name].detach()

        tracer = Tracer(self.module, {id(tensor): name for name, tensor in self._tensors.items()}, fetch)
        graph, tensors = tracer.graph, self.inputs(arrays, feed)
        graph.device, graph.inputs = self.device, [tracer.add_input(tensor) for tensor in tensors]
        tracer.texts = [] if feed.prepare else [v for v, a in zip(graph.inputs, arrays, strict=True) if is_text(a)]
        graph.follows_data = bool(feed.prepare or tracer.texts)
        with self.calling(training=loss is not None), warnings.catch_warnings(record=True, action="always") as caught:
            with tracer.tracing(sys._getframe()):
                with blaming(f"the PyTorch model, given {' and '.join(str(tuple(t.shape)) for t in tensors)},"):
                    result = feed.call(self.module, tensors)
                outputs = feed.outputs(result)
                graph.outputs = list(map(tracer.add_output, outputs))
                if loss is not None:
                    graph.loss = tracer.add_output(self.loss(loss, result, targets))
            graph.buffers = {name: tracer.value_of(buffer) for name, buffer in self.module.named_buffers()}
            # The call may have put a new tensor in a buffer's place, or have written to the tracer's copy.
            latest = {**tracer.held, **{n: b for n, b in self.module.named_buffers() if b is not self._tensors.get(n)}}
            buffers = {n: to_array(latest[n]) for n in graph.buffers if n in self.tensors and n in latest}
            graph.written = {name: tracer.value_of(p) for name, p in self.parameters().items() if name in tracer.held}
        if not outputs:
            raise CannotCheck(f"the PyTorch model returns {type(result).__name__}, which holds no tensor")
        graph.output_names = names_in(result)
        said = [str(warning.message) for warning in caught]
        return Call(graph, list(map(to_array, outputs)), buffers, said)

    def result(self, arrays: Sequence[Array], feed: Feed) -> Any:
        """What a plain call returns."""
        return feed.call(self.module, self.inputs(arrays, feed))

    def loss(self, loss: Loss, result: Any, targets: Sequence[Array]) -> Tensor:
        tensors = self.inputs(targets, Feed())
        with blaming("torch_loss", LossError):
            value = loss(result, tensors[0] if len(tensors) == 1 else tensors)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise CannotCheck("torch_loss must return one number, as a tensor")
        return value

    def inputs(self, arrays: Sequence[Array], feed: Feed) -> list[Tensor]:
        return feed.tensors(arrays, self.precision, self.device)

    @contextmanager
    def calling(self, *, training: bool) -> Iterator[None]:
        """Set the mode for a call. Afterwards undo that, and whatever the call stored on a module."""
        with attributes_kept(self.module), in_mode(self.module, training=training):
            yield

    def source_of(self, op: Op) -> Span | None:
        """Where to change an operation. A stock module's settings are on the line that made it.

        A tap stands for what goes into a module or comes out of it, so it is where the user's own code calls that.
        """
        owner = self.module.get_submodule(op.scope.rpartition(".")[0])
        if op.kind == "tap" and op.span and not isinstance(owner, nn.Sequential):
            return op.span
        return origins.origin(self.module, op.scope) or op.span

    def state_with(self, weights: TorchWeights) -> dict[str, Tensor]:
        """The full state dict, holding these weights."""
        names = {id(tensor): name for name, tensor in self._tensors.items() if name in self.tensors}
        return {
            key: (
                (to_tensor(weights(names[id(t)])) if id(t) in names else t.detach()).to(
                    "cpu", t.dtype, copy=True, memory_format=torch.contiguous_format
                )
            )
            for key, t in self.module.state_dict(keep_vars=True).items()
            if isinstance(t, Tensor)
        }

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: tensor for name, tensor in self._tensors.items() if isinstance(tensor, nn.Parameter)}

    def assign(self, weights: Iterable[tuple[str, Array]]) -> None:
        """Copy values into the module as `load_state_dict` does, one tensor at a time."""
        with torch.inference_mode():
            for name, values in weights:
                own = self.own(name)  # if they differ, the first value nearly always shows it
                if not (np.array_equal(values.flat[:1], own.flat[:1]) and np.array_equal(values, own)):
                    self._tensors[name].data.copy_(to_tensor(values))
            if any(map(_acts_on_loading, self.module.modules())):
                with blaming("load_state_dict"):
                    self.module.load_state_dict(self.module.state_dict(keep_vars=True))


def _acts_on_loading(module: nn.Module) -> bool:
    methods = type(module)._load_from_state_dict, type(module).load_state_dict
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooks) or not all(method.__module__.startswith("torch.") for method in methods)
