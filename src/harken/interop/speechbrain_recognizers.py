"""SpeechBrain's classes for inference, and its searchers, as recognisers."""

import inspect
from functools import partial
from typing import Any

from torch import nn

from harken.blocks.stack import ResizingStack, Stack
from harken.core.module import causal_window
from harken.core.parts import resizes
from harken.core.window import FULL
from harken.interop.conversion import Conversion, converts, full_name, known_kind
from harken.interop.speechbrain_frontend import SEQUENCES
from harken.layers.basic import Linear
from harken.speech.ctc import CTCRecognizer
from harken.speech.seq2seq import AttentionRecognizer
from harken.speech.tokenizer import from_parts
from harken.speech.transducer import TransducerRecognizer

_INFERENCE, _DECODERS = "speechbrain.inference.ASR", "speechbrain.decoders"
_TRANSDUCER = f"{_DECODERS}.transducer.TransducerBeamSearcher"
_GREEDY, _BEAMS = (f"{_DECODERS}.seq2seq.S2STransformer{n}Searcher" for n in ("Greedy", "Beam"))
_SOFTMAX = "speechbrain.nnet.activations.Softmax", full_name(nn.LogSoftmax), full_name(nn.Softmax)
_LANGUAGE_SCORERS = "transformerlm", "rnnlm"


@converts(f"{_INFERENCE}.EncoderDecoderASR")
def _encoder_decoder(peer: Any, c: Conversion) -> nn.Module:
    searcher, parts = peer.mods.decoder, list(map(c.part, _layers(peer.mods.encoder)))
    if peer.transformer_beam_search:
        model = c.part(peer.mods.transformer)
        parts += [model.source, model.encoder]
    if (kind := full_name(type(searcher))) == _TRANSDUCER:
        return _transducer(peer, c, parts, searcher, searcher.beam_size)
    if kind not in (_GREEDY, _BEAMS):
        c.refuse(searcher, "only the searchers of a Transformer and of a transducer convert")
    if kind == _GREEDY and (searcher.temperature or searcher.min_decode_ratio):
        c.refuse(searcher, "its temperature and its min_decode_ratio must be 0")
    model, head = c.part(searcher.model), _projection(c, searcher, c.part(searcher.fc))
    frontend, encoder = _split(c, peer, parts)
    ours = AttentionRecognizer(
        source=frontend,
        encoder=encoder,
        target=model.target,
        decoder=model.decoder,
        vocab_size=head.out_features,
        bos=searcher.bos_index,
        eos=searcher.eos_index,
        length_ratios=(searcher.min_decode_ratio, searcher.max_decode_ratio),
        **(_beam_settings(searcher, c) if kind == _BEAMS else {}),
        **_shared(peer, c),
    )
    ours.head = head
    return _for_inference(ours, c)


def _beam_settings(searcher: Any, c: Conversion) -> dict[str, Any]:
    if searcher.using_max_attn_shift:
        c.refuse(searcher, "harken has no using_max_attn_shift")
    settings = {
        "beams": searcher.beam_size,
        "temperature": searcher.temperature,
        "length_penalty": float(searcher.length_normalization),
        "eos_threshold": searcher.eos_threshold if searcher.using_eos_threshold else None,
        "early_stopping": True,
    }
    if (builder := searcher.scorer) is None:
        return settings
    if builder.partial_scorers:
        c.refuse(searcher, "it has partial_scorers. Make them full_scorers, which are fast here")
    for name, scorer in builder.full_scorers.items():
        weight = builder.weights[name]
        if name == "ctc" and not scorer.ctc_window_size and weight < 1:
            head = c.part(scorer.ctc_fc)
            settings |= {"ctc_head": head, "ctc_weight": weight, "blank": scorer.blank_index}
        elif name in _LANGUAGE_SCORERS and "language_model" not in settings:
            settings["language_model"], settings["language_weight"] = c.part(scorer.lm), weight
            settings["language_temperature"] = scorer.temperature
        elif weight:
            c.refuse(
                searcher,
                f"its {type(scorer).__name__} does not convert. One TransformerLMScorer or "
                "RNNLMScorer does, and a CTCScorer with a weight below 1 and no window",
            )
    return settings


@converts(f"{_INFERENCE}.StreamingASR")
def _streaming(peer: Any, c: Conversion) -> nn.Module:
    function = peer.hparams.decoding_function
    bound = (*getattr(function, "args", ()), getattr(function, "__self__", None))
    name = getattr(getattr(function, "func", function), "__name__", None)
    if name != "transducer_greedy_decode_streaming":
        c.refuse(peer, "its decoding_function must be transducer_greedy_decode_streaming")
    features = _layers(peer.hparams.fea_streaming_extractor.module)
    parts = list(map(c.part, (*features, peer.mods.enc, peer.mods.proj_enc)))
    return _transducer(peer, c, parts, bound[0], beams=1)


