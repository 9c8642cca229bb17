"""Transducers against transformers, on tiny random models that it saves."""

import pytest
import torch
import transformers as peer
from torch.testing import assert_close
from transformers.loss.loss_tdt import tdt_loss

import harken
from harken import Window
from tests.models.test_lattice import VOCAB, parts
from tests.parity.test_checkpoints import CLOSE, END, SIZES, sounds, write_tokenizer
from tests.reference import randomized

FAMILIES = ["tdt", "rnnt", "nemotron"]
# Whole chunks and hops, one sample less and more, and a stage's odd and even ends.
LENGTHS = 15_360, 15_359, 15_361, 7_777, 8_640, 8_799, 2_560


def publish(family, folder):
    write_tokenizer(folder)
    encoder = SIZES | {"subsampling_conv_channels": 8}
    options = {"vocab_size": END + 1, "blank_token_id": END, "decoder_hidden_size": 24}
    options |= {"pad_token_id": END, "max_symbols_per_step": 50 if family == "tdt" else 3}
    features = peer.ParakeetFeatureExtractor()
    if family == "nemotron":
        encoder |= {"sliding_window": 7, "default_num_lookahead_tokens": 2}
        config = peer.NemotronAsrStreamingConfig(encoder_config=encoder, **options)
        model = peer.NemotronAsrStreamingForRNNT(config)
        features = peer.NemotronAsrStreamingFeatureExtractor()
    elif family == "tdt":
        model = peer.ParakeetForTDT(peer.ParakeetTDTConfig(encoder_config=encoder, **options))
    else:
        model = peer.ParakeetForRNNT(peer.ParakeetRNNTConfig(encoder_config=encoder, **options))
    randomized(model).eval()
    # Make the blank win about half of the time, and staying on a frame rare.
    inputs = features(sounds(16_000)[0].numpy(), sampling_rate=16_000, return_tensors="pt")
    logits = model(**inputs, decoder_input_ids=torch.tensor([[END, 4, 9]])).logits.detach()
    model.joint.head.bias.data[END] += (logits[..., :END].amax(3) - logits[..., END]).median()
    model.joint.head.bias.data[END + 1 : END + 2] -= 2
    model.generation_config.decoder_start_token_id = END
    model.generation_config.suppress_tokens = (
        list(range(END + 1, model.joint.head.out_features)) or None
    )
    model.save_pretrained(folder)
    features.save_pretrained(folder)
    return model, lambda x: features(x.numpy(), sampling_rate=16_000, return_tensors="pt")


def frames_of(original, inputs, **options):
    outputs = original.get_audio_features(**inputs, **options)
    return outputs.pooler_output[0, : outputs.attention_mask.sum()]


def tokens_of(original, inputs):
    tokens = original.generate(**inputs, max_new_tokens=999).sequences[0].tolist()
    return [token for token in tokens if token != END]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_has_the_frames_scores_and_tokens_of_each_item(family, tmp_path):
    original, features = publish(family, tmp_path)
    model, items = harken.load(tmp_path), sounds(*LENGTHS)
    frames, found = (call(harken.pack(items)) for call in (model.acoustic_model(), model.generate))
    for x, own, (best,) in zip(items, frames.unbind(), found, strict=True):
        assert_close(own, frames_of(original, features(x)), **CLOSE)
        assert best.tokens == tokens_of(original, features(x))
        logits = original(**features(x), decoder_input_ids=torch.tensor([[END, 4, 9]])).logits
        blanks = logits[0, : len(own), :, : END + 1].log_softmax(2)[..., END].flatten()
        assert_close(model(x[None], targets=[[4, 9]]).scores[:, 0], blanks, **CLOSE)
    assert any(best.tokens for (best,) in found)


@pytest.mark.parametrize("piece", [333, 3_840])
@pytest.mark.parametrize("lookahead", [0, 2])
def test_nemotron_streams_its_offline_frames(lookahead, piece, tmp_path):
    original, features = publish("nemotron", tmp_path)
    window = Window.chunked(lookahead + 1, 6 // (lookahead + 1))
    live = harken.stream(harken.load(tmp_path), window=window)
    for x in sounds(*LENGTHS):
        streamed = torch.cat([*(live.push(part[None]) for part in x.split(piece)), live.flush()], 1)
        expected = frames_of(original, features(x), num_lookahead_tokens=lookahead)
        assert_close(streamed[0], expected, **CLOSE)


def test_nemotron_streams_the_tokens_that_transformers_streams(tmp_path):
    original, features = publish("nemotron", tmp_path)
    model, (x,) = harken.load(tmp_path), sounds(5 * 3_840)
    chunks = features(x).input_features[:, : 17 + 4 * 24].split([17, 24, 24, 24, 24], 1)
    theirs = original.generate(input_features=(c for c in chunks), num_lookahead_tokens=2).sequences
    captions = harken.Captions(model, [f"{token} " for token in range(END)])
    ours = "".join(map(captions.push, x.split(1000))).split()
    assert ours == [str(token) for token in theirs[0].tolist() if token != END] != []


@pytest.mark.parametrize("family", FAMILIES)
def test_it_transcribes_the_same_after_saving(family, tmp_path):
    publish(family, tmp_path)
    model, items = harken.load(tmp_path), sounds(16_000, 0, 1, 399, 30_000)
    harken.save(model, tmp_path / "saved")
    for beams in (1, 3):
        batched = model.transcribe(items, sample_rate=16_000, beams=beams, vad=False)
        loaded = harken.load(tmp_path / "saved")
        assert batched == [
            loaded.transcribe(x, sample_rate=16_000, beams=beams, vad=False)[0] for x in items
        ]
    assert any(result.text for result in model.transcribe(items, sample_rate=16_000, vad=False))


@pytest.mark.parametrize("sigma", [0.0, 0.05])
def test_the_loss_with_durations_and_its_gradients(sigma):
    durations, blank, sizes = (0, 1, 2, 3, 4), 2, [(9, 3), (1, 2), (4, 7), (12, 1)]
    frames, predictions, targets, joiner = parts(sizes, blank, durations, torch.float32)
    lattice = harken.join(
        frames, predictions, targets, joiner=joiner, blank=blank, durations=durations
    )
    ours = harken.transducer_loss(lattice, sigma=sigma)
    losses = []
    for x, y, target in zip(frames.unbind(), predictions.unbind(), targets, strict=True):
        logits = joiner(x[:, None] + y)[None].split([VOCAB, len(durations)], 3)
        lengths = torch.tensor([len(x)]), torch.tensor([len(target)])
        losses.append(tdt_loss(*logits, torch.tensor([target]), *lengths, blank, durations, sigma))
    sources = frames.values, predictions.values, *joiner.parameters()
    assert_close(
        *((y, torch.autograd.grad(y, sources)) for y in (ours, torch.stack(losses).mean()))
    )
