"""Whisper folders as people edit and save them with transformers."""

import json

import pytest
import tokenizers
import torch

import harken
from harken.interop.checkpoints.folder import Checkpoint
from harken.speech.recognizer import Job
from harken.speech.segments import Segment
from harken.speech.whisper import _turn
from tests.parity.test_checkpoints import GERMAN, PLAIN, TASK, publish, sounds


def edited(folder, **settings):
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return harken.load(folder)


def heard(model, **options):
    torch.manual_seed(0)
    return model.transcribe(sounds(16_000), sample_rate=16_000, vad=False, **options)[0]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"language": "german"}, {"language": "de"}),
        ({"language": "<|en|>"}, {"language": "en"}),
        ({"forced_decoder_ids": [[1, GERMAN], [2, 9]]}, {"language": "de", "task": "translate"}),
        ({"task": "translate"}, {"task": "translate"}),
        ({"num_beams": 3}, {"beams": 3}),
    ],
)
def test_the_configuration_gives_the_defaults(settings, options, tmp_path):
    publish("whisper", tmp_path)
    plain = edited(tmp_path, task_to_id={"transcribe": TASK, "translate": 9})
    opposite = (
        options | {"language": "en" if options.get("language") == "de" else "de"}
        if "language" in options
        else {}
    )
    assert (
        heard(edited(tmp_path, **settings)) == heard(plain, **options) != heard(plain, **opposite)
    )


@pytest.mark.parametrize(
    "settings", [{"repetition_penalty": 1.2}, {"do_sample": True}, {"language": "dutch"}]
)
def test_a_setting_that_cannot_be_obeyed_is_refused(settings, tmp_path):
    publish("whisper", tmp_path)
    with pytest.raises(harken.Unsupported, match=next(iter(settings))):
        edited(tmp_path, **settings)


def test_an_added_token_is_written(tmp_path):
    original, _ = publish("whisper", tmp_path)
    original.resize_token_embeddings(PLAIN + 2)
    decoder = original.model.decoder
    decoder.layer_norm.bias.data.fill_(1)
    decoder.embed_tokens.weight.data[-1] = 1
    original.save_pretrained(tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_tokens(["Syntocinon"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert "Syntocinon" in heard(harken.load(tmp_path)).text


def test_stale_alignment_heads_and_a_stale_index_do_no_harm(tmp_path):
    publish("whisper", tmp_path)
    expected = heard(harken.load(tmp_path))
    index = {"weight_map": {"x": "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert heard(edited(tmp_path, alignment_heads=[[1, 0], [5, 2]])) == expected
    assert expected.words


def test_a_vocabulary_with_merges_stands_in_for_the_tokenizer(tmp_path):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(["a naïve # banana"] * 3, show_progress=False)
    trained.save_model(str(tmp_path))
    end = trained.get_vocab_size()
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|end|>": end, "new": end + 1}))
    (tmp_path / "config.json").write_text("{}")
    tokenizer, tokens = Checkpoint(tmp_path, "it").tokenizer(), trained.encode("a naïve ban").ids
    assert tokenizer.encode("a naïve ban").ids == tokens
    assert tokenizer.decode([*tokens, end, end + 1]) == "a naïve bannew"


def test_the_language_changes_only_on_a_sure_guess_from_enough_sound():
    job = Job(None)

    def turn(guess, chance, seconds):
        language, _, changes = _turn(
            job,
            Segment(torch.empty(16_000 * seconds), 0, 0, 0),
            (guess, chance),
            [(guess, chance)] * 2,
            0,
        )
        return language, changes

    assert turn("en", 0.4, 20) == turn("de", 0.5, 20) == turn("de", 0.9, 1) == ("en", False)
    assert (turn("de", 0.9, 20), turn("de", 0.9, 20)) == (("de", True), ("de", False))
    assert (turn("en", 0.9, 3), job.language) == (("en", False), "en")
    long = Segment(torch.empty(16_000 * 20), 0, 0, 0)
    assert _turn(job, long, ("en", 0.99), [("en", 0.9), ("de", 0.9)], 0).changes
