"""Save and load models. ``docs/format.md`` specifies the folder."""

from harken.store.loading import load
from harken.store.saving import save

__all__ = ["load", "save"]
