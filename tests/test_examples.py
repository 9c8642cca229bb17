import numpy as np
import pytest

from examples import activities, digits, questions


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
