"""Run a PyTorch model once, and write down every operation as a graph.

The tracer hands each operation a copy of any parameter or buffer that it asks for. So the
model can run on other weights, and can update its statistics, without being touched.
"""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary

from parity.errors import CannotPair
from parity.layers import family_of_operation
from parity.layers.convolution import Convolution
from parity.layers.dropout import Dropout
from parity.program.graph import Branch, Graph, Op, TracedValue
from parity.program.nodes import Ref, leaves, substitute
from parity.torch_side import origins, patches, stock, writes
from parity.torch_side.items import Item

_METADATA = frozenset(
    """
    shape size dim ndim ndimension numel nelement len dtype device layout requires_grad is_cuda is_cpu is_nested
    is_meta is_sparse is_floating_point is_complex is_contiguous is_leaf grad grad_fn stride data_ptr hash _version
    _base is_inference element_size is_mps is_xpu get_device cudnn_is_acceptable _set_grad_enabled
    """.split()
)
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_HOOKS = ("register_hook", "retain_grad")
_DATA_SHAPED = frozenset("nonzero masked_select unique unique_consecutive argwhere repeat_interleave".split())
_RANDOM = ("bernoulli", "normal_", "uniform_", "multinomial", "randint", "randperm", "rrelu", "gumbel", "alpha_dropout")
_FROM_PYTHON = ("tensor", "as_tensor", "asarray")
_PRODUCTS = ("matmul", "mm", "addmm", "einsum")  # with a weight, each is a dense layer


