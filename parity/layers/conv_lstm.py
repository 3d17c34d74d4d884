"""An LSTM whose kernels are convolutions. PyTorch has no such module, so a port writes the cell by hand."""

from __future__ import annotations

from parity.layers.recurrent import LSTM, Recurrent


class ConvLSTM(Recurrent):
    kinds = ("ConvLSTM",)  # a recurrent layer goes by the name of its cell, which serves every number of dimensions
    gate_orders = LSTM.gate_orders
