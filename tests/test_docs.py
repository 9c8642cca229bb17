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


@pytest.mark.parametrize("name", PAGES)
def test_examples_run(name):
    code = "\n".join(PAGES[name])
    if "speechbrain" in code:
        pytest.importorskip("speechbrain")
    exec(compile(code, name, "exec"), {"__name__": "example"})
