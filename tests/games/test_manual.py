import re
from pathlib import Path

import pytest

from hotlap.core.settings import declared
from hotlap.games import atari, football, mame, mario, retro
from hotlap.games.console import game

PAGE = (Path(__file__).parents[2] / "docs" / "games.md").read_text("utf-8")


def defaults_under(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"^\| `(\w+)` \| `(.*?)` \|", section, re.M))


@pytest.mark.parametrize(
    ("module", "heading"),
    [
        (game, "Consoles"),
        (mario, "Super Mario Bros."),
        (retro, "Retro games"),
        (mame, "Fighting games"),
        (football, "Football"),
        (atari, "Atari"),
    ],
)
def test_the_manual_has_each_argument_of_a_game_with_its_default(module, heading):
    shared = defaults_under("Consoles") if issubclass(module.Arguments, game.Arguments) else {}
    shown = shared | defaults_under(heading)
    assert shown.keys() == declared(module.Arguments).keys()
    assert module.Arguments(**shown) == module.Arguments()
