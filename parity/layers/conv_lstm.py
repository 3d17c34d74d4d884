"""An LSTM whose kernels are convolutions. PyTorch has no such module, so a port writes the cell by hand."""

from __future__ import annotations

from parity.layers.recurrent import LSTM, Recurrent
from parity.layers.step import each_rank


class ConvLSTM(Recurrent):
    kinds = each_rank("ConvLSTM{}D")
    gate_orders = LSTM.gate_orders
