"""Checksums in a stream's state, which tell it from that of another model or window.

Users save states, so what goes into a checksum must never change. A new one gets a new name.
"""

import zlib
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from harken.core.torch_internals import uncompiled
from harken.core.window import Window

# The attributes that change what a layer remembers, and that its parameters' shapes do not show.
_SETTINGS = (
    *("activation", "base", "convolution_first", "eps", "floor", "frame_length", "in_features"),
    *("norm_first", "num_heads", "out_features", "past", "preemphasis", "residual"),
    *("sample_rate", "scale", "signed", "stride", "zero_key"),
    *("causal", "dilation", "fft_size", "mode", "range_db", "reflect"),
)


def signatures(module: nn.Module, windows: Sequence[Window]) -> dict[str, int]:
    """Of the parameters' shapes, and of each part's class and settings; not of their values."""
    shapes = [(name, *weight.shape) for name, weight in module.named_parameters()]
    parts = [
        (type(part).__name__, [_setting(part, name) for name in _SETTINGS])
        for part in module.modules()
        if uncompiled(part) is part
    ]
    described = {"signature": (list(windows), shapes), "architecture": parts}
    return {name: zlib.crc32(repr(value).encode()) for name, value in described.items()}


def is_signed(state: Mapping[str, Tensor], expected: Mapping[str, int]) -> bool:
    """The states of harken 0.1 have the first checksum only."""
    return "signature" in state and all(int(state.get(k, v)) == v for k, v in expected.items())


def _setting(part: nn.Module, name: str) -> object:
    value = vars(part).get(name)
    if isinstance(value, int | float):
        return float(value)
    return value if isinstance(value, str) else None
