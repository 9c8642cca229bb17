"""Published checkpoints against transformers, on tiny random models that it saves."""

import json
import string

import pytest
import tokenizers
import torch
import transformers as peer
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import harken
from tests.reference import randomized

CLOSE = {"atol": 1e-3, "rtol": 0}
CTC = ["parakeet", "rotary", "relative"]
FAMILIES = [*CTC, "whisper"]
PIECES = [mark + letter for mark in ("▁", "") for letter in string.ascii_lowercase]
SPECIAL = ["end", "start", "en", "de", "transcribe", "nospeech", "notimestamps"]
END, START, ENGLISH, GERMAN, TASK, _, PLAIN = range(len(PIECES), len(PIECES) + len(SPECIAL))
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "layerdrop": 0.0,
}


def write_tokenizer(folder):
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))


def parakeet(folder):
    write_tokenizer(folder)
    encoder = SIZES | {"num_key_value_heads": 4, "subsampling_conv_channels": 8}
    config = peer.ParakeetCTCConfig(encoder_config=encoder, vocab_size=END + 1, pad_token_id=END)
    return peer.ParakeetForCTC(config), peer.ParakeetFeatureExtractor()


def wav2vec2(folder, positions):
    letters = ["<pad>", "<unk>", "|", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({c: index for index, c in enumerate(letters)}))
    config = peer.Wav2Vec2ConformerConfig(
        **SIZES,
        vocab_size=len(letters),
        position_embeddings_type=positions,
        feat_extract_norm="layer",
        hidden_act="swish",
        conv_dim=[8] * 7,
        conv_bias=True,
    )
    model = peer.Wav2Vec2ConformerForCTC(config)
    if positions == "rotary":  # Published ones are rounded, and so differ from the formula.
        model.wav2vec2_conformer.encoder.embed_positions.inv_freq.mul_(0.97)
    return model, peer.Wav2Vec2FeatureExtractor()


def whisper(folder):
    write_tokenizer(folder)
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 96}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], END)
    tokens["decoder_start_token_id"] = START
    config = peer.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **tokens,
        d_model=64,
        vocab_size=PLAIN + 1,
        max_source_positions=100,
        max_target_positions=40,
        begin_suppress_tokens=None,
    )
    model = peer.WhisperForConditionalGeneration(config)
    model.generation_config = peer.GenerationConfig(
        **tokens,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"transcribe": TASK},
        no_timestamps_token_id=PLAIN,
        suppress_tokens=[3, 7, *range(START, PLAIN + 1)],
        begin_suppress_tokens=[5, END],
    )
    return model, peer.WhisperFeatureExtractor(chunk_length=2)


def publish(family, folder):
    builder = {"parakeet": parakeet, "whisper": whisper}.get(family)
    model, features = builder(folder) if builder else wav2vec2(folder, family)
    for part in randomized(model).modules():
        if isinstance(part, nn.BatchNorm1d):
            part.running_mean.normal_(0, 0.3)
            part.running_var.uniform_(0.5, 2)
    model.save_pretrained(folder)
    features.save_pretrained(folder)
    return model, lambda x: features(x.numpy(), sampling_rate=16_000, return_tensors="pt")


def sounds(*lengths):
    """Noise that swells, which does not pass for silence."""
    return [0.1 * torch.randn(n) * torch.linspace(0.1, 1, n) for n in lengths or (16_000, 7_777)]


