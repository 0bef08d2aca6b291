"""What keeps a new algorithm or a new kind of space from touching many files."""

import re
from pathlib import Path

import pytest

import hotlap

from helpers import same_weights, train_from_replay, weights

SOURCE = Path(hotlap.__file__).parent


def files_with(pattern, depth=1):
    found = (path for path in SOURCE.rglob("*.py") if re.search(pattern, path.read_text("utf-8")))
    return {"/".join(path.relative_to(SOURCE).parts[:depth]) for path in found}


def test_only_spaces_envs_and_nets_ask_what_kind_a_space_is():
    asks = r"actions\.(discrete|bounded)|field\.(kind|layout|stacked|choices)"
    imports = r"spaces\.\w+ import .*\b(Discrete|Contin|Image|Numbers|Categ|Grid|Flags)"
    assert files_with(f"{asks}|{imports}") == {"envs", "nets", "spaces"}


def test_nothing_outside_its_home_asks_whether_an_environment_has_several_agents():
    """`envs` tells a game by its class, and `usercode` lists the libraries that need no trust.

    `opponents` and `device_opponents` fill the free seats. `turns` is the home of games in JAX.
    """
    asks = r"""["']pettingzoo|import pettingzoo|hotlap\.multiagent|possible_agents|\.players\b"""
    asks += r"|envs\.(opponent_seats|pool_size|moves)|(if|and|or|not) [\w.]*self_play"
    homes = "multiagent/", "jaxenvs/turns.py"
    elsewhere = {file for file in files_with(asks, 2) if not file.startswith(homes)}
    recognising = {"envs/kinds.py", "envs/resolving.py", "envs/opening.py", "core/usercode.py"}
    assert elsewhere == recognising | {"roles/opponents.py", "roles/device_opponents.py"}


def test_runners_and_roles_know_no_algorithm():
    classes = "PPO|A3C|DQN|PQN|TD3|SAC|ActorCritic|Epochs|LambdaReturns|TwinCritics|O(n|ff)Policy"
    assert files_with(rf"import .*\b({classes})\b") == {"__init__.py", "algos", "api", "config"}


def test_nothing_outside_its_home_asks_whether_data_is_replay():
    asks = r"(isinstance|issubclass|type)\(.*\b(Replay|Rollouts|O(n|ff)Policy|\w+Buffer)\b"
    asks += r"|(has|get)attr\(.*(buffer_size|learning_starts)|case (Replay|Rollouts)"
    assert files_with(asks, 2) == {"roles/buffers.py", "api/agent.py"}


def test_the_code_that_learns_reads_no_modules_name_and_no_callers_frame():
    assert not files_with(r"_getframe|currentframe|inspect\.stack|f_back|f_globals")
    assert files_with(r"__module__|getmodule") <= {"core", "envs"}


@pytest.mark.parametrize("parent", [hotlap.DQN, hotlap.TD3])
def test_a_subclass_learns_what_its_parent_does_wherever_it_lives(parent, tmp_path):
    env = "CartPole-v1" if parent is hotlap.DQN else "Pendulum-v1"
    places = parent.__module__, "elsewhere"
    classes = parent, *(type("Same", (parent,), {"__module__": place}) for place in places)
    first, *others = (
        weights(train_from_replay(env, tmp_path / str(number), cls(), eval_episodes=0))
        for number, cls in enumerate(classes)
    )
    assert first["normaliser.moments.0.samples"] > 0
    assert all(same_weights(first, other) for other in others)


def test_the_source_stays_small():
    files = list(SOURCE.rglob("*.py"))
    assert max(sum(file.parent == other.parent for other in files) for file in files) <= 20
    ppo = [SOURCE / "algos" / f"{name}.py" for name in ("ppo", "on_policy", "algorithm")]
    assert sum(len(file.read_text("utf-8").splitlines()) for file in ppo) < 550
