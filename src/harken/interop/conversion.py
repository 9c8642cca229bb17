"""Build harken's equivalent of a peer's module, and say where each of its weights comes from."""

from collections.abc import Callable
from inspect import isfunction
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from harken.core.checks import check_instance
from harken.core.errors import Unsupported
from harken.core.torch_internals import buffer_slots, parameter_slots

Fold = Callable[[Tensor], Tensor]
Converter = Callable[[Any, "Conversion"], nn.Module]

_CONVERTERS: dict[str, Converter] = {}
# A subclass may override the methods with these words in their names.
_HARMLESS = ("__annotate", "init", "reset_parameters", "repr", "state_dict", "streaming_context")


def convert(module: nn.Module) -> nn.Module:
    """Return a harken module that gives ``module``'s numbers, with copies of its weights.

    It keeps dtype, device, mode, frozen flags and shared weights, but no hooks. It is called as
    every harken module is: batch first, with lengths. A recurrent layer returns no state.

    >>> peer = torch.nn.TransformerEncoderLayer(8, 2, batch_first=True).eval()
    >>> x = torch.randn(1, 5, 8)
    >>> torch.allclose(convert(peer)(x), peer(x), atol=1e-5)
    True
    """
    conversion = Conversion(module)
    copies: dict[tuple[int, Fold | None], Tensor] = {}
    for link in conversion.links:
        source = getattr(link.peer, link.source)
        if (key := (id(source), link.fold)) not in copies:
            copy = link.read().detach().clone(memory_format=torch.contiguous_format)
            is_weight = link.name in parameter_slots(link.owner)
            copies[key] = nn.Parameter(copy, source.requires_grad) if is_weight else copy
        link.write(copies[key])
    return conversion.result


def converts[C: Converter](*kinds: str | type) -> Callable[[C], C]:
    """Register the converter of classes, given as they are or by their full names."""

    def register(converter: C) -> C:
        for kind in kinds:
            _CONVERTERS[kind if isinstance(kind, str) else full_name(kind)] = converter
        return converter

    return register


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def known_kind(peer: nn.Module) -> str | None:
    """The name of the class with a converter that ``peer`` computes as, if there is one."""
    changed = {name for name, value in vars(peer).items() if callable(value)}
    for kind in type(peer).__mro__:
        if full_name(kind) in _CONVERTERS:
            methods = (name for name in changed if isfunction(getattr(kind, name, None)))
            same = all(any(word in name for word in _HARMLESS) for name in methods)
            return full_name(kind) if same else None
        if "_harken_peer" not in vars(kind):
            changed |= vars(kind).keys()
    return None


class Link(NamedTuple):
    """One tensor of ours, and the peer's tensor that it is folded from."""

    owner: nn.Module
    name: str
    peer: nn.Module
    source: str
    fold: Fold | None

    def read(self) -> Tensor:
        tensor = getattr(self.peer, self.source)
        return tensor if self.fold is None else self.fold(tensor)

    def write(self, tensor: Tensor | None) -> None:
        weights = parameter_slots(self.owner)
        (weights if self.name in weights else buffer_slots(self.owner))[self.name] = tensor


class Conversion:
    """What converters work with. Their modules hold no data until the links are written.

    Attributes:
        result: The converted root.
        links: One for each of its parameters and buffers.
    """

    def __init__(self, root: nn.Module) -> None:
        check_instance("module", root, nn.Module, "torch.nn.TransformerEncoder(...)")
        self.links: list[Link] = []
        self._names = {module: name for name, module in root.named_modules()}
        self._converted: dict[nn.Module, Any] = {}
        self._in_mode: set[nn.Module] = set()
        self._accounted: set[int] = set()
        with torch.device("meta"):
            self.result = self.part(root)
        tensors = (*root.named_parameters(), *root.named_buffers())
        if left := [name for name, tensor in tensors if id(tensor) not in self._accounted]:
            self.refuse(root, f"harken has no place for {', '.join(left)}")

    def part(self, peer: Any, converter: Converter | None = None) -> Any:
        """Convert a part, by its own converter or by one that suits its place. None stays."""
        if peer is not None and peer not in self._converted:
            kind = known_kind(peer)
            if kind is None and converter is None:
                self.refuse(
                    peer,
                    "harken does not know its forward, or a method that it overrides. "
                    "Convert its parts one by one, and call them from a module of your own",
                )
            self._converted[peer] = ours = (converter or _CONVERTERS[kind or ""])(peer, self)
            self.set_mode(ours, peer.training)
        return self._converted.get(peer)

    def set_mode(self, ours: nn.Module, training: bool) -> None:
        """Give a mode to those of its parts that have none yet."""
        for module in set(ours.modules()) - self._in_mode:
            module.training = training
            self._in_mode.add(module)

    def graft[M: nn.Module](self, ours: M, **parts: nn.Module | None) -> M:
        """Replace children of ``ours`` by a peer's parts, converted."""
        for name, part in parts.items():
            setattr(ours, name, self.part(part))
        return ours

    def link(
        self, ours: nn.Module, name: str, peer: nn.Module, source: str, fold: Fold | None = None
    ) -> None:
        """Fill a tensor of ours from one of the peer's, unless that is None."""
        if getattr(peer, source) is not None:
            self.links.append(Link(ours, name, peer, source, fold))
            self.discard(getattr(peer, source))

    def link_all[M: nn.Module](self, ours: M, peer: nn.Module, weight: Fold | None = None) -> M:
        """Link the peer's own tensors under their names, and fold the one called weight."""
        for name in (*parameter_slots(ours), *buffer_slots(ours)):
            self.link(ours, name, peer, name, weight if name == "weight" else None)
        return ours

    def discard(self, tensor: Tensor) -> None:
        """Account for a tensor that the converted module does without."""
        self._accounted.add(id(tensor))

    def dropout(self, *dropouts: Any) -> Any:
        """The one dropout layer that serves for several of a block's."""
        for dropout in dropouts:
            if (self.part(dropout).p, dropout.training) != (dropouts[0].p, dropouts[0].training):
                self.refuse(dropout, "harken has one dropout for a block, but these differ")
        return dropouts[0]

    def expect(self, peer: Any, kind: type | str) -> Any:
        """Require a part that is read directly to be what it was built as."""
        name = kind if isinstance(kind, str) else full_name(kind)
        if name not in (known_kind(peer), full_name(type(peer))):
            self.refuse(peer, f"its place needs a {name}")
        return peer

    def layers(self, sequence: Any, count: int) -> list[Any]:
        """The layers of a `torch.nn.Sequential` that has not been changed."""
        if len(self.expect(sequence, nn.Sequential)) != count:
            self.refuse(sequence, f"it was built with {count} layers, and has {len(sequence)}")
        return list(sequence)

    def refuse(self, peer: nn.Module, reason: str) -> NoReturn:
        place = f" at {self._names[peer]}" if self._names.get(peer) else ""
        raise Unsupported(f"cannot convert {full_name(type(peer))}{place}: {reason}")
