from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RANK = 2  # a port gets the number in its place
Activation = Callable[[Tensor], Tensor]
Linears = Sequence[Callable[..., Tensor]]


def one_bias(module: nn.Module) -> nn.Module:
    """Keras has one bias. If both trained here, their sum would move twice as far."""
    for name, bias in module.named_parameters():
        if name.startswith("bias_hh"):
            bias.requires_grad_(False).zero_()
    return module


def skip_masked(keep: Tensor, new: Any, old: Any) -> Any:
    """The new state in the rows to keep, and the old one or zeros in the others."""
    if isinstance(new, tuple):
        old = old or [None] * len(new)
        return tuple(skip_masked(keep, *pair) for pair in zip(new, old, strict=True))
    keep = keep.view(-1, *[1] * (new.ndim - 1))
    return torch.where(keep, new, 0.0 if old is None else old)


def unroll(
    cell: Any, x: Tensor, state: Any = None, mask: Tensor | None = None, zeros: bool = False, reverse: bool = False
) -> tuple[Tensor, Any]:
    """Unlike nn.LSTM, this runs any cell over a sequence, and skips masked steps."""
    outputs, output = [], None
    for step in range(x.shape[1])[:: -1 if reverse else 1]:
        new = cell(x[:, step], state)
        hidden = new if torch.is_tensor(new) else new[0]
        if mask is not None:
            new = skip_masked(mask[:, step], new, state)
            hidden = skip_masked(mask[:, step], hidden, None if zeros else output)
        state, output = new, hidden
        outputs.append(output)
    return torch.stack(outputs[::-1] if reverse else outputs, 1), state


def run_cell(
    cell: Any, x: Tensor, states: Sequence[Tensor], mask: Tensor | None = None, zeros: bool = False
) -> tuple[Tensor, ...]:
    """Run a cell that returns its states, after its output if that is not the first state."""
    outputs, output = [], None
    for step in range(x.shape[1]):
        new = cell(x[:, step], *states)
        new = (new[0], *new) if len(new) == len(states) else new
        if mask is not None:
            new = skip_masked(mask[:, step], new, (None if zeros else output, *states))
        output, *states = new
        outputs.append(output)
    return torch.stack(outputs, 1), *states


class Stateful(nn.Module):
    """Starts each call where the last one ended. Set `state` to None to start afresh."""

    state: Any = None

    def forward(self, cell: Any, x: Tensor, state: Any = None, **options: Any) -> tuple[Tensor, Any]:
        outputs, state = unroll(cell, x, self.state if state is None else state, **options)
        self.state = state.detach() if torch.is_tensor(state) else tuple(part.detach() for part in state)
        return outputs, state


def with_dropout(cell: Any, dropout: float = 0.0, recurrent_dropout: float = 0.0, masks: int = 1) -> Any:
    """Keras drops the same units at every step, by one mask or one for each gate."""

    def dropping(linear: Callable[..., Tensor], rate: float) -> Callable[..., Tensor]:
        drawn: list[Tensor] = []

        def call(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            drawn[:] = drawn or [F.dropout(torch.ones_like(x), rate) for _ in range(masks)]
            biases = [None] * masks if bias is None else bias.chunk(masks)
            gates = zip(drawn, weight.chunk(masks), biases, strict=True)
            return torch.cat([linear(x * mask, *gate) for mask, *gate in gates], 1)

        return call if rate and cell.training else linear

    return partial(cell, linears=list(map(dropping, cell.linears, (dropout, recurrent_dropout))))


class Cell(nn.Module):
    """PyTorch's own recurrent cells take no other activations and no dropout."""

    gates = 1
    linears: Linears = F.linear, F.linear

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, activation: Activation = torch.tanh,
        gate_activation: Activation = torch.sigmoid, window: Sequence[int] = (),
    ) -> None:  # fmt: skip
        super().__init__()
        self.hidden_size, rows = hidden_size, self.gates * hidden_size
        self.activation, self.gate_activation = activation, gate_activation
        self.weight_ih = nn.Parameter(torch.empty(rows, input_size, *window))
        self.weight_hh = nn.Parameter(torch.empty(rows, hidden_size, *window))
        self.bias_ih = nn.Parameter(torch.zeros(rows)) if bias else None


class RNNCell(Cell):
    def forward(self, x: Tensor, h: Tensor | None = None, linears: Linears | None = None) -> Tensor:
        from_input, from_state = linears or self.linears
        x = from_input(x, self.weight_ih, self.bias_ih)
        return self.activation(x + from_state(torch.zeros_like(x) if h is None else h, self.weight_hh))


class LSTMCell(Cell):
    gates = 4

    def forward(self, x: Tensor, state: Any = None, linears: Linears | None = None) -> tuple[Tensor, Tensor]:
        from_input, from_state = linears or self.linears
        x = from_input(x, self.weight_ih, self.bias_ih)
        h, c = state or 2 * [torch.zeros_like(x[:, : self.hidden_size])]
        i, f, g, o = (x + from_state(h, self.weight_hh)).chunk(4, 1)
        c = self.gate_activation(f) * c + self.gate_activation(i) * self.activation(g)
        return self.gate_activation(o) * self.activation(c), c


class ConvLSTMCell2d(LSTMCell):
    """An LSTM cell whose kernels are convolutions."""

    def __init__(
        self, in_channels: int, channels: int, kernel_size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
        **options: Any,
    ) -> None:  # fmt: skip
        window = [kernel_size] * RANK if isinstance(kernel_size, int) else kernel_size
        super().__init__(in_channels, channels, window=window, **options)
        from_input = partial(F.conv2d, stride=stride, padding=padding, dilation=dilation)
        self.linears = from_input, partial(F.conv2d, padding="same")


class GRUCell(Cell):
    gates = 3

    def __init__(self, *sizes: Any, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.bias_hh = None if self.bias_ih is None else nn.Parameter(torch.zeros_like(self.bias_ih))

    def forward(self, x: Tensor, h: Tensor | None = None, linears: Linears | None = None) -> Tensor:
        from_input, from_state = linears or self.linears
        x_reset, x_update, x_new = from_input(x, self.weight_ih, self.bias_ih).chunk(3, 1)
        h = torch.zeros_like(x_new) if h is None else h
        h_reset, h_update, h_new = from_state(h, self.weight_hh, self.bias_hh).chunk(3, 1)
        reset, update = self.gate_activation(x_reset + h_reset), self.gate_activation(x_update + h_update)
        return update * h + (1 - update) * self.activation(x_new + reset * h_new)


class ResetFirstGRUCell(Cell):
    """With reset_after=False, the reset gate acts before the recurrent kernel."""

    gates = 3

    def forward(self, x: Tensor, h: Tensor | None = None) -> Tensor:
        x_reset, x_update, x_new = F.linear(x, self.weight_ih, self.bias_ih).chunk(3, 1)
        h = torch.zeros_like(x_new) if h is None else h
        for_reset, for_update, for_new = self.weight_hh.chunk(3)
        reset = self.gate_activation(x_reset + F.linear(h, for_reset))
        update = self.gate_activation(x_update + F.linear(h, for_update))
        return update * h + (1 - update) * self.activation(x_new + F.linear(reset * h, for_new))
