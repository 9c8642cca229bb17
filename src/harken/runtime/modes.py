"""Run a model in eval mode without changing its mode, which other threads may rely on."""

import copy
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from harken.core.recorder import ORIGINAL
from harken.core.torch_internals import shallow_copy, uncompiled

T = TypeVar("T")


def eval_view(module: T) -> T:
    """The module if it is in eval mode, or else a copy that is and shares its weights and hooks."""
    return _viewed(module, {})


def with_eval_views(holder: T) -> T:
    """An object such as a scorer, or a copy of it that holds the `eval_view` of its modules."""
    if isinstance(holder, nn.Module):
        return eval_view(holder)
    attributes = getattr(holder, "__dict__", {})
    if (viewed := _viewed(attributes, {})) is attributes:
        return holder
    holder = copy.copy(holder)
    vars(holder).update(viewed)
    return holder


def _viewed(value: Any, views: dict[int, Any]) -> Any:
    """Follow every reference to a module, also those in plain containers and bound methods."""
    if id(value) in views:
        return views[id(value)]
    if isinstance(value, nn.Module):
        return _module_view(value, views)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        owner = _viewed(value.__self__, views)
        return value if owner is value.__self__ else MethodType(value.__func__, owner)
    if isinstance(value, partial):
        old = value.func, value.args, value.keywords
        function, arguments, keywords = new = _viewed(old, views)
        return value if new is old else partial(function, *arguments, **keywords)
    if type(value) not in (dict, list, tuple) or not value:
        return value
    views[id(value)] = value  # A container may hold itself.
    entries = list(value.values() if isinstance(value, dict) else value)
    viewed = [_viewed(entry, views) for entry in entries]
    del views[id(value)]
    if all(a is b for a, b in zip(entries, viewed, strict=True)):
        return value
    return dict(zip(value, viewed, strict=True)) if isinstance(value, dict) else type(value)(viewed)


def _module_view(module: nn.Module, views: dict[int, Any]) -> nn.Module:
    if not any(part.training for part in module.modules()):
        return module
    if (inner := uncompiled(module)) is not module:
        return _viewed(inner, views)
    view = views[id(module)] = shallow_copy(module)
    attributes = vars(view)
    attributes.update(_viewed(attributes, views), training=False)
    attributes[ORIGINAL] = module
    return view
