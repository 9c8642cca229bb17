"""Run a model in eval mode without changing its mode, which other threads may rely on."""

import copy
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from harken.core.recorder import ORIGINAL
from harken.core.torch_internals import shallow_copy, uncompiled

_FOLLOWED = (nn.Module, dict, list, tuple, partial, MethodType, FunctionType)


def eval_view[T](module: T) -> T:
    """The module if it is in eval mode, or else a copy that is and shares its weights and hooks."""
    return _viewed(module, {})


def beside_view[T](holder: T, model: nn.Module) -> T:
    """A scorer or, if it holds parts of a model in training mode, a copy that holds their views."""
    own = set(model.modules())
    attributes = getattr(holder, "__dict__", {})
    others = {id(v): v for v in attributes.values() if isinstance(v, nn.Module) and v not in own}
    if not any(m.training for m in own) or (viewed := _viewed(attributes, others)) is attributes:
        return holder
    holder = copy.copy(holder)
    vars(holder).update(viewed)
    return holder


def _viewed(value: Any, views: dict[int, Any]) -> Any:
    """Follow every reference to a module, through containers, methods and closures too."""
    if id(value) in views:
        return views[id(value)]
    if isinstance(value, nn.Module):
        return _module_view(value, views)
    if type(value) not in _FOLLOWED:
        return value
    views[id(value)] = value  # It may hold itself.
    old = _references(value)
    new = [_viewed(x, views) if isinstance(x, _FOLLOWED) else x for x in old]
    del views[id(value)]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else _rebuilt(value, new)


def _references(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        cells = value.__closure__ or ()
        return [None if cell == CellType() else cell.cell_contents for cell in cells]
    return list(value.values() if isinstance(value, dict) else value)


def _rebuilt(value: Any, references: list[Any]) -> Any:
    if isinstance(value, partial):
        return partial(references[0], *references[1], **references[2])
    if isinstance(value, MethodType):
        return MethodType(*references)
    if isinstance(value, FunctionType):
        cells = tuple(map(CellType, references))
        function = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        function.__kwdefaults__ = value.__kwdefaults__
        return function
    return type(value)(zip(value, references, strict=True) if type(value) is dict else references)


def _module_view(module: nn.Module, views: dict[int, Any]) -> nn.Module:
    if not (module.training or any(part.training for part in module.modules())):
        return module
    if (inner := uncompiled(module)) is not module:
        return _viewed(inner, views)
    view = views[id(module)] = shallow_copy(module)
    attributes = vars(view)
    for name, value in attributes.items():
        if type(value) in _FOLLOWED or isinstance(value, nn.Module):
            attributes[name] = _viewed(value, views)
    attributes.update({"training": False, ORIGINAL: module})
    return view
