"""Whether a graph is being traced for export."""

import torch


def is_exporting() -> bool:
    """As `torch.compiler.is_exporting`, which in PyTorch 2.11 holds under ``torch.compile`` too."""
    return torch.compiler._is_exporting_flag
