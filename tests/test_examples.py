import wave
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import harken
from examples import (
    activities,
    digits,
    finetune,
    live_digits,
    pronounce,
    questions,
    recognize,
    tables,
)


def test_the_demo_runs(tmp_path, capsys):
    digits.main(steps=5, picture=tmp_path / "attention.png")
    assert "Digit error on held-out recordings" in capsys.readouterr().out
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")


def test_activities_reports_each_sensor_and_their_fusion(tmp_path, capsys):
    labels, lengths = np.arange(24) % 2, np.arange(24) + 12
    signal = np.repeat(2.0 * labels - 1, lengths)[:, None].repeat(3, axis=1)
    data = {"accelerometer": signal, "gyroscope": 0 * signal, "subjects": np.arange(24) // 4}
    for name in ("train", "test"):
        np.savez(tmp_path / name, labels=labels, lengths=lengths, **data)
    activities.main(tmp_path, epochs=12)
    assert capsys.readouterr().out.strip().replace("\n\n", "\n").splitlines() == [
        f"{name}: {score} on held-out subjects, {score} on test"
        for name, score in [
            ("accelerometer", "100.0%"),
            ("gyroscope", "50.0%"),
            ("accelerometer + gyroscope", "100.0%"),
        ]
    ]


def test_questions_learns_to_tell_who_from_where(tmp_path, capsys):
    for name in ("train.txt", "test.txt"):
        (tmp_path / name).write_text("HUM:ind Who is Zoë ?\nLOC:city Where ?\n" * 20, "latin-1")
    questions.main(tmp_path, epochs=4)
    assert "100.0% on test" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig", "utf-16"])
def test_questions_are_read_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "train.txt"
    path.write_bytes("HUM:ind Who is Zoë ? \r\n\r\nLOC:city\tWhere ?".encode(encoding))
    expected = [(["who", "is", "zoë", "?"], "HUM"), (["where", "?"], "LOC")]
    assert questions.read(path, encoding) == expected
    if encoding != "latin-1":
        with pytest.raises(SystemExit, match=r"line 1.*--encoding"):
            questions.read(path)


def test_live_digits_reports_each_latency(capsys):
    live_digits.main(steps=3, utterances=2)
    rows = [line for line in capsys.readouterr().out.splitlines() if line.endswith("% |")]
    assert [row.split()[1] for row in rows] == ["1", "3", "7", "15", "31", "offline"]


@pytest.fixture
def recordings(tmp_path):
    """A low tone stands for zero and a high one for one."""
    (folder := tmp_path / "recordings").mkdir()
    for digit in (0, 1):
        for index in (4, 5, 6):
            tone = 9000 * np.sin(np.arange(400 * index) * (0.3 + digit))
            with wave.open(str(folder / f"{digit}_ann_{index}.wav"), "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes(tone.astype("<i2").tobytes())
    return folder


def run_and_resume(example, folder, output, *options):
    """Train for one epoch, find nothing left to do, and go on to a second."""
    heads, steps = [], []
    for epochs in (1, 1, 2):
        example.main([*map(str, [folder, output, "--epochs", epochs, *options])])
        heads.append(harken.load(output).head.weight)
        steps.append(torch.load(output / "last.ckpt")["global_step"])
        if len(heads) == 1:
            options = (*options, "--learning-rate", 0.5)  # A fresh start would now differ.
    assert steps == [steps[0], steps[0], 2 * steps[0]]
    assert torch.equal(heads[0], heads[1])
    assert not torch.equal(heads[1], heads[2])
    return harken.load(output)


@pytest.mark.parametrize("decoder", ["transformer", "location"])
def test_pronounce_resumes_and_tests_on_new_words_only(tmp_path, capsys, decoder):
    (tmp_path / "train.txt").write_bytes(b"AB  AE B\r\nAB  EY B\r\n\r\nBA  B AA\r\n")
    (tmp_path / "dev.txt").write_text("AB  AE B\nA  EY\n")
    (tmp_path / "test.txt").write_text("B  B IY\nZ  Z IY\nZ  Z EH D\n")
    options = "--decoder", decoder, "--max-frames", 4, "--draw", "ab"
    run_and_resume(pronounce, tmp_path, tmp_path / "out", *options)
    assert (tmp_path / "out/alignment.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert "on 1 dev words" in printed
    assert "on 2 test words" in printed


def test_any_listed_pronunciation_counts():
    letters, phonemes = ["?", "A"], ["", "AH", "EY"]
    model = pronounce.build("location", letters, phonemes)
    model.generate = lambda words, **_: [[SimpleNamespace(tokens=[2])]] * len(words)
    words = {"A": [["AH"], ["EY"]], "AA": [["EY", "EY"]]}
    assert pronounce.word_error(model, words, letters, phonemes) == 0.5


def test_recognize_writes_its_tables_and_resumes(tmp_path, recordings, capsys):
    options = "--fsdd", recordings, "--sample-rate", 8000, "--max-frames", 5000
    model = run_and_resume(recognize, tmp_path, tmp_path / "out", *options)
    assert len(model.transcribe(recordings / "0_ann_4.wav")) == 1
    assert "Word error on 2 test recordings" in capsys.readouterr().out
    test = [(row.audio.name, row.text) for row in tables.read(tmp_path / "test.csv")]
    assert test == [("0_ann_4.wav", "zero"), ("1_ann_4.wav", "one")]


def test_digit_tables_replace_no_other_table(tmp_path, recordings):
    (tmp_path / "train.csv").write_text("mine.wav,hello")
    with pytest.raises(SystemExit, match="holds another table"):
        tables.write_digits(recordings, tmp_path / "train.csv", tmp_path / "test.csv")


def test_finetune_changes_the_top_layers_only(tmp_path, recordings):
    before = recognize.build(recognize.train_tokenizer(["zero one"]), 8000)
    harken.save(before, tmp_path / "base")
    (recordings / "train.csv").write_text("0_ann_5,zero\n1_ann_5,one\n")
    options = "--model", tmp_path / "base", "--layers", 1, "--max-frames", 2000
    after = run_and_resume(finetune, recordings, tmp_path / "out", *options).state_dict()
    changed = {name for name, x in before.state_dict().items() if not torch.equal(x, after[name])}
    assert {name[:16] for name in changed} == {"encoder.blocks.1", "head.weight", "head.bias"}

    (recordings / "train.csv").write_text("0_ann_5,zero\n1_ann_5,ONE\n")
    with pytest.raises(SystemExit, match=r"line 2.*its case"):
        finetune.main([*map(str, [recordings, tmp_path / "out", *options])])


@pytest.mark.parametrize(
    "text",
    [
        '0_ann_4.wav,"oh, zéro"\n1_ann_4.wav,one',
        '\ufeffPath,Text\r\n\r\n0_ann_4.wav, "oh, zéro" \r\n,\r\n1_ann_4.wav,one,\r\n',
        "0_ann_4\toh, zéro\n1_ann_4\tone\n\n",
        "id;sentence;file name\n1;oh, zéro;0_ann_4.wav\n2;one;1_ann_4.wav\n",
    ],
)
def test_tables_are_read_as_people_save_them(recordings, text):
    (recordings / "table").write_bytes(text.encode())
    rows = [(row.audio.name, row.text) for row in tables.read(recordings / "table")]
    assert rows == [("0_ann_4.wav", "oh, zéro"), ("1_ann_4.wav", "one")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"1_ann_4.wav,one, two", "Quote a text"),
        (b"1_ann_4.wav,", "a file and its text"),
        (b'1_ann_4.wav,"one', "end of data"),
        (b"1_ann_4.wav,z\xe9ro", "UTF-8"),
        (b"lost.wav,one", "no file"),
        (b"table,one", "not audio"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(recordings, line, cause):
    (recordings / "table").write_bytes(b"0_ann_4.wav,zero\n\n" + line + b"\n0_ann_5.wav,zero")
    with pytest.raises(SystemExit, match=f"line 3: .*{cause}"):
        [row.samples(8000) for row in tables.read(recordings / "table")]


def test_tab_separated_cells_keep_their_quotes(recordings):
    (recordings / "clips").mkdir()
    (recordings / "0_ann_4.wav").rename(recordings / "clips" / "a.wav")
    text = 'client_id\tpath\tsentence_id\tsentence\nx\ta.wav\t1\t"Come in," she said.\n'
    (recordings / "train.tsv").write_text(text)
    assert [row.text for row in tables.read(recordings / "train.tsv")] == ['"Come in," she said.']


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "ID,duration,wav,start,stop,wrd\nu1,0.125,$data_root/0_ann_4.wav,400,1400,zero"),
        ("a.csv", "name,path,words,text,start,end\n1_ann_4,0_ann_4.wav,1,zero,0.05,0.175"),
        ("a.json", '{"audio_filepath":"0_ann_4.wav","start":400,"stop":1400,"text":"zero"}'),
        ("a.csv", "path,text,start,end\n0_ann_4.wav,zero,0.05,0.175"),
        ("a.json", '{"audio_filepath":"0_ann_4.wav","offset":0.05,"duration":0.125,"text":"zero"}'),
    ],
)
def test_a_row_with_times_gives_its_segment(recordings, name, text):
    (recordings / name).write_text(text)
    (row,) = tables.read(recordings / name)
    assert (row.audio.name, row.text) == ("0_ann_4.wav", "zero")
    assert torch.equal(row.samples(16_000), harken.read_audio(row.audio, 16_000)[800:2800])
    with pytest.raises(SystemExit, match="does not lie within"):
        row._replace(stop=99).samples(16_000)


def test_cmudict_is_read_as_published(tmp_path):
    text = ";;; # CMUdict\n;;;\nREAD  R EH D\nREAD(1)  R IY D # verb\n#SIGN  S AY N\n"
    (tmp_path / "words").write_text(text)
    expected = {"READ": [["R", "EH", "D"], ["R", "IY", "D"]], "#SIGN": [["S", "AY", "N"]]}
    assert pronounce.read(tmp_path / "words") == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "path,text,offset,end\n0_ann_4.wav,zero,0,0.1", "offset and end"),
        ("a.csv", "path,text,start_time,end_time\n0_ann_4.wav,zero,0,0.1", "start_time"),
        ("a.csv", "path,text,start,end\n0_ann_4.wav,zero,0.1,0.1", "is empty"),
        ("a.json", '{"audio_filepath":"0_ann_4.wav","text":null}', "audio_filepath and text"),
    ],
)
def test_a_row_that_could_mean_another_sound_or_text_is_refused(recordings, name, text, cause):
    (recordings / name).write_text(text)
    with pytest.raises(SystemExit, match=cause):
        [row.samples(8000) for row in tables.read(recordings / name)]
