"""Decide by brute force, without the checker, whether two PyTorch sources are the same model.

Both run in float64 on equal weights. Compared are the parameters' sizes, the outputs and the gradients in both
modes, the running statistics, the loss, and the optimizer's steps.
"""

import itertools
import math
import warnings
from functools import cached_property

import numpy as np
import torch

ROUNDING = 1e-6  # the models are float32, in which a smaller gap cannot be told from rounding
# The size of the weights, that of the inputs, the rows, and the positions added to each free axis.
SITUATIONS = [
    *((1, 1, 4, 0), (1, 1, 1, 0), (1, 1, 3, 1), (1, 1, 2, -2), (1, 1, 5, 10), (2, 1, 4, 0), (0.3, 1, 6, 2)),
    *((1, 0.01, 4, 0), (0.03, 0.03, 4, 0), (0.003, 1, 4, 0), (1, 10, 4, 0), (4, 10, 4, 0)),
]
GRADIENTS = (1.0, 1e-6, 100.0, 0.01) * 3  # their size at each of the optimizer's steps


class Oracle:
    def __init__(self, source, data):
        self.source, self._targets = source, data.get("targets")
        count = sum(key.startswith("input") for key in data)
        self._inputs, self._free = ([data[f"{key}{n}"] for n in range(count)] for key in ("input", "free"))
        self._is_padded = bool(data["is_padded"])
        if not self.runs(source):  # the port takes its channels first
            self._inputs = [np.moveaxis(each, -1, 1) for each in self._inputs]
            self._free = [[each[0], each[-1], *each[1:-1]] for each in self._free]
        assert self.runs(source)

    def runs(self, source):
        """Whether this is a port at all: it takes the given batch in both modes, and its loss and optimizer work."""
        try:
            with warnings.catch_warnings(action="ignore"):
                names, model = built(source)
                for is_training in (False, True):
                    outputs = _outputs(model.train(is_training), [_tensor(each) for each in self._inputs])
                    sum(each.sum() for each in outputs).backward()
                if self._targets is not None:
                    self._loss(names, model).backward()
                    _step(names["optimizer"](list(model.parameters())))
        except Exception:
            return False
        return True

    def differences(self, source, fill=None):
        """Yields each thing in which a source differs from the port.

        Tensors are paired in their order, unless `fill` puts the weights into each model.
        """
        expected = self._observed(self.source, fill) if fill else self._expected
        for (what, wanted), (_, found) in zip(expected, self._observed(source, fill), strict=True):
            if wanted is not None and (found is None or _gap(wanted, found) > ROUNDING):
                yield what

    def difference(self, source, fill=None):
        return next(self.differences(source, fill), None)

    @cached_property
    def _expected(self):
        return list(self._observed(self.source, None))

    def _observed(self, source, fill):
        """Yields what was looked at, and its tensors, or None if the code raised."""
        names, model = built(source)
        trained = [each.numel() for each in model.parameters() if each.requires_grad]
        yield "parameters", [torch.tensor([sum(trained)] if fill else trained)]
        yield "parameters", [torch.tensor([] if fill else [each.numel() for each in model.state_dict().values()])]
        for is_training, (seed, (weights, *batch)) in itertools.product((False, True), enumerate(SITUATIONS)):
            (fill or _fill)(model.train(is_training), weights, seed)
            inputs = self._batch(*batch, seed)
            outputs = _attempt(_outputs, model, inputs)
            yield "training" if is_training else "outputs", outputs
            yield "gradients", _attempt(_gradients, model, inputs, outputs, is_paired=not fill)
            yield "statistics", [_joined([each for each in model.buffers() if each.is_floating_point()], not fill)]
        if self._targets is not None:
            for seed, size in enumerate((1, 0.1, 2)):
                (fill or _fill)(model, size, seed)
                yield "loss", _attempt(lambda: [self._loss(names, model)])
            (fill or _fill)(model, 1, 0)
            yield "optimizer", _attempt(_updates, names, model, is_paired=not fill)

    def _batch(self, size, rows, added, seed):
        rng, batch = np.random.default_rng(seed), []
        for given, free in zip(self._inputs, self._free, strict=True):
            shape = (rows, *(n + added * is_free for n, is_free in zip(given.shape[1:], free[1:], strict=True)))
            if given.dtype.kind == "f":
                batch.append(_tensor(size * given.std() * rng.normal(size=shape)).requires_grad_())
                continue
            ids = rng.integers(int(self._is_padded), given.max() + 1, shape)
            is_real = np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (rows, 1)) if self._is_padded else True
            batch.append(_tensor(ids * is_real))
        return batch

    def _loss(self, names, model):
        (output,) = _outputs(model.train(), [_tensor(each) for each in self._inputs])
        target = _tensor(self._targets)
        return names["loss"]()(output, target.movedim(-1, 1) if target.ndim == 4 else target)


def built(source):
    names = {"__name__": "port"}
    exec(source, names)
    torch.manual_seed(0)
    return names, names["build"]().double()


def _fill(model, size, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        drawn = torch.randn(tensor.numel(), generator=generator, dtype=tensor.dtype).view(tensor.shape)
        fan_in = tensor[0].numel() if tensor.ndim else 1
        tensor.copy_((size * drawn) ** 2 if name.endswith("running_var") else size * drawn / math.sqrt(fan_in))


def _tensor(array):
    return torch.tensor(array, dtype=torch.float64 if array.dtype.kind == "f" else torch.int64)


def _outputs(model, inputs):
    torch.manual_seed(0)
    outputs = model(*(each.clone() for each in inputs))
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def _gradients(model, inputs, outputs, is_paired):
    total = sum((each.flatten() * torch.arange(each.numel()).cos()).sum() for each in outputs)
    wanted = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
    return [_joined(torch.autograd.grad(total, wanted, materialize_grads=True), is_paired)]


def _updates(names, model, is_paired):
    parameters, updates = [each for each in model.parameters() if each.requires_grad], []
    made = names["optimizer"](list(model.parameters()))
    for step, size in enumerate(GRADIENTS):
        before = [each.detach().clone() for each in parameters]
        for each in parameters:  # made from the weight itself, so that its place does not matter
            each.grad = size * (each.detach() + step).cos()
        _step(made)
        updates.append(_joined([new - old for new, old in zip(parameters, before, strict=True)], is_paired))
    return updates


def _step(made):
    if not isinstance(made, torch.optim.Optimizer):  # a scheduler
        made.optimizer.step()
    made.step()


def _joined(tensors, is_paired):
    """As one vector, so that a gradient that is zero in mathematics is judged beside the others."""
    joined = torch.cat([torch.zeros(0), *(each.detach().to_dense().flatten() for each in tensors)])
    return joined if is_paired else joined.sort().values


def _attempt(function, *arguments, **keywords):
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments, **keywords)
    except Exception:
        return None


def _gap(wanted, found):
    """The largest difference, as a share of its tensor's size. Axes of length one do not count."""
    wanted, found = ([each.detach().squeeze().double().nan_to_num(1e30) for each in side] for side in (wanted, found))
    if [each.shape for each in wanted] != [each.shape for each in found]:
        return math.inf
    pairs = [(a, b) for a, b in zip(wanted, found, strict=True) if a.numel()]
    return max((float((a - b).abs().max() / (a.abs().max() + 1e-30)) for a, b in pairs), default=0.0)