def logits(model, items):
    if isinstance(model, harken.CTCRecognizer):
        return model(harken.pack(items))
    return model(harken.pack(items), targets=[[*model.prompt(), 1, 30, 9]] * len(items))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_has_the_logits_that_transformers_gives_each_item(family, tmp_path):
    original, features = publish(family, tmp_path)
    model, items = harken.load(tmp_path), sounds(16_000, 2_560, 7_777, 31_999)
    prompt = {"decoder_input_ids": torch.tensor([[START, ENGLISH, TASK, PLAIN, 1, 30, 9]])}
    for x, actual in zip(items, logits(model, items).unbind(), strict=True):
        inputs = features(x)
        expected = original(**inputs, **prompt if family == "whisper" else {}).logits[0]
        if family == "parakeet":  # Its features end with a frame of padding.
            expected = expected[: -(-inputs["attention_mask"].sum() // 8)]
        assert_close(actual, expected, **CLOSE)
        assert_close(actual, logits(model, [x]).values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("language", ["en", "de", None])
def test_whisper_finds_the_greedy_tokens_and_the_language(language, tmp_path, monkeypatch):
    original, features = publish("whisper", tmp_path)
    model, items = harken.load(tmp_path), sounds(16_000, 24_000, 32_000)
    # Random weights loop, and transformers leaves that in.
    (cut,) = model.transcribe(items[0], sample_rate=16_000, language=language, vad=False)
    monkeypatch.setattr("harken.speech.whisper.without_loop", list)
    results = model.transcribe(items, sample_rate=16_000, language=language, vad=False)
    assert results[0].text.startswith(cut.text + " ")
    for x, result in zip(items, results, strict=True):
        options = {"language": language, "task": "transcribe", "max_new_tokens": 35}
        tokens = original.generate(**features(x), **options)[0].tolist()
        assert result.text == model.tokenizer.decode(tokens) != ""
        detected = {ENGLISH: "en", GERMAN: "de"}[int(original.detect_language(**features(x)))]
        assert result.language == (language or detected)


@pytest.mark.parametrize(("family", "beams"), [*((f, 1) for f in FAMILIES), ("whisper", 3)])
def test_transcripts_are_the_same_alone_and_batched(family, beams, tmp_path):
    publish(family, tmp_path)
    model, items = harken.load(tmp_path), sounds(16_000, 0, 1, 399, 1_920, 50_000)
    options = {"sample_rate": 16_000, "beams": beams, "vad": False}
    results = model.transcribe(items, **options)
    assert results == [model.transcribe(x, **options)[0] for x in items]
    assert [result.text for result in results[1:4]] == [""] * 3
    assert all(0 <= w.start <= w.end <= r.duration for r in results for w in r.words)


@pytest.mark.parametrize("prepare", [lambda model: model, harken.freeze, harken.quantize])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_comes_back_with_its_tokenizer(family, prepare, tmp_path):
    publish(family, tmp_path)
    model, items = prepare(harken.load(tmp_path)), sounds()
    harken.save(model, tmp_path / "saved")
    loaded = harken.load(tmp_path / "saved")
    assert_close(logits(loaded, items).values, logits(model, items).values)
    assert loaded.tokenizer.to_str() == model.tokenizer.to_str()
    before, after = (m.transcribe(items, sample_rate=16_000, vad=False) for m in (model, loaded))
    assert before == after


def test_shards_load_as_one_file_does(tmp_path):
    original, _ = publish("rotary", tmp_path)
    whole = {name: x.clone() for name, x in harken.load(tmp_path).state_dict().items()}
    (tmp_path / "model.safetensors").unlink()
    original.save_pretrained(tmp_path, max_shard_size="200KB")
    assert_close(dict(harken.load(tmp_path).state_dict()), whole)


def test_another_architecture_is_named(tmp_path):
    peer.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(harken.Unsupported, match=r"'bert' model\. harken loads .*parakeet_ctc"):
        harken.load(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_missing_file_is_named(family, tmp_path):
    publish(family, tmp_path)
    for file in sorted(tmp_path.iterdir()):
        if family == "whisper" or file.name != "generation_config.json":
            hidden = file.rename(tmp_path / "hidden")
            with pytest.raises(FileNotFoundError, match=f"has no {file.name}"):
                harken.load(tmp_path)
            hidden.rename(file)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_misshapen_or_unknown_weight_is_named(family, tmp_path):
    publish(family, tmp_path)
    file = tmp_path / "model.safetensors"
    weights = {name: x.clone() for name, x in load_file(file).items()}
    name = min(name for name in weights if "layers.1.self_attn" in name)
    for changed, message in [
        ({key: x for key, x in weights.items() if key != name}, f"lacks the weight {name}"),
        (weights | {name: torch.zeros(3)}, rf"{name} of .* is \[3\]"),
        (weights | {"adapter.weight": torch.zeros(3)}, "no place for adapter.weight"),
    ]:
        save_file(changed, file)
        with pytest.raises((ValueError, harken.Unsupported), match=message):
            harken.load(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_training_lowers_the_loss_and_leaves_the_statistics_and_the_file(family, tmp_path):
    publish(family, tmp_path)
    stored = (tmp_path / "model.safetensors").read_bytes()
    model, x, tokens = harken.load(tmp_path), harken.pack(sounds()), [[4, 9, 9, 6], [11, 8]]
    statistics = {name: b.clone() for name, b in model.named_buffers()}
    assert family == "whisper" or any("running_var" in name for name in statistics)

    def loss():
        if family in CTC:
            return harken.ctc_loss(model(x), tokens, blank=model.blank)
        rows = [model.prompt() + row + [model.eos] for row in tokens]
        y = model(x, targets=[row[:-1] for row in rows])
        return nn.functional.cross_entropy(y.values, torch.tensor([t for r in rows for t in r[1:]]))

    before, optimizer = loss().item(), torch.optim.Adam(model.train().parameters(), 1e-3)
    for _ in range(5):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    model.eval()
    assert loss().item() < 0.9 * before
    assert_close(dict(model.named_buffers()), statistics, atol=0, rtol=0)
    assert (tmp_path / "model.safetensors").read_bytes() == stored
