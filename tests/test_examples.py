from examples import digits


def test_the_demo_runs(tmp_path, capsys):
    digits.main(steps=5, picture=tmp_path / "attention.png")
    assert "Digit error on held-out recordings" in capsys.readouterr().out
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")
