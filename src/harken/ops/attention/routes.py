"""The caller's choice among attention's back ends."""

from contextlib import AbstractContextManager
from typing import Literal, get_args

from harken.core.checks import check_choice
from harken.core.settings import Choice

Route = Literal["auto", "packed", "fused", "kernel", "varlen", "grid"]

_choice = Choice[Route]("auto")
chosen_route = _choice.get


def attention_route(route: Route) -> AbstractContextManager[None]:
    """Choose how attention is computed: in this thread, and in those that have not chosen.

    Args:
        route: ``"auto"``, the default, takes the first back end that suits: ``"fused"`` on the
            CPU, ``"varlen"``, PyTorch's flash attention on CUDA, or the ``"grid"``, which pads
            groups of like length. ``"packed"`` tries the ``"kernel"``, in Triton, before the grid.
            A back end's name forces it wherever it can run. Biases, extra keys, recorded maps,
            export and most masks need the grid. On the CPU, ``"grid"`` has second derivatives
            with dropout too.

    >>> layer = harken.MultiHeadAttention(dim=8, num_heads=2)
    >>> with attention_route("grid"):
    ...     y = layer(torch.randn(2, 5, 8), [5, 3])
    """
    check_choice("route", route, get_args(Route))
    return _choice.set(route)
