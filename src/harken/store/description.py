"""A model as JSON: how to build it, and what has been changed in it since."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn

from harken.blocks.stack import CrossStack, ResizingStack, Stack
from harken.core.checks import describe
from harken.core.errors import Unsupported
from harken.core.module import Configured
from harken.core.torch_internals import (
    COMPILED_PREFIX,
    buffer_slots,
    child_slots,
    parameter_slots,
    uncompiled,
)
from harken.core.window import Window
from harken.layers.basic import Dropout, Linear
from harken.layers.frozen import FrozenLinear
from harken.layers.norms import BatchNorm, FixedBatchNorm
from harken.speech.tokenizer import is_tokenizer

Json = dict[str, Any]

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# A part of the format: a class that has been listed here stays.
_TORCH = (
    *(nn.BatchNorm1d, nn.Dropout, nn.Embedding, nn.Flatten, nn.GLU, nn.GRU, nn.GRUCell, nn.LSTM),
    *(nn.LSTMCell, nn.LayerNorm, nn.Linear, nn.LogSoftmax, nn.PReLU, nn.RMSNorm, nn.RNNCell),
    *(nn.CELU, nn.ELU, nn.GELU, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh, nn.Identity, nn.Mish),
    *(nn.LeakyReLU, nn.ReLU, nn.ReLU6, nn.SELU, nn.SiLU, nn.Sigmoid, nn.Softmax, nn.Softplus),
    *(nn.RNN, nn.Tanh, *_CONTAINERS),
)
# These take *args, and hand them to a base class.
_SIGNATURES: dict[type, type] = {
    nn.LSTM: nn.RNNBase,
    nn.GRU: nn.RNNBase,
    nn.RNN: nn.RNNBase,
    FixedBatchNorm: BatchNorm,
}


def description_of(model: nn.Module) -> Json:
    """Raises `Unsupported` if building from the result would not give the same model."""
    classes = list(dict.fromkeys(type(part) for part in _users_parts(model)))
    description: Json = {"module": _encode(model), "replaced": {}, "settings": {}}
    tokenizer = getattr(model, "tokenizer", None)

    def rebuilt(module: nn.Module) -> nn.Module:
        try:
            return _build(_encode(module), lambda: tokenizer, classes)
        except Unsupported:
            raise
        except Exception as error:  # A user's constructor may raise anything without data.
            raise Unsupported(
                f"its {type(module).__name__} cannot be built again: {error}"
            ) from None

    def compare(path: str, built: nn.Module, live: nn.Module) -> None:
        if _shapes(built) != _shapes(live):
            raise Unsupported(
                f"the weights of its {type(live).__name__} have been changed in shape"
            )
        if _is_users(type(live)):
            _check_attributes(built, live)
        ours, theirs = _settings(built), _settings(live)
        if changed := {k: v for k, v in theirs.items() if ours.get(k) != v}:
            if any(callable(value) for value in changed.values()):
                raise Unsupported(f"its {type(live).__name__} holds a function")
            description["settings"][path] = {k: _encode(v) for k, v in changed.items()}
        for name in child_slots(built) | child_slots(live):
            first, second = child_slots(built).get(name), unwrapped(child_slots(live).get(name))
            place = f"{path}.{name}".lstrip(".")
            if _origin(first) != _origin(second):
                description["replaced"][place] = _encode(second)
                first = None if second is None else rebuilt(second)
            if first is not None and second is not None:
                compare(place, first, second)

    compare("", rebuilt(model), model)
    if classes:
        description["classes"] = sorted(kind.__name__ for kind in classes)
    return description


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith(("harken.", "torch."))


def _users_parts(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if _is_users(type(part))]


def _check_attributes(built: nn.Module, live: nn.Module) -> None:
    """A user's class may keep anything. What the folder does not hold, building must give."""
    unsaved = dict(live.named_buffers(recurse=False)).keys() - live.state_dict().keys()
    for name in vars(live).keys() - vars(nn.Module()).keys() - {"arguments"} | unsaved:
        value, again = getattr(live, name), getattr(built, name, ...)
        if not ((_is_plain(value) and (_is_setting(name) or value == again)) or value is again):
            raise Unsupported(
                f"{type(live).__name__}.{name} is neither a public setting nor in the state_dict"
            )


def unwrapped(model: Any) -> Any:
    """The model within DDP or ``torch.compile``."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = uncompiled(model) if isinstance(model, nn.Module) else model
    return model if inner is model else unwrapped(inner)


def plain_name(name: str) -> str:
    """A weight's name without the wrappers of compiled parts."""
    return name.replace(COMPILED_PREFIX, "")


def build(description: Json, tokenizer: Callable[[], Any], classes: Sequence[type]) -> nn.Module:
    """The model on the meta device, of harken's classes, some of PyTorch's and ``classes``."""
    model = _build(description["module"], tokenizer, classes)
    for path, part in description["replaced"].items():
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, _build(part, tokenizer, classes))
    for path, settings in description["settings"].items():
        values = {k: _build(v, tokenizer, classes) for k, v in settings.items()}
        if not all(_is_setting(k) and _is_plain(v) for k, v in values.items()):
            raise ValueError(f"the settings of {path!r} must be plain, public attributes")
        vars(model.get_submodule(path)).update(values)
    if not isinstance(model, nn.Module):
        raise TypeError(f"its root is {describe(model)}")
    return model


