"""Floor 1: functions on tensors, and the only code that knows about devices and back ends."""

from harken.ops.attention import Relative, Task, attend, attend_cached, attention_route, cache_keys
from harken.ops.convolve import convolve
from harken.ops.dropout import dropout
from harken.ops.heap import keep_freed_blocks
from harken.ops.items import State, map_items, scan
from harken.ops.linear import linear
from harken.ops.nystrom import Nystrom, attend_nystrom
from harken.ops.pooling import POOLINGS, pool
from harken.ops.recurrent import recur
from harken.ops.sinusoids import rotate, sinusoid_range, sinusoids
from harken.ops.softmax import masked_softmax

__all__ = [
    "POOLINGS",
    "Nystrom",
    "Relative",
    "State",
    "Task",
    "attend",
    "attend_cached",
    "attend_nystrom",
    "attention_route",
    "cache_keys",
    "convolve",
    "dropout",
    "linear",
    "map_items",
    "masked_softmax",
    "pool",
    "recur",
    "rotate",
    "scan",
    "sinusoid_range",
    "sinusoids",
]

keep_freed_blocks()