def _name(call: Any) -> str:
    name: str = getattr(call, "__name__", type(call).__name__)
    if name == "__get__":
        name = getattr(call.__self__, "__name__", name)
    return name[2:-2] if name.startswith("__") else name


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, names: dict[int, str], weights: Callable[[str], Tensor]) -> None:
        super().__init__()
        self.graph = Graph()
        self.held: dict[str, Tensor] = {}  # the one copy of each buffer, and of each parameter that was written to
        self.texts: list[int] = []  # the inputs that the model gets as strings
        self._names, self._weights = names, weights
        self._modules = {id(module): name for name, module in model.named_modules()}
        # By the id of each tensor seen: the tensor, its value, and its version counter when it had that value.
        self._known: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}
        self._copies = WeakTensorKeyDictionary()  # for each copy of a parameter, the name of that
        self._detached = WeakTensorKeyDictionary()  # for each result of `.data` or `detach()`, the tensor behind it
        self._placeholders = [module for module in model.modules() if type(module) is nn.Identity]
        self._root: FrameType | None = None
        self._busy = False  # inside an operation, whose own calls are not recorded

    @contextmanager
    def tracing(self, root: FrameType) -> Iterator[None]:
        """Trace what runs in here. The user's code is looked for in the frames below `root`."""
        self._root = root
        hooks = [module.register_forward_hook(self._note_placeholder) for module in self._placeholders]
        try:
            with (
                patches.custom_functions_through(self._custom_function),
                patches.scripted_functions_through(self._as_one),
                self,
            ):
                yield
        finally:
            self._root = None  # a frame keeps its callers' arrays alive
            for hook in hooks:
                hook.remove()

    def _note_placeholder(self, module: nn.Module, _: Any, result: Any) -> None:
        if self._is_known(result):
            self.graph.placeholders[self._known[id(result)][1]] = self._modules[id(module)]

    def _custom_function(self, cls: type, apply: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A custom autograd function has its own backward pass, so it is kept as one operation."""
        if cls.__name__ == "CheckpointFunction" and not self._busy:
            return args[0](*args[2:])
        return self._as_one(f"{cls.__name__}.apply", apply, args, kwargs)

    def _as_one(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record a function whose inside is not watched. It can still be run again as a whole."""
        if self._busy:
            return function(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        call.__name__ = name if "." in name else f"script.{name}"  # so that it is not taken for a stock operation
        return self.record(call, *args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._busy or _name(func) in _METADATA:
            return func(*args, **kwargs)
        if torch._C._are_functorch_transforms_active() and any(map(_is_transformed, leaves((args, kwargs), Tensor))):
            where = self._op(_name(func), func, (), {}).scope or "the model"
            raise CannotPair(
                f"{where} computes inside vmap or another torch.func transform, which cannot be followed",
                "call the function on the whole batch, or in a loop with torch.stack",
            )
        if _name(func) in _HOOKS:  # the copies that the tracer hands out have no gradient to hook
            self.graph.hooks += [self._op(_name(func), func, (), {})] if _name(func) != "retain_grad" else []
            return RemovableHandle(OrderedDict())
        if parts := stock.in_parts(func, args, kwargs, self.record):
            first = len(self.graph.ops)
            with self:
                result = parts()
            self.graph.hides_draws |= any(op.kind in Dropout.operations for op in self.graph.ops[first:])
            return result
        return self.record(func, *args, **kwargs)

    def add_input(self, tensor: Tensor) -> int:
        return self._remember(tensor, self.graph.add_value(_describe(tensor, varies=True)))

    def add_output(self, tensor: Tensor) -> int:
        return self._remember(tensor, self._tap(self.value_of(tensor), self._op("tap", None, (), {})))

    def record(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call, and write it down as one operation, whatever it calls in turn."""
        self._busy = True
        try:
            return self._record(call, args, kwargs)
        finally:
            self._busy = False

    def _record(self, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, graph = kwargs["kind"] if call is stock.recurrent else _name(call), self.graph
        if (named := stock.named_arguments(call, args, kwargs)) is not None:
            args, kwargs = (), named
        actual: dict[int, Tensor] = {}

        def refer(tensor: Tensor) -> Ref:
            value = self.value_of(tensor)
            if value not in actual:
                actual[value] = self._copy_of(tensor, value) if id(tensor) in self._names else tensor
            return Ref(value)

        args, kwargs = substitute(args, Tensor, refer), substitute(kwargs, Tensor, refer)
        versions = {value: _version(tensor) for value, tensor in actual.items()}
        real_args, real_kwargs = substitute((args, kwargs), Ref, lambda ref: actual[ref.value])
        result = call(*real_args, **real_kwargs)
        mutated = tuple(value for value, tensor in actual.items() if _version(tensor) != versions[value])
        made = results_of(result, real_args, bool(mutated))
        op = self._op("random" if _is_random(name, args, kwargs) else name, call, args, kwargs, mutated)
        if call == _SET_DATA:
            self._overwrite(real_args[0], op.inputs[0], args[1].value)
            return result
        if name in ("data", "detach"):
            self._detached[result] = real_args[0]
        if name == "bool" and not made:
            graph.branches.append(Branch(op, result))
        if name == "item" and type(result) is float and graph.values[op.inputs[0]].varies:
            result = Item.of(result, real_args[0])
        is_selection = name == "getitem" and any(tensor.dtype == torch.bool for tensor in actual.values())
        is_nonzero = name == "where" and len(args) + len(kwargs) == 1
        if name in _DATA_SHAPED or is_selection or is_nonzero or not made:
            graph.follows_data |= any(graph.values[value].varies for value in op.inputs)
        if family_of_operation(name) is Convolution and named is not None:
            graph.has_fragile_convolution |= _is_fragile(**real_kwargs)
        if name in ("numpy", "tolist", "array"):
            graph.escapes.append(op)
        if name in Dropout.operations and not (kwargs["training"] and kwargs["p"]):
            graph.idle_dropouts.append(op)
            return result
        if len(made) == 1 and not mutated:
            for value, tensor in actual.items():
                if made[0] is tensor:  # nothing happened, as in a cast to its own type
                    self._remember(tensor, value)
                    return result
        if made:
            self._add(op, made)
            if name in _FROM_PYTHON and not op.inputs:
                self._from_text(made[0], op.outputs[0])
        return result

    def _add(self, op: Op, made: list[Tensor]) -> None:
        """Add an operation. A layer reads its data through a tap, where a replay can put Keras's input."""
        graph = self.graph
        data = [value for value in op.inputs if graph.values[value].varies and graph.values[value].floating]
        main = op.operand("input") if op.operand("input") in data else data[0] if len(data) == 1 else None
        is_layer = op.kind in _PRODUCTS or bool(family_of_operation(op.kind).roles)
        if main is not None and is_layer and not op.mutates and not op.kind.endswith("_cell"):
            tap = Ref(self._tap(main, op))
            args, kwargs = substitute((op.args, op.kwargs), Ref, lambda ref: tap if ref.value == main else ref)
            op = replace(op, args=args, kwargs=kwargs)
        op.outputs = [self._remember(tensor, graph.add_value(_describe(tensor))) for tensor in made]
        graph.add_op(op)
        if op.mutates:
            self._spread_write(made[0])

    def _spread_write(self, tensor: Tensor) -> None:
        """A write also changes the tensors that share its memory. The graph has to say so."""
        value = self._known[id(tensor)][1]
        if (base := tensor._base) is not None and self._is_known(base):
            self._alias(writes.write_through, base, tensor, [base, tensor], base)
            self._spread_write(base)
        elif (source := self._detached.get(tensor)) is not None:
            self._overwrite(source, self._known[id(source)][1], value)
        elif (name := self._copies.get(tensor)) is not None:
            self._overwrite(tensor, self.graph.tensors[name], value)

    def _overwrite(self, tensor: Tensor, old: int, new: int) -> None:
        self._add_write(writes.overwrite, [old, new], tensor)
        if (name := self._copies.get(tensor)) is not None:
            self.held[name] = tensor
        else:
            self._spread_write(tensor)

    def _tap(self, value: int, beside: Op) -> int:
        output = self.graph.add_value(self.graph.values[value])
        self.graph.add_op(Op("tap", (Ref(value),), {}, [output], beside.scope, beside.span))
        return output

    def value_of(self, tensor: Tensor) -> int:
        """The value that a tensor is now. One that the call did not make is a weight or a constant."""
        graph = self.graph
        if (name := self._names.get(id(tensor))) is not None:
            if name in self.held:
                return self.value_of(self.held[name])
            if name not in graph.tensors:
                graph.tensors[name] = graph.add_value(_describe(tensor, tensor=name))
            return graph.tensors[name]
        if not self._is_known(tensor):
            value = self._remember(tensor, graph.add_value(_describe(tensor, constant=tensor.detach().clone())))
            return value if tensor.is_floating_point() else self._from_text(tensor, value)
        known, base = self._known[id(tensor)], tensor._base
        if known[2] != _version(tensor) and base is not None and self._is_known(base):
            return self._alias(writes.read_through, base, tensor, [base], tensor)
        return known[1]

    def _from_text(self, tensor: Tensor, value: int) -> int:
        """No trace sees what Python does with strings, so any tensor made from Python's data may be its result."""
        if not self.texts:
            return value
        output, operands = self.graph.add_value(_describe(tensor)), tuple(map(Ref, (value, *self.texts)))
        self.graph.add_op(replace(self._op("from_text", _first, operands, {}), outputs=[output]))
        return self._remember(tensor, output)

    def _is_known(self, tensor: Tensor) -> bool:
        """Python gives the id of a tensor that is gone to a new one, so the id alone is not enough."""
        return id(tensor) in self._known and self._known[id(tensor)][0]() is tensor

    def _alias(self, call: Any, base: Tensor, view: Tensor, operands: list[Tensor], made: Tensor) -> int:
        positions = writes.positions_in(base, view)
        constant = self.graph.add_value(_describe(positions, constant=positions))
        return self._add_write(call, [*(self._known[id(each)][1] for each in operands), constant], made)

    def _add_write(self, call: Any, operands: list[int], made: Tensor) -> int:
        """Give a tensor a new value, as the result of one of the operations in `writes.py`."""
        output = self._remember(made, self.graph.add_value(_describe(made)))
        op = self._op(call.__name__, call, tuple(map(Ref, operands)), {})
        self.graph.add_op(replace(op, outputs=[output], tracks_gradient=True))
        return output

    def _remember(self, tensor: Tensor, value: int) -> int:
        self._known[id(tensor)] = (weakref.ref(tensor), value, _version(tensor))
        return value

    def _copy_of(self, original: Tensor, value: int) -> Tensor:
        """A parameter is copied anew for each operation, so that only one layer's are in memory."""
        if (name := self._names[id(original)]) in self.held:
            return self.held[name]
        copy = torch.empty_like(original, requires_grad=False).copy_(self._weights(name))
        self._remember(copy, value)
        if isinstance(original, nn.Parameter):
            self._copies[copy] = name
        else:
            self.held[name] = copy
        return copy

    def _op(
        self, kind: str, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any], mutates: tuple[int, ...] = ()
    ) -> Op:
        """An operation without outputs yet, in the innermost module and at the innermost line of the user's code."""
        scope, in_module, calls = origins.running(sys._getframe(2), self._root, self._modules)
        how = {"call": call, "in_module": in_module, "tracks_gradient": torch.is_grad_enabled(), "mutates": mutates}
        return Op(kind, args, kwargs, [], scope, calls[0].span if calls else None, **how, calls=calls)


def _is_transformed(tensor: Tensor) -> bool:
    """Libraries build masks from indices with `vmap`. Those are constants, so only floating-point values count."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor) and tensor.is_floating_point()


def _is_random(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an operation draws numbers that cannot be replaced by Keras's."""
    is_on = kwargs.get("training", args[2] if "dropout" in name and len(args) > 2 else True)
    return (name.startswith(_RANDOM) or name == "normal") and bool(is_on)


def results_of(result: Any, args: tuple[Any, ...], mutated: bool) -> list[Tensor]:
    """`x[i] = y` returns nothing; its result is x."""
    return [args[0]] if result is None and mutated else list(leaves(result, Tensor))


def _is_fragile(input: Tensor, weight: Tensor, stride: Any, **_: Any) -> bool:
    """Whether this is a strided 1x1 convolution that may run channels last."""
    is_strided = any(n > 1 for n in (stride if isinstance(stride, tuple | list) else [stride]))
    is_plain = input.is_contiguous() and weight.stride()[-1] == 1
    return is_strided and weight[0, 0].numel() == 1 and not is_plain


def _describe(tensor: Tensor, /, **origin: Any) -> TracedValue:
    return TracedValue(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), **origin)


def _first(*tensors: Tensor) -> Tensor:
    return tensors[0].clone()
