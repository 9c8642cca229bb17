"""Models of earlier formats keep their numbers.

In format 1, the causal window of a block's attention did not reach its convolution, nor that of a
model's encoder its front end. Later formats list the modules of which that is still true.
A recurrent model could also have a window whose left edge had no effect.
"""

import dataclasses

from torch import nn

from harken.core.module import Module
from harken.interop.checkpoints.files import Settings
from harken.store.description import plain_name


def unshared_windows(model: nn.Module) -> list[str]:
    """The paths of the modules that came from format 1, and keep a causal window to one part."""
    return [
        path for path, part in _parts(model) if not part._shares_window and part._inner_window()
    ]


def migrate(model: nn.Module, index: Settings) -> None:
    """Make a model that has been built today compute what the saved one did."""
    for path, part in _parts(model):
        if index["format"] == 1 and part.window is not None and part._ignores_left_edge():
            part.window = dataclasses.replace(part.window, left=None)
        if part._inner_window() is not None:
            part._shares_window = index["format"] > 1 and path not in index["unshared_windows"]


def _parts(model: nn.Module) -> list[tuple[str, Module]]:
    named = model.named_modules()
    return [(plain_name(f"{path}.")[:-1], part) for path, part in named if isinstance(part, Module)]
