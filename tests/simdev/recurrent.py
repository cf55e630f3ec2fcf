"""LSTM and GRU cells, which torch expects an accelerator to have and the CPU does not."""

import torch

_library = torch.library.Library("aten", "IMPL")  # its kernels last only as long as it does


def _add_bias(gates, bias):
    return gates if bias is None else gates + bias


def _lstm(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _add_bias(input_gates, input_bias) + _add_bias(hidden_gates, hidden_bias)
    input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * cell_gate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _gru(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    inputs, hiddens = _add_bias(input_gates, input_bias).chunk(3, 1), _add_bias(hidden_gates, hidden_bias).chunk(3, 1)
    reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    new = (inputs[2] + reset * hiddens[2]).tanh()
    return new + update * (hidden - new), new


def register() -> None:
    _library.impl("_thnn_fused_lstm_cell", _lstm, "AutogradPrivateUse1")
    _library.impl("_thnn_fused_gru_cell", _gru, "AutogradPrivateUse1")