def _transducer(
    peer: Any, c: Conversion, parts: list[nn.Module], searcher: Any, beams: int
) -> nn.Module:
    joint = searcher.tjoint
    if joint.joint != "sum":
        c.refuse(joint, "only joint='sum' converts")
    embedding, *predictor = map(c.part, searcher.decode_network_lst)
    classifier = list(map(c.part, searcher.classifier_network))
    project, head = _projection(c, peer, parts.pop()), _projection(c, searcher, predictor.pop())
    frontend, encoder = _split(c, peer, parts)
    search: dict[str, Any] = {}
    if beams > 1:
        search = {"beams": beams, "best_first": (searcher.state_beam, searcher.expand_beam)}
        if searcher.lm_weight > 0:
            search |= {"language_model": c.part(searcher.lm), "language_weight": searcher.lm_weight}
    decoder = Stack(predictor)
    decoder.dim = head.in_features
    greedy = inspect.signature(searcher.transducer_greedy_decode).parameters
    limit = greedy.get("max_symbols_per_step")
    ours = TransducerRecognizer(
        frontend=frontend,
        encoder=encoder,
        dim=project.in_features,
        embedding=embedding,
        predictor=decoder,
        joiner_dim=project.out_features,
        vocab_size=_projection(c, searcher, classifier[-1]).out_features,
        blank=searcher.blank_id,
        max_tokens_per_frame=1 if limit is None else limit.default + 1,
        **search,
        **_shared(peer, c),
    )
    ours.project, ours.predictor.head = project, head
    ours.joiner = nn.Sequential(c.part(joint.nonlinearity), *classifier)
    return _for_inference(ours, c)


@converts(f"{_INFERENCE}.EncoderASR")
def _ctc(peer: Any, c: Conversion) -> nn.Module:
    layers, search = _layers(peer.mods.encoder), peer.decoding_function
    if full_name(type(layers[-1])) in _SOFTMAX:
        layers.pop()
    parts = list(map(c.part, layers))
    head = _projection(c, peer, parts.pop())
    if isinstance(search, partial) and search.func.__name__ == "ctc_greedy_decode":
        blank, beams = search.keywords.get("blank_id", -1), 1
    elif hasattr(search, "beam_size") and search.kenlm_model_path is None:
        blank, beams = search.blank_index, search.beam_size
    else:
        c.refuse(peer, "it must decode with ctc_greedy_decode, or a CTC searcher without KenLM")
    frontend, encoder = _split(c, peer, parts)
    ours = CTCRecognizer(
        frontend=frontend,
        encoder=encoder,
        dim=head.in_features,
        vocab_size=head.out_features,
        blank=blank % head.out_features,
        beams=beams,
        **_shared(peer, c),
    )
    ours.head = head
    return _for_inference(ours, c)


def _layers(module: Any) -> list[Any]:
    return list(module.values()) if known_kind(module) in SEQUENCES else [module]


def _projection(c: Conversion, owner: nn.Module, part: nn.Module) -> Linear:
    if not isinstance(part, Linear):
        c.refuse(owner, f"it has a {type(part).__name__} where a last Linear should stand")
    return part


def _split(c: Conversion, peer: nn.Module, parts: list[nn.Module]) -> tuple[nn.Module, nn.Module]:
    """The front end, which ends with the last part that changes the lengths, and the encoder."""
    count = max((n for n, part in enumerate(parts, 1) if resizes(part)), default=0)
    if not 0 < count < len(parts):
        c.refuse(peer, "its encoder must compute features, and then encode them")
    encoder = Stack(parts[count:])
    # A causal encoder would share its window, under which the features are other ones.
    window = None if causal_window(encoder) is None else FULL
    return ResizingStack(parts[:count], window=window), encoder


def _shared(peer: Any, c: Conversion) -> dict[str, Any]:
    # Only what transcription calls is converted. Modules for training alone are left behind.
    for tensor in (*peer.parameters(), *peer.buffers()):
        c.discard(tensor)
    tokenizer = peer.hparams.tokenizer
    if hasattr(tokenizer, "lab2ind"):
        labels = dict(tokenizer.lab2ind)
        tokenizer = from_parts(
            model={"type": "BPE", "vocab": labels, "merges": []},
            decoder={"type": "Fuse"},
            special=[label for label in labels if label[0] + label[-1] == "<>"],
        )
    elif not (hasattr(tokenizer, "serialized_model_proto") and tokenizer.serialized_model_proto()):
        c.refuse(peer, "its tokenizer must be a loaded SentencePieceProcessor or a CTCTextEncoder")
    return {"tokenizer": tokenizer, "sample_rate": peer.audio_normalizer.sample_rate}


def _for_inference(model: Any, c: Conversion) -> nn.Module:
    """In eval mode and, as in SpeechBrain, without a voice detector."""
    c.set_mode(model, training=False)
    model.vad = False
    return model.eval()
