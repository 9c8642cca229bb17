"""The Python blocks of each page run, in order."""

import re
from pathlib import Path

import pytest

import harken

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


# tests/parity/test_pages.py runs these.
NEED_PEERS = ["speechbrain.md", "slp.md", "transcription.md"]


def run(name, **names):
    exec(compile("\n".join(PAGES[name]), name, "exec"), {"__name__": "example"} | names)


@pytest.mark.parametrize("name", [name for name in PAGES if name not in NEED_PEERS])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(name)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"::: harken\.([\w.]+)", (ROOT / "docs/api.md").read_text("utf-8"))
    assert set(harken.__all__) - {part for name in listed for part in name.split(".")} == {"ops"}


def test_no_example_escapes_the_tests():
    assert not any("```py\n" in page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
