"""The rotary positions of Wav2Vec2-Conformer."""

from collections.abc import Sequence

import torch

from harken.core.packed import Packed
from harken.layers.positions import Positions
from harken.ops.dispatch import at_least_float32, table_like


class StoredRotaryPositions(Positions):
    """Turn the frames before they are projected: each head's first half against its second.

    Args:
        frequencies: Radians per frame, for each pair of a head's channels. A checkpoint's are
            often rounded, and its weights were trained with that rounding.
    """

    def __init__(self, *, frequencies: Sequence[float]) -> None:
        super().__init__()
        # Not a buffer, which bfloat16() would round further.
        self._frequencies = torch.tensor(frequencies, dtype=torch.float32, device="cpu")

    def before_projection(self, x: Packed) -> Packed:
        values = x.values.to(at_least_float32(x.values.dtype))
        angles = x.layout.times[:, None, None] * table_like(self._frequencies, values)
        sines, cosines = angles.sin(), angles.cos()
        first, second = values.unflatten(1, (-1, 2, len(self._frequencies))).unbind(2)
        turned = torch.stack(
            [first * cosines - second * sines, first * sines + second * cosines], 2
        )
        return x.with_values(turned.flatten(1).to(x.values.dtype))
