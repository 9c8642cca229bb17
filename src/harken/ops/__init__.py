"""Functions on tensors, and the only code that knows about devices and back ends."""

from harken.ops.attention import Relative, Task, attend, attention_route
from harken.ops.convolve import convolve
from harken.ops.heap import keep_freed_blocks
from harken.ops.items import State, scan
from harken.ops.linear import linear
from harken.ops.norm import LayerNorm, add_and_normalize, normalize
from harken.ops.nystrom import Nystrom, attend_nystrom
from harken.ops.pointwise import activate, dropout
from harken.ops.pooling import POOLINGS, pool
from harken.ops.recurrent import recur
from harken.ops.sinusoids import rotate, sinusoid_range, sinusoids
from harken.ops.softmax import masked_softmax

__all__ = [
    "POOLINGS",
    "LayerNorm",
    "Nystrom",
    "Relative",
    "State",
    "Task",
    "activate",
    "add_and_normalize",
    "attend",
    "attend_nystrom",
    "attention_route",
    "convolve",
    "dropout",
    "linear",
    "masked_softmax",
    "normalize",
    "pool",
    "recur",
    "rotate",
    "scan",
    "sinusoid_range",
    "sinusoids",
]

keep_freed_blocks()
