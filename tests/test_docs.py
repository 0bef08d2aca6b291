import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from hotlap import cli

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


_BRIEFLY = "--set max_seconds=0.001 --set log_every=1 --set eval_episodes=1 --set eval_max_steps=10"
SHORTENED = {
    r"^train": _BRIEFLY,
    r"^tune": "--trials 1 --seeds 2 --jobs 1 --steps 1024 --set eval_episodes=1",
    r"^eval": "--episodes 2",
    r"^play": "--eval-max-steps 3",
    r"--seeds": "--seeds 2 --jobs 1",
    r"--workers": "--workers 2",
    r"--imitate": "--set imitate_updates=10",
    r"^train --dataset": "--set eval_episodes=0 --set eval_max_steps=none",
    r"--imitate rules": "--set imitate_steps=200",
    r"^train mario/|--imitate search": "--set search_steps=100 --set search_corrections=0",
    r"^train mario/": "--set imitate_updates=1",
    r"^train (ALE|mario)/": "--envs 2 --workers 0 --set n_steps=8",
}
"""The flags that are added to a command, so that it takes a moment."""
ONLY_PARSED = r"rom=|--device gpu|--address|--runner ray|minari:|brax/|playground/"
"""These need a ROM, a GPU, a dataset, or a long start. Those that can have tests of their own."""


def commands_of(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", PAGES[page], re.S)).replace("\\\n", "")
    return re.findall(r"^(?:\./run )?hotlap ([^#\n]*)", blocks, re.M)


@pytest.fixture
def readers_files(monkeypatch):
    shutil.copytree(ROOT / "tests/manual", ".", dirs_exist_ok=True)
    Path("examples").symlink_to(ROOT / "examples")
    np.savez(
        "episodes.npz",
        observations=np.tile(np.arange(5) / 5, 20)[:, None],
        actions=np.ones(100, int),
        rewards=np.full(100, 0.5),
        terminations=np.arange(100) % 5 == 4,
        action_masks=np.ones((100, 2), bool),
    )
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)][1:])
def test_a_pages_commands_run(page, readers_files):
    """The README's, which come first, run with the examples."""
    for command in commands_of(page):
        name, *words = shlex.split(command)
        if re.search(ONLY_PARSED, command):
            cli.make_app().commands[name].make_context(name, words)
            continue
        added = (flags for kind, flags in SHORTENED.items() if re.search(kind, command))
        with pytest.raises(SystemExit) as end:
            cli.main([name, *words, *" ".join(added).split()])
        assert end.value.code == 0, command


def test_the_generated_tables_are_current():
    script = runpy.run_path(str(ROOT / "tools/settings_tables.py"))
    stale = [name for name, text in PAGES.items() if script["refreshed"](text) != text]
    assert not stale, "Run: ./run python tools/settings_tables.py"
    shown = [block[2] for text in PAGES.values() for block in script["BLOCK"].finditer(text)]
    assert sorted(shown) == sorted(script["tables"]())


def prose_of(path):
    return re.sub(r"```.*?```", "", path.read_text("utf-8"), flags=re.S)


def anchors_of(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_relative_link_leads_to_one_place():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!\w+:)(.*?)\)", prose_of(page)):
            file, _, anchor = link.partition("#")
            target = page.parent / (file or page.name)
            if not target.exists() or (anchor and anchors_of(target).count(anchor) != 1):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.toml"), *ROOT.glob("examples/*.py")]
    text = "".join(file.read_text("utf-8") for file in files)
    assert set(re.findall(r"docs/([\w-]+\.md)", text)) <= set(PAGES)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\) \|", PAGES["README.md"], re.M))
    assert listed == set(PAGES) - {"README.md"}
