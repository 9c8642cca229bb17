"""Recurrent layers: those of `torch.nn`, and SpeechBrain's."""

from typing import Any

from torch import nn

from harken.blocks.stack import Stack
from harken.interop import pytorch
from harken.interop.conversion import Conversion, converts
from harken.layers.light_gru import LightGRU
from harken.layers.recurrent import RecurrentEncoder

_RNN = "speechbrain.nnet.RNN"


@converts(nn.LSTM, nn.GRU, nn.RNN)
def _layers(peer: Any, c: Conversion) -> nn.Module:
    if peer.proj_size:
        c.refuse(peer, "harken's LSTM has no proj_size")
    ours = RecurrentEncoder(
        input_dim=int(peer.input_size),
        hidden_dim=peer.hidden_size,
        num_layers=peer.num_layers,
        cell=peer.mode.lower(),
        bidirectional=peer.bidirectional,
        dropout=peer.dropout if peer.num_layers > 1 else 0.0,
        bias=peer.bias,
    )
    for index, layer in enumerate(ours.layers):
        for name, _ in layer.named_parameters():
            c.link(layer, name, peer, name.replace("_l0", f"_l{index}"))
    return ours


@converts(f"{_RNN}.LSTM", f"{_RNN}.GRU", f"{_RNN}.RNN")
def _wrapped(peer: Any, c: Conversion) -> nn.Module:
    return Stack([nn.Flatten(1), c.part(peer.rnn)]) if peer.reshape else c.part(peer.rnn)


@converts(f"{_RNN}.LiGRU", f"{_RNN}.SLiGRU")
def _light_layers(peer: Any, c: Conversion) -> nn.Module:
    return Stack([*[nn.Flatten(1)] * peer.reshape, *map(c.part, peer.rnn)])


@converts(f"{_RNN}.LiGRU_Layer", f"{_RNN}.SLiGRU_Layer")
def _light_layer(peer: Any, c: Conversion) -> nn.Module:
    if not isinstance(peer.act, nn.Module):
        c.refuse(peer, "its nonlinearity must be relu, leaky_relu or tanh")
    ours = LightGRU(
        input_dim=peer.input_size,
        hidden_dim=peer.hidden_size,
        bidirectional=peer.bidirectional,
        dropout=peer.dropout,
    )
    for buffer in peer.buffers(recurse=False):  # Zeros for the first state, and dropout's masks.
        c.discard(buffer)
    batch = isinstance(peer.norm, nn.BatchNorm1d)
    ours.norm = c.part(peer.norm, pytorch.batch_norm if batch else None)
    if hasattr(peer, "layer_norm"):
        c.graft(ours, recurrent_norm=peer.layer_norm)
    return c.graft(ours, project=peer.w, recurrent=peer.u, activation=peer.act)
