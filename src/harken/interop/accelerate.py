"""Run the encoders of a SpeechBrain or `torch.nn` model on harken, in place."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.checks import check_instance
from harken.core.errors import Unsupported
from harken.core.torch_internals import is_exporting, is_jit_tracing
from harken.core.window import FULL, Window
from harken.interop.adapter import EncoderAdapter, adapter_of
from harken.interop.conversion import full_name
from harken.interop.speechbrain import DECODER, ENCODERS, LANGUAGE_MODEL

_logger = logging.getLogger("harken")


def accelerate[M: nn.Module](model: M, *, attention_maps: bool = False) -> M:
    """Make every encoder in ``model`` skip its padding, and return ``model``.

    Calls, masks, parameters and checkpoints stay the same. In a padded batch each item now gets
    the result that it gets alone, with zeros behind it. The ``"harken"`` logger is told what was
    taken over and what was left.

    Args:
        model: Any module that is or holds encoders of SpeechBrain or `torch.nn`.
        attention_maps: Return SpeechBrain's encoder maps, which is slow, instead of None.

    >>> layer = torch.nn.TransformerEncoderLayer(8, 2, batch_first=True)
    >>> encoder = accelerate(torch.nn.TransformerEncoder(layer, 2))
    >>> padding = torch.tensor([[False, False, False], [False, True, True]])
    >>> encoder(torch.randn(2, 3, 8), src_key_padding_mask=padding)[1, 1:].any()
    tensor(False)
    """
    check_instance("model", model, nn.Module, "a TransformerASR or a torch.nn.Transformer")
    found, left = False, set[nn.Module]()
    for name, module in model.named_modules():
        name, kinds = name or "the model", set(map(full_name, type(module).__mro__))
        if kinds & {DECODER, full_name(nn.TransformerDecoder)}:
            _logger.info("left %s as it is: decoders are not accelerated", name)
        if LANGUAGE_MODEL in kinds:
            # Its padding mask marks token 0, after which a search still reads the logits.
            _logger.info("left %s as it is: a TransformerLM is converted, not accelerated", name)
            left.update(module.modules())
        if module in left or not kinds & {*ENCODERS, full_name(nn.TransformerEncoder)}:
            continue
        found = True
        try:
            adapter_of(module)
        except Unsupported as reason:
            _logger.warning("left %s as it is: %s", name, reason)
            continue
        peer: Any = getattr(module, "_harken_peer", type(module))
        module.__class__ = _accelerated(peer, attention_maps)
        _logger.info("took over %s, a %s", name, peer.__name__)
    if not found:
        _logger.warning("found no encoder to accelerate in this %s", type(model).__name__)
    return model


@functools.cache
def _accelerated(peer: Any, maps: bool) -> Any:
    """A subclass, not a method on the instance, so that copies and replicas run on their own."""
    run: Any = _run_torch if issubclass(peer, nn.TransformerEncoder) else _run_speechbrain

    def attempt(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        try:
            return run(self, adapter_of(self), maps, *args, **kwargs)
        except Unsupported as reason:
            _warn_once(f"{peer.__name__} runs its own code, padding included: {reason}")
            return peer.forward(self, *args, **kwargs)

    @functools.wraps(peer.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Reading the masks would fix one batch's lengths in a graph.
        if is_exporting() or is_jit_tracing():
            return peer.forward(self, *args, **kwargs)
        call: Callable[..., Any] = attempt
        if torch.compiler.is_compiling():
            call = torch.compiler.disable(attempt)
        return call(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _revive, (peer, maps), self.__getstate__()

    def as_peer(self: nn.Module) -> Any:
        plain = object.__new__(peer)
        vars(plain).update(vars(self))
        return plain

    members = {"forward": forward, "__reduce_ex__": reduce, "__prepare_scriptable__": as_peer}
    return type(peer.__name__, (peer,), members | {"_harken_peer": peer})


def _revive(peer: type, maps: bool) -> Any:
    return object.__new__(_accelerated(peer, maps))


@functools.cache
def _warn_once(message: str) -> None:
    _logger.warning("%s", message)


def _run_torch(
    peer: Any,
    adapter: EncoderAdapter,
    maps: bool,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    if src.is_nested or (is_causal and mask is None):
        raise Unsupported("the input is nested, or is_causal comes without its mask")
    padding = src_key_padding_mask
    if src.dim() == 2:
        return adapter.run(src[None], mask, None if padding is None else padding[None])[0]
    if peer.layers[0].self_attn.batch_first:
        return adapter.run(src, mask, padding)
    return adapter.run(src.transpose(0, 1), mask, padding).transpose(0, 1).contiguous()


def _run_speechbrain(
    peer: Any,
    adapter: EncoderAdapter,
    maps: bool,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    pos_embs: Tensor | None = None,
    dynchunktrain_config: Any = None,
) -> tuple[Any, ...]:
    chunks, table = FULL, None
    if (config := dynchunktrain_config) is not None:
        if not adapter.takes_chunks:
            raise Unsupported("only a Conformer with a centred convolution takes chunks")
        left = None if config.is_infinite_left_context() else config.left_context_size
        chunks = Window.chunked(config.chunk_size, left)
    if adapter.scheme == "relative":
        if pos_embs is None or pos_embs.numel() != (2 * src.shape[1] - 1) * src.shape[2]:
            raise Unsupported("pos_embs does not hold one row for each distance")
        table = pos_embs.flatten(0, -2)
    elif adapter.scheme == "hypermixing":
        src_mask = None
    elif pos_embs is not None:
        raise Unsupported("pos_embs is given to attention that is not relative")
    if adapter.scheme in ("rotary", "hypermixing"):  # These read any number but zero as hidden.
        masks = src_mask, src_key_padding_mask
        src_mask, src_key_padding_mask = (None if mask is None else mask != 0 for mask in masks)
    recording = adapter.recording(maps and adapter.scheme in ("relative", None))
    y = adapter.run(src, src_mask, src_key_padding_mask, chunks, table, recording)
    length = src.shape[1]
    # A block that layer drop skipped hands on its very input, and the peer lists nothing for it.
    hidden = list({id(state): state for state in recording.hidden.values()}.values())
    weights: list[Tensor | None] = [None] * max(len(hidden) - 1, 0)
    if recording.attention:
        grids = (
            nn.functional.pad(grid, (0, length - grid.shape[3], 0, length - grid.shape[2]))
            for grid in recording.attention.values()
        )
        weights = [grid if adapter.scheme == "relative" else grid.mean(1) for grid in grids]
    if not peer.output_hidden_states:
        return y, weights
    return y, weights, [state.padded(length) for state in hidden]
