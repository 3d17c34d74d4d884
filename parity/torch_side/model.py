"""The user's PyTorch model: its tensors, and calls that leave it as it was."""

import copy
import inspect
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parity.errors import CannotCheck, summary
from parity.recording.data import Array
from parity.torch_side import origins
from parity.torch_side.evaluate import to_array, to_tensor
from parity.torch_side.graph import Graph, Place, leaves
from parity.torch_side.trace import Tracer

Loss = Callable[[Any, Any], Tensor]
Weights = Callable[[str], Array]


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: str
    is_parameter: bool
    trainable: bool


@dataclass(frozen=True)
class Feed:
    """How Keras's inputs reach the model, and what happens to its outputs."""

    names: Sequence[str] | None = None  # when the inputs are a dict
    moved: tuple[int, ...] = ()  # inputs whose channel axis goes to the front
    heads: Mapping[int, str] = field(default_factory=dict)  # outputs that still need Keras's softmax or sigmoid
    head_axes: Mapping[int, int] = field(default_factory=dict)


@dataclass
class Call:
    graph: Graph
    outputs: list[Array]
    warnings: list[str]


def is_module(model: Any) -> bool:
    return isinstance(model, nn.Module)


class TorchModel:
    def __init__(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise CannotCheck(f"expected a torch.nn.Module, but got {type(model).__name__}")
        while hasattr(model, "_orig_mod") or isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = getattr(model, "_orig_mod", None) or model.module
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise CannotCheck(
                    f"{name or 'the model'} is TorchScript, which hides its layers: use the Python module"
                )
            if (
                nn.utils.parametrize.is_parametrized(module)
                or hasattr(module, "weight_g")
                or hasattr(module, "weight_orig")
            ):
                raise CannotCheck(
                    f"{name or 'the model'} computes its weight from other tensors (weight norm, spectral norm or"
                    " pruning), so nothing can be copied into it: remove that first, as with"
                    " parametrize.remove_parametrizations"
                )
        self.module: nn.Module = model
        self._read_tensors()

    def _read_tensors(self) -> None:
        self._tensors: dict[str, Tensor] = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        self.is_lazy = any(map(nn.parameter.is_lazy, self._tensors.values()))
        self.tensors = {
            name: TensorInfo(
                tuple(t.shape), str(t.dtype).removeprefix("torch."), isinstance(t, nn.Parameter), t.requires_grad
            )
            for name, t in self._tensors.items()
            if not nn.parameter.is_lazy(t) and t.is_floating_point()
        }
        self.device = next((t.device for t in self._tensors.values()), torch.device("cpu"))
        if self.device.type == "meta":
            raise CannotCheck("the PyTorch model is on the meta device and holds no values: call to_empty() first")
        used = {info.dtype for info in self.tensors.values() if info.is_parameter}
        self.precision = next((n for n in ("bfloat16", "float16", "float32", "float64") if n in used), "float32")

    def built(self, arrays: Sequence[Array], feed: Feed, *, in_place: bool = False) -> "TorchModel":
        """Lazy modules take their shapes from a first call, which only a copy of the model gets."""
        if not self.is_lazy:
            return self
        # PyTorch cannot copy a buffer that has no shape yet.
        lazy = (t for t in self._tensors.values() if isinstance(t, nn.UninitializedBuffer))
        blanks = {id(t): nn.UninitializedBuffer().to(t.device, t.dtype) for t in lazy}
        with _blamed("the PyTorch model"):
            model = TorchModel(self.module if in_place else copy.deepcopy(self.module, blanks))
            with model._kept(training=False, attributes=False), torch.no_grad():
                model._invoke(model._input_tensors(arrays, feed), feed)
        model._read_tensors()
        return model

    def own(self, name: str) -> Array:
        return to_array(self._tensors[name])

    def call(
        self, arrays: Sequence[Array], feed: Feed, weights: Weights | None = None, *,
        loss: Loss | None = None, targets: Sequence[Array] = (),
    ) -> Call:  # fmt: skip
        """One traced call: in training mode when there is a loss, and otherwise in evaluation mode."""

        def fetch(name: str) -> Tensor:
            return to_tensor(weights(name)) if weights and name in self.tensors else self._tensors[name].detach()

        tracer = Tracer(self.module, {id(tensor): name for name, tensor in self._tensors.items()}, fetch)
        graph, tensors = tracer.graph, self._input_tensors(arrays, feed)
        graph.device, graph.inputs = self.device, [tracer.add_input(tensor) for tensor in tensors]
        with self._kept(training=loss is not None), warnings.catch_warnings(record=True, action="always") as caught:
            with tracer.tracing(sys._getframe()):
                with _blamed(f"the PyTorch model, given {' and '.join(str(tuple(t.shape)) for t in tensors)},"):
                    result = self._invoke(tensors, feed)
                scores = list(leaves(_plain(result), Tensor))
                outputs = [_finished(score, feed, index) for index, score in enumerate(scores)]
                graph.outputs = list(map(tracer.port, outputs))
                if loss is not None:
                    graph.loss = tracer.port(self._loss(loss, result, targets))
            graph.buffers = {name: tracer.value_of(buffer) for name, buffer in self.module.named_buffers()}
        if not outputs:
            raise CannotCheck(f"the PyTorch model returns {type(result).__name__}, which holds no tensor")
        if isinstance(result, Mapping):
            graph.output_names = [str(key) for key, item in result.items() for _ in leaves(_plain(item), Tensor)]
        said = [str(warning.message) for warning in caught]
        return Call(graph, list(map(to_array, outputs)), said)

    def _loss(self, loss: Loss, result: Any, targets: Sequence[Array]) -> Tensor:
        tensors = self._input_tensors(targets, Feed())
        with _blamed("torch_loss"):
            value = loss(result, tensors[0] if len(tensors) == 1 else tensors)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise CannotCheck("torch_loss must return one number, as a tensor")
        return value

    def _input_tensors(self, arrays: Sequence[Array], feed: Feed) -> list[Tensor]:
        def convert(index: int, array: Array) -> Tensor:
            dtype = {"f": getattr(torch, self.precision), "b": torch.bool}.get(array.dtype.kind, torch.int64)
            array = np.moveaxis(array, -1, 1) if index in feed.moved else array
            array = np.array(array, np.int64 if dtype == torch.int64 else None, order="C")
            return torch.from_numpy(array).to(self.device, dtype)

        return [convert(index, array) for index, array in enumerate(arrays)]

    def _invoke(self, tensors: list[Tensor], feed: Feed) -> Any:
        parameters = inspect.signature(self.module.forward).parameters
        if feed.names and set(feed.names) <= set(parameters):
            return self.module(**dict(zip(feed.names, tensors, strict=True)))
        if feed.names and len(parameters) > len(tensors) > 1 and (names := _by_meaning(feed.names, list(parameters))):
            return self.module(**dict(zip(names, tensors, strict=True)))
        required = [p for p in parameters.values() if p.kind != p.VAR_KEYWORD]
        if len(tensors) > 1 and len(required) == 1 and required[0].kind != required[0].VAR_POSITIONAL:
            return self.module(dict(zip(feed.names, tensors, strict=True)) if feed.names else tensors)
        if feed.names and len(tensors) == 1:
            try:
                return self.module(*tensors)
            except (TypeError, IndexError):  # it looks its one input up by name
                return self.module({feed.names[0]: tensors[0]})
        return self.module(*tensors)

    @contextmanager
    def _kept(self, *, training: bool, attributes: bool = True) -> Iterator[None]:
        saved = [(module, dict(vars(module)), dict(module._buffers)) for module in self.module.modules()]
        try:
            self.module.train(training)
            yield
        finally:
            for module, state, buffers in saved:
                module.training = state["training"]
                if attributes:
                    for mapping, before in ((vars(module), state), (module._buffers, buffers)):
                        mapping.clear()
                        mapping.update(before)

    def locate(self, place: Place) -> Place:
        """A stock module's settings are on the line that made it, not on the line that calls it."""
        found = origins.origin(self.module, place.module)
        return replace(place, file=found[0], line=found[1]) if found else place

    def state_with(self, weights: Weights) -> dict[str, Tensor]:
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

    def assign(self, weights: Mapping[str, Array]) -> None:
        with torch.no_grad():
            for name, values in weights.items():
                self._tensors[name].copy_(to_tensor(values))


def _by_meaning(names: Sequence[str], parameters: list[str]) -> list[str] | None:
    """Libraries name a text model's inputs differently: its ids come first, and the rest say what they are."""
    chosen = []
    for name in names:
        words = next(
            (words for words in (("mask",), ("segment", "type"), ("position",)) if any(w in name for w in words)), ()
        )
        chosen.append(
            name if name in parameters else next((p for p in parameters if any(w in p for w in words)), parameters[0])
        )
    return chosen if len(set(chosen)) == len(chosen) else None


def _plain(result: Any) -> Any:
    return list(vars(result).values()) if hasattr(result, "__dataclass_fields__") else result


def _finished(score: Tensor, feed: Feed, index: int) -> Tensor:
    head = feed.heads.get(index)
    return (
        score
        if head is None
        else score.sigmoid()
        if head == "sigmoid"
        else score.softmax(feed.head_axes.get(index, -1))
    )


@contextmanager
def _blamed(who: str) -> Iterator[None]:
    try:
        yield
    except (CannotCheck, MemoryError):
        raise
    except Exception as error:
        raise CannotCheck(f"{who} raised {summary(error)}") from error


@contextmanager
def judging(model: TorchModel, seed: int) -> Iterator[None]:
    """Seeded, with gradients on and TF32 off. Every global setting is put back."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        on_gpu = model.device.type == "cuda"
        stack.enter_context(torch.random.fork_rng(devices=[model.device] if on_gpu else []))
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.default_generators[model.device.index].manual_seed(seed)
        backends: Any = torch.backends
        for setting in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul):
            stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            setting.fp32_precision = "ieee"
        if "torch._dynamo" in sys.modules:  # then parts of the model may be compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(model.device.type, enabled=False))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        yield
