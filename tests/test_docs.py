import re
from pathlib import Path

import pytest

from hotlap.api.code import ALGORITHMS
from hotlap.core.settings import declared
from hotlap.runs.settings import RunSettings

from helpers import run_script

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```python" in text])
def test_a_pages_code_runs(page, tmp_path):
    done = run_script("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.S)), tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("cls", [RunSettings, *ALGORITHMS.values()])
def test_every_setting_is_documented_with_its_default(cls):
    page = PAGES[f"{getattr(cls, 'name', 'settings')}.md"]
    for name, about in declared(cls).items():
        row = re.search(rf"^\| `{name}`( †)? \| `(.*?)` \|", page, re.M)
        assert row, name
        assert (bool(row[1]), about.read(row[2])) == (about.fixed, about.read(about.default)), name