def _classes() -> dict[str, type]:
    found: list[type] = [Configured]
    for kind in found:
        found += kind.__subclasses__()
    ours = [kind for kind in found if kind.__module__.startswith("harken.")]
    return {kind.__name__: kind for kind in (*ours, Linear, Dropout, BatchNorm, FixedBatchNorm)} | {
        f"torch.nn.{kind.__name__}": kind for kind in _TORCH
    }


def _name(kind: type) -> str:
    if kind in _TORCH:
        return f"torch.nn.{kind.__name__}"
    if _is_users(kind) and issubclass(kind, nn.Module):
        return f"user.{kind.__name__}"
    if not kind.__module__.startswith("harken.") or kind.__name__.startswith("_"):
        raise Unsupported(f"it holds a {kind.__qualname__}, which is not one of harken's classes")
    return kind.__name__


def _arguments(module: nn.Module) -> Json:
    """Factories are left out: what they built is found by comparison."""
    kind = type(module)
    if isinstance(module, Configured):
        given = {k: v for k, v in module.arguments.items() if v is not ...}
        given = {k: v for k, v in given.items() if isinstance(v, nn.Module) or not callable(v)}
        if kind in (Stack, CrossStack, ResizingStack):
            given["blocks"] = list(child_slots(module.get_submodule("blocks")).values())
        return given
    names = inspect.signature(_SIGNATURES.get(kind, kind)).parameters.keys() - {"mode"}
    found = {name: getattr(module, name) for name in sorted(names) if hasattr(module, name)}
    if kind is nn.RNN:
        found["nonlinearity"] = module.nonlinearity
    if _is_users(kind) and (lost := names - found.keys()):
        raise Unsupported(
            f"its {kind.__name__} keeps no attribute for the arguments {sorted(lost)}. "
            "Keep them, or derive it from one of harken's base classes"
        )
    if "bias" in found and "bias" in parameter_slots(module):
        found["bias"] = found["bias"] is not None
    return found


def _origin(module: nn.Module | None) -> Any:
    """What a module was built from, leaving its parts aside."""
    if module is None or type(module) in _CONTAINERS:
        return type(module), [] if module is None else list(child_slots(module))
    plain = {k: v for k, v in _arguments(module).items() if _is_plain(v)}
    return type(module), _encode(plain)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(_is_plain(k) and _is_plain(v) for k, v in value.items())
    if isinstance(value, list | tuple | set):
        return all(map(_is_plain, value))
    return isinstance(value, Real | str | Window | None)


def _is_setting(name: str) -> bool:
    return not name.startswith("_") and name not in ("training", "arguments")


def _settings(module: nn.Module) -> Json:
    public = filter(_is_setting, vars(module))
    return {k: v for k in public if _is_plain(v := vars(module)[k]) or callable(v)}


def _shapes(module: nn.Module) -> Json:
    # A frozen weight's shape depends on its layout.
    if isinstance(module, FrozenLinear):
        return {}
    tensors = parameter_slots(module) | buffer_slots(module)
    return {name: x.shape for name, x in tensors.items() if x is not None}


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value))}
    if isinstance(value, set):
        return {"set": _encode(sorted(value, key=repr))}
    if isinstance(value, Window):
        return {"window": [value.left, value.right, value.chunk]}
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        return {"pairs": _encode([list(pair) for pair in value.items()])}
    if isinstance(value, Mapping):
        return {"mapping": {key: _encode(item) for key, item in value.items()}}
    if is_tokenizer(value):
        return {"tokenizer": True}
    value = unwrapped(value)
    name = _name(type(value))
    if type(value) in _CONTAINERS:
        return {"class": name, "parts": {k: _encode(v) for k, v in child_slots(value).items()}}
    return {"class": name, "arguments": {k: _encode(v) for k, v in _arguments(value).items()}}


def _build(value: Any, tokenizer: Callable[[], Any], users: Sequence[type]) -> Any:
    classes = _classes() | {f"user.{kind.__name__}": kind for kind in users}
    if len({kind.__name__ for kind in users}) < len(set(users)):
        raise Unsupported(f"two of its classes have one name: {[k.__name__ for k in users]}")

    def each(entries: Json) -> Json:
        return {name: decode(entry) for name, entry in entries.items()}

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return [decode(item) for item in value] if isinstance(value, list) else value
        if "window" in value:
            return Window(*value["window"])
        for name, kind in (("tuple", tuple), ("set", set), ("pairs", dict)):
            if name in value:
                return kind(decode(value[name]))
        if "class" not in value:
            return tokenizer() if "tokenizer" in value else each(value["mapping"])
        if value["class"] not in classes:
            raise Unsupported(f"{value['class']!r} is not a class that harken builds")
        if "device" in value.get("arguments", {}):
            raise ValueError("a description names no device")
        module = classes[value["class"]](**each(value.get("arguments", {})))
        for name, part in each(value.get("parts", {})).items():
            module.add_module(name, part)
        return module

    with torch.device("meta"):
        return decode(value)
