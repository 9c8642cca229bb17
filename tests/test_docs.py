"""The Python blocks of each page run, in order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


NEED_PEERS = [name for name in PAGES if name in ("speechbrain.md", "slp.md")]


def run(name):
    exec(compile("\n".join(PAGES[name]), name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("name", [name for name in PAGES if name not in NEED_PEERS])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(name)
