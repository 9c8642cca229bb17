"""Floor 1: functions on tensors, and the only code that knows about devices and back ends."""

from harken.ops.attention import Relative, Task, attend, attention_route
from harken.ops.convolve import convolve, depthwise_convolve
from harken.ops.dropout import dropout
from harken.ops.linear import linear
from harken.ops.sinusoids import rotate, sinusoids

__all__ = [
    "Relative",
    "Task",
    "attend",
    "attention_route",
    "convolve",
    "depthwise_convolve",
    "dropout",
    "linear",
    "rotate",
    "sinusoids",
]
