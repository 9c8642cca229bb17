"""Hugging Face's tokenizers, before and since their release 1.0.

Both must work, since ``transformers`` holds its users to the older one. From 1.0 a ``Tokenizer``
is a specification, and only what it compiles to can encode and decode.
"""

import base64
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from harken.core.errors import Unsupported
from harken.core.extras import require

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
_SPACE = "▁"


def compiled(tokenizer: Any) -> Any:
    """The form of a tokenizer that encodes and decodes. It may come from SentencePiece."""
    if hasattr(tokenizer, "serialized_model_proto"):
        return _from_sentencepiece(tokenizer.serialized_model_proto())
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def from_json(text: str, special: Sequence[str] = ()) -> Any:
    """Read a ``tokenizer.json``, and mark the ``special`` tokens as no part of any text."""
    kind = require("tokenizers", "speech").Tokenizer
    try:
        tokenizer = kind.from_str(text)
    except Exception as error:  # Releases before 1.0 raise nothing more specific.
        raise ValueError(str(error)) from None
    tokenizer.add_special_tokens(list(special))
    return compiled(tokenizer)


def from_parts(*, special: Sequence[str] = (), **parts: Any) -> Any:
    """Build one from the entries of a ``tokenizer.json``, such as ``model`` and ``decoder``."""
    return from_json(json.dumps(parts), special)


def to_json(tokenizer: Any) -> bytes:
    if hasattr(tokenizer, "to_str"):
        return tokenizer.to_str(pretty=True).encode()
    # A compiled tokenizer gives its JSON only to pickle.
    _, (text,) = tokenizer.__reduce__()
    return text


def is_tokenizer(value: Any) -> bool:
    return type(value).__module__ in ("tokenizers", "sentencepiece")


def incremental_decoder(tokenizer: Any) -> Callable[[int], str | None]:
    """A function from each next token to its text, or to None in the middle of a character."""
    if hasattr(tokenizer, "decode_stream"):
        return tokenizer.decode_stream(skip_special_tokens=True).step
    stream = require("tokenizers.decoders", "speech").DecodeStream(skip_special_tokens=True)
    return partial(stream.step, tokenizer)


def _from_sentencepiece(serialized: bytes) -> Any:
    """The same pieces under the same numbers. Its unknown and control pieces give no text."""
    proto = require("sentencepiece.sentencepiece_model_pb2", "speech").ModelProto()
    proto.ParseFromString(serialized)
    trainer, rules, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    if trainer.treat_whitespace_as_suffix:
        raise Unsupported("a SentencePiece model with treat_whitespace_as_suffix does not convert")
    model = {"byte_fallback": trainer.byte_fallback}
    if trainer.model_type == trainer.UNIGRAM:
        scored = [(entry.piece, entry.score) for entry in proto.pieces]
        model |= {"type": "Unigram", "vocab": scored, "unk_id": trainer.unk_id}
    else:
        vocabulary = {entry.piece: token for token, entry in enumerate(proto.pieces)}
        # Pieces are listed by rank, and any two that spell one are merged into it.
        cuts = ((piece[:n], piece[n:]) for piece in vocabulary for n in range(1, len(piece)))
        model |= {
            "type": "WordLevel" if trainer.model_type == trainer.WORD else "BPE",
            "vocab": vocabulary,
            "merges": [pair for pair in cuts if all(half in vocabulary for half in pair)],
            "unk_token": trainer.unk_piece,
            "fuse_unk": True,
        }
    normalizers: list[dict[str, Any]] = []
    if rules.precompiled_charsmap:
        table = base64.b64encode(rules.precompiled_charsmap).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table})
    if rules.remove_extra_whitespaces:
        normalizers.append({"type": "Replace", "pattern": {"Regex": " +"}, "content": " "})
        normalizers.append({"type": "Strip", "strip_left": True, "strip_right": True})
    spaces = {
        "type": "Metaspace",
        "replacement": _SPACE,
        "prepend_scheme": "always" if rules.add_dummy_prefix else "never",
        "split": trainer.split_by_whitespace,
    }
    return from_parts(
        model=model,
        normalizer={"type": "Sequence", "normalizers": normalizers},
        pre_tokenizer=spaces,
        decoder={"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spaces]},
        special=[p.piece for p in proto.pieces if p.type in (kinds.UNKNOWN, kinds.CONTROL)],
    )
