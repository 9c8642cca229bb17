"""Run a peer's encoder on harken's modules, which read the peer's weights anew on each call."""

import threading
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from harken.blocks.conformer import ConformerBlock
from harken.core.context import Context
from harken.core.errors import Unsupported
from harken.core.masks import intersection, with_four_axes
from harken.core.recorder import Recording
from harken.core.torch_internals import child_slots, has_hooks
from harken.core.window import FULL, Window
from harken.interop import peer_masks
from harken.interop.conversion import Conversion
from harken.layers.convolution import Convolution
from harken.layers.hypermixing import HyperMixing
from harken.layers.positions import RelativePositions, RotaryPositions

_SCHEMES = {RelativePositions: "relative", RotaryPositions: "rotary", HyperMixing: "hypermixing"}


class _Call(NamedTuple):
    """What a peer's call says that harken's calls have no keyword for."""

    convolution_window: Window
    table: Any


_call: ContextVar[_Call] = ContextVar("call")
_adapters: WeakKeyDictionary[nn.Module, tuple[list[Any], EncoderAdapter]] = WeakKeyDictionary()


def adapter_of(peer: nn.Module) -> EncoderAdapter:
    """The adapter, built again if the peer's parts or settings have changed."""
    parts = list(peer.children())
    state: list[Any] = [_settings(peer)]
    for part in parts:
        if has_hooks(part, backward=True):
            raise Unsupported(f"a hook watches its {type(part).__name__}, and would not be called")
        state += part, type(part), _settings(part)
        # Several times faster than modules(), which passes each part up through its ancestors.
        parts += [child for child in child_slots(part).values() if child is not None]
    known = _adapters.get(peer)
    if known is None or known[0] != state:
        known = _adapters[peer] = state, EncoderAdapter(peer)
    return known[1]


def _settings(module: nn.Module) -> list[Any]:
    return [v for k, v in vars(module).items() if k[0] != "_" and not isinstance(v, Tensor)]


class EncoderAdapter:
    """A converted encoder that takes the masks of `torch.nn` and SpeechBrain.

    Attributes:
        scheme: ``"relative"``, ``"rotary"``, ``"hypermixing"`` or None.
        takes_chunks: Whether the peer has a chunked form of its convolution.
    """

    def __init__(self, peer: nn.Module) -> None:
        conversion = Conversion(peer)
        self._encoder, self._links = conversion.result, conversion.links
        self._lock, self._calls = threading.Lock(), 0
        parts = list(self._encoder.modules())
        self.scheme = next((_SCHEMES[type(m)] for m in parts if type(m) in _SCHEMES), None)
        conformer = any(isinstance(part, ConformerBlock) for part in parts)
        self.takes_chunks = conformer and all(m.future for m in parts if isinstance(m, Convolution))
        # These zero the hidden frames too, which a mask on attention cannot say.
        self._takes_holes = not conformer and self.scheme != "hypermixing"
        for part in parts:
            if isinstance(part, RelativePositions):
                part.signed, part.table = True, _callers_table
            if isinstance(part, Convolution):
                part.register_forward_pre_hook(_set_window, with_kwargs=True)

    def recording(self, maps: bool) -> Recording:
        return Recording(self._encoder, attention=maps)

    def run(
        self,
        x: Tensor,
        pairs: Tensor | None,
        padding: Tensor | None,
        chunks: Window = FULL,
        table: Tensor | None = None,
        recording: Recording | None = None,
    ) -> Tensor:
        """Encode ``[batch, time, dim]``. ``chunks`` is the window of the convolutions."""
        options = self._read_masks(x, pairs, padding, chunks)
        self._bind(1)
        token = _call.set(_Call(chunks, table))
        try:
            context = Context(recordings=() if recording is None else (recording,))
            return self._encoder(x, context=context, **options)
        finally:
            _call.reset(token)
            self._bind(-1)

    def _bind(self, calls: int) -> None:
        """Hold the peer's weights only while some thread's call needs them."""
        with self._lock:
            self._calls += calls
            if calls > 0 or not self._calls:
                for link in self._links:
                    link.write(link.read() if self._calls else None)

    def _read_masks(
        self, x: Tensor, pairs: Tensor | None, padding: Tensor | None, guess: Window
    ) -> dict[str, Any]:
        lengths = window = None
        masks, biases = [], []
        if x.dim() != 3 or x.shape[2] != self._encoder.input_dim:
            raise Unsupported(f"the input has the shape {list(x.shape)}")
        if padding is not None:
            if padding.shape != x.shape[:2]:
                raise Unsupported(f"the padding mask has the shape {list(padding.shape)}")
            visible, bias = peer_masks.split(padding)
            holes = visible is None or peer_masks.has_holes(visible)
            if holes and not self._takes_holes:
                raise Unsupported("the padding mask hides more than the ends of items")
            if visible is not None:
                lengths = peer_masks.as_lengths(visible)
                masks.append(visible[:, None] if holes else None)
            biases += [] if bias is None else [bias[:, None]]
        if pairs is not None:
            if pairs.dim() != 2 and (pairs.dim() != 3 or len(pairs) % max(len(x), 1)):
                raise Unsupported(f"the mask has the shape {list(pairs.shape)}")
            pairs = pairs if pairs.dim() == 2 else pairs.unflatten(0, (len(x), -1))
            visible, bias = peer_masks.split(pairs)
            if visible is not None and visible.shape == (x.shape[1], x.shape[1]):
                window = peer_masks.as_window(visible, guess)
            masks.append(visible if window is None else None)
            biases += [] if bias is None else [bias]
        total = sum(map(with_four_axes, biases)) if biases else None
        return {"lengths": lengths, "window": window, "mask": intersection(*masks), "bias": total}


def _callers_table(distances: Tensor) -> Tensor:
    table = _call.get().table
    return table[(len(table) // 2 - distances).clamp(0, len(table) - 1)]


def _set_window(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return args, kwargs | {"window": _call.get().convolution_window}
