"""Games whose agents have different roles: whose reward and whose win is whose, and their runs."""

import json
import os
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

import hotlap
from hotlap import UsageError, cli
from hotlap.envs.base import HasRoles
from hotlap.multiagent.roles import grouped
from hotlap.roles import opponents
from hotlap.runners import league
from hotlap.runs.folder import RunFolder
from hotlap.spaces.reading import SpaceOptions

from helpers import (
    config_of,
    learning_rows,
    opened,
    same_weights,
    stop_at_step,
    train,
    train_from_replay,
    weights,
)
from players import Cards, Hunt, Raffle, Signal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

AUTO = SpaceOptions(roles=("auto",))
SMALL = {"hidden": [8], "steps": 128, "envs": 3}


@pytest.fixture(autouse=True)
def _turns_are_short(monkeypatch):
    monkeypatch.setattr(league, "_TURN", 16)
    monkeypatch.setattr(opponents, "FIRST_INTERVAL", 32)
    monkeypatch.setattr(opponents, "STEPS_BETWEEN_DRAWS", 16)


@pytest.fixture(scope="module")
def hunt(tmp_path_factory):
    return train(Hunt, tmp_path_factory.mktemp("hunt") / "run", **SMALL)


def rules_of(env, reading=AUTO, **args):
    with pytest.raises(HasRoles) as found:
        opened(env, args=args, reading=reading)
    return found.value.rules


def hits(seen):
    return seen


def misses(seen):
    return (seen + 1) % 3


@pytest.mark.parametrize(
    ("agents", "setting", "roles"),
    [
        ("player_0 player_1", "auto", {"player": 2}),
        ("first second", "auto", {"agent": 2}),
        ("X O", "auto", {"agent": 2}),
        ("black_0 white_0", "auto", {"agent": 2}),
        ("predator prey", "auto", {"predator": 1, "prey": 1}),
        ("archer_0 archer_1 Knight7", "auto", {"archer": 2, "knight": 1}),
        ("a_0 a_1 b_0 b_1", "auto", {"a": 2, "b": 2}),
        ("team1_unit0 team1_unit1 team2_unit0", "auto", {"team1_unit": 2, "team2_unit": 1}),
        ("car_0 car_1 car_9", "auto", {"car_0": 2, "car_9": 1}),
        ("../up_0 up_1 Up_2", "auto", {"up": 2, "up-2": 1}),
        ("predator prey", "shared", {"agent": 2}),
        ("red_0 red_boss blue_0", "red,red_b,blue", {"red": 1, "red_b": 1, "blue": 1}),
    ],
)
def test_agents_are_grouped_by_their_names_and_spaces(agents, setting, roles):
    game = SimpleNamespace(action_space=lambda _: spaces.Discrete(2))
    game.observation_space = lambda agent: spaces.Discrete(2 + agent.endswith("9"))
    found = grouped(game, agents.split(), setting.split(","))
    assert {role: len(own) for role, own in found.items()} == roles


@pytest.mark.parametrize(
    ("env", "args", "teams"),
    [
        (Hunt, {}, [["wolf"], ["hare"]]),
        (Hunt, {"hare": 10}, [["wolf", "hare"]]),
        (Hunt, {"hare": 0}, [["wolf", "hare"]]),
        (Signal, {}, [["sender", "receiver"]]),
        (Raffle, {}, [["north"], ["east"], ["south"], ["west"], ["middle"]]),
        (Raffle, {"pair": True}, [["north", "east"], ["south"], ["west"], ["middle"]]),
        ("mpe/simple_world_comm", {}, [["leadadversary", "adversary"], ["agent"]]),
        ("mpe/simple_tag", {}, [["adversary"], ["agent"]]),
        ("mpe/simple_speaker_listener", {}, [["speaker", "listener"]]),
    ],
)
def test_random_play_shows_which_roles_are_rivals(env, args, teams):
    rules = rules_of(env, **args)
    assert (list(map(list, rules.teams)), rules.rivals_within) == (teams, ())


def test_self_play_declares_roles_rivals_or_partners():
    declared = [SpaceOptions(roles=("auto",), self_play=x) for x in (True, False)]
    assert rules_of(Hunt, declared[0], hare=10).teams == (("wolf",), ("hare",))
    assert rules_of(Hunt, declared[1]).teams == (("wolf", "hare"),)


def test_teams_can_be_declared_and_an_opponent_never_takes_a_partners_seat(out):
    """Each sees the number of its seat. The partner is replaced only by name."""
    run = train(Raffle, out, env_args={"drawn": False}, teams="west+East", **SMALL | {"steps": 48})
    teams = config_of(run.roles["north"])["record"]["spaces"]["game"]["teams"]
    assert teams == [["west", "east"], ["north"], ["south"], ["middle"]]
    seen = []

    def notes(seat):
        seen.append(seat)
        return 0

    hotlap.evaluate(run, role="west", opponent=notes, episodes=1)
    assert sorted(seen) == [0, 2, 4]
    hotlap.evaluate(run, role="west", opponent={"east": notes}, episodes=1)
    assert seen[3:] == [1]
    with pytest.raises(UsageError, match="west has a partner, east, and there is no policy"):
        hotlap.evaluate(hotlap.load(run, role="west"), Raffle, opponent="random")


def test_each_role_has_its_own_reward():
    """Both wolffs hit thrice: 60 each, and wolf_1 has 3 more. The hare has 3 x 2 - 60."""
    wolffs = hotlap.evaluate(hits, Hunt, role="wolf", opponent=lambda seen: 2, episodes=8)
    hare = hotlap.evaluate(lambda seen: 2, Hunt, role="hare", opponent=hits, episodes=2)
    assert set(wolffs.returns) == {60, 63}
    assert (set(wolffs.outcomes), hare.returns, hare.outcomes) == ({1}, [-54] * 2, [-1] * 2)


def test_teammates_win_together():
    """Wolves that miss have 0 and 3, so 1.5 as a team. The hare has 3, which ties with wolf_1."""
    wolffs = hotlap.evaluate(misses, Hunt, role="wolf", opponent=lambda seen: 1, episodes=8)
    assert (set(wolffs.returns), set(wolffs.outcomes)) == ({0, 3}, {-1})
    hare = hotlap.evaluate(lambda seen: 1, Hunt, role="hare", opponent={"wolf": misses}, episodes=2)
    assert (hare.returns, hare.outcomes) == ([3, 3], [1, 1])


def test_a_row_learns_from_its_own_roles_rewards():
    reading = SpaceOptions(roles=("auto",), role="wolf")
    with opened(Hunt, 2, reading=reading) as envs:
        cards = envs.native_observations()
        step = envs.step(np.array([cards[0], (cards[1] + 1) % 3]))
    assert sorted(step.reward) == [10, 11]


def test_partners_have_no_outcome_and_a_later_mover_is_paid_too():
    def says(card):
        return card + 2

    def hears(word):
        return [word - 1.5]

    for role, own, other in ("sender", says, hears), ("receiver", hears, says):
        scores = hotlap.evaluate(own, Signal, role=role, opponent=other, episodes=4)
        assert (scores.returns, scores.lengths, scores.outcomes) == ([1] * 4, [1] * 4, [])
    with pytest.raises(UsageError, match="sender has a partner, receiver, and there is no policy"):
        hotlap.evaluate(says, Signal, role="sender")


@pytest.mark.parametrize(
    ("begin", "env", "algo", "options"),
    [
        (train, Hunt, "ppo", {"recurrent": "gru", "recurrent_size": 4, "critic_only": "state"}),
        (train_from_replay, Hunt, "dqn", {"env_args": {"leaves": True}, "pool_size": 3}),
        (train, Signal, "ppo", {"policy_lag": 1}),
    ],
)
def test_a_run_with_roles_resumes_exactly(tmp_path, begin, env, algo, options):
    options = SMALL | options | {"steps": 400, "log_every": 32, "eval_every": 100}
    whole = begin(env, tmp_path / "whole", algo, **options)
    part = begin(env, tmp_path / "part", algo, callback=stop_at_step(200), **options)
    assert part.cut_short
    assert part.steps < hotlap.resume(part, quiet=True).steps
    for role, own in whole.roles.items():
        assert same_weights(weights(own), weights(part.out / role))
        assert learning_rows(own) == learning_rows(part.out / role)
        (other,) = RunFolder(own).checkpoints.open("last").state()["runner"]["roles"].values()
        assert bool(other["versions"]) == (env is Hunt)


def test_a_kill_between_two_roles_saves_loses_no_exactness(tmp_path):
    def kill(event):
        if event.kind == "checkpoint" and event.step > 200:
            raise MemoryError

    options = SMALL | {"steps": 400, "keep_checkpoints": 1, "eval_episodes": 0}
    whole = train(Hunt, tmp_path / "whole", **options)
    with pytest.raises(MemoryError):
        train(Hunt, tmp_path / "part", callback=kill, **options)
    wolf, hare = (RunFolder(tmp_path / "part" / x).checkpoints.steps() for x in whole.roles)
    assert wolf[-1] > hare[-1]
    assert RunFolder.existing(tmp_path / "part", "wolf").checkpoints.open().step == hare[-1]
    fork = hotlap.resume(tmp_path / "part" / "hare", out=tmp_path / "fork", quiet=True)
    assert all(same_weights(weights(whole.roles[x]), weights(fork.roles[x])) for x in whole.roles)


def test_a_signal_saves_every_role_at_one_step(out):
    def interrupt(event):
        if event.kind == "log" and event.out.name == "hare" and event.step > 50:
            os.kill(os.getpid(), signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(hotlap.Interrupted) as stop:
        train(Hunt, out, callback=interrupt, **SMALL | {"steps": 4000, "log_every": 16})
    last = {RunFolder(out / role).checkpoints.steps()[-1] for role in ("wolf", "hare")}
    assert (last, stop.value.out, signal.getsignal(signal.SIGTERM)) == ({96}, out, before)


def test_partners_learn_a_code_and_keep_the_same_best(out):
    options = {"envs": 32, "n_steps": 4, "steps": 6000, "learning_rate": 1e-2, "eval_episodes": 30}
    run = train(Signal, out, hidden=[16], n_epochs=4, **options)
    assert len({RunFolder(own).checkpoints.open("best").step for own in run.roles.values()}) == 1
    scores = hotlap.evaluate(run, episodes=60)
    assert scores["sender"].returns == scores["receiver"].returns
    deaf = hotlap.evaluate(run, role="sender", opponent="random", episodes=60)
    assert scores["sender"].mean > 0.6 > deaf.mean


def test_the_best_of_a_rival_is_chosen_on_the_same_games_against_the_same_opponents(out):
    """The wolffs learn to hit. The hare's return in training falls, though it plays ever better."""
    options = {"envs": 16, "n_steps": 6, "steps": 3000, "learning_rate": 1e-2, "eval_episodes": 10}
    run = train(Hunt, out, hidden=[16], n_epochs=4, **options)
    returns = [row["episode/return"] for row in learning_rows(run.roles["hare"])]
    assert returns[-1] < returns[0] - 20
    assert hotlap.evaluate(run, role="hare", opponent=run).returns == [9 - 60] * 20
    assert RunFolder(run.roles["hare"]).checkpoints.open("best").step > 2000


def test_a_role_is_loaded_exported_and_played_by_its_name(hunt, tmp_path):
    assert hunt.eval_mean is None
    assert hunt.roles["wolf"].eval_mean > 0 > hunt.roles["hare"].eval_mean
    seen, mask = {"time": np.zeros(2)}, [0, 0, 1, 0]
    assert hotlap.load(hunt, role="Hare").act(seen, mask) == 2
    assert hotlap.export(hunt, format="numpy", role="hare") == hunt.out / "hare" / "policy.py"
    together = hotlap.evaluate(hunt, role="wolf", opponent=hunt, episodes=1)
    assert hotlap.play(hunt, video=tmp_path / "all.gif").returns == together.returns
    assert hotlap.play(Hunt, random=True, video=tmp_path / "random.gif").lengths == [3]
    assert [x.env for x in hotlap.plot(hunt, out=tmp_path / "x.png")] == [
        "Hunt (hare)",
        "Hunt (wolf)",
    ]


def test_init_from_gives_each_role_its_own_weights(hunt, out):
    options = SMALL | {"learning_rate": 1e-12, "workers": 1}
    again = train(Hunt, out, init_from=hunt, **options)
    for role, own in again.roles.items():
        before, after = weights(hunt.roles[role], None), weights(own)
        assert all(np.allclose(before[k], after[k], atol=1e-6) for k in before if "networks" in k)


def test_seeds_of_roles_from_the_command_line(out, capfd):
    def command(*words):
        with pytest.raises(SystemExit, match=r"^0$"):
            cli.main([*map(str, words), "--json"])
        return json.loads(capfd.readouterr().out)

    run = train(Hunt, out, seeds=2, jobs=1, **SMALL)
    assert run.roles["hare"].score.samples == 2
    resumed = command("resume", out, "--steps", 200, "--jobs", 1)
    assert resumed["runs"][1]["roles"]["hare"]["out"] == str(out / "seed-1" / "hare")
    scores = command("eval", out, "--episodes", 2)["roles"]
    assert [len(scores[role]["runs"][0]["seeds"]) for role in ("wolf", "hare")] == [2, 2]
    assert command("eval", out / "seed-0", "--role", "wolf")["mean"] > 0
    facts = command("check", "players:Hunt")["facts"]
    assert facts["players"] == "3 who move at once: wolf (2) against hare (1)"
    assert facts["hare: action mask"] != facts["wolf: action mask"] == "none"


def test_prefixes_part_agents_that_would_share_a_policy(out):
    run = hotlap.train(Cards, "a3c", out=out, roles="a,b", quiet=True, eval_episodes=2, **SMALL)
    assert config_of(run.roles["b"])["record"]["spaces"]["game"]["teams"] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"roles": "shared"}, "observation spaces differ: wolf_0 has Discrete.*roles=auto"),
        ({"roles": "wolf"}, "No prefix in roles=wolf fits hare_0"),
        ({"roles": "wolf,hare,fox"}, "prefix fox, which is left with no agent"),
        ({"teams": "wolf+hare,wolf"}, "names a role twice"),
        ({"env": Cards, "teams": "a+b"}, "teams is for a game with several roles"),
        ({"teams": "wolf,hare", "self_play": False}, "teams has no effect"),
        ({"runner": "ray"}, "train by turns, which the ray runner cannot do"),
        ({"imitate": hits}, "--imitate teaches one policy"),
        ({"ignore": "smell"}, "ignore names 'smell'"),
        ({"env": [Hunt, Hunt]}, "has the roles wolf, hare, and a search or a curriculum"),
        ({"env": "CartPole-v1", "roles": "a,b"}, "roles is for PettingZoo's games"),
        ({"env_args": {"hare": 10}, "pool_size": 2}, "pool_size has no effect"),
    ],
)
def test_what_roles_cannot_do_is_refused_before_a_folder_is_made(out, options, message):
    with pytest.raises(UsageError, match=message):
        train(out=out, **{"env": Hunt} | options)
    assert not out.exists()


def test_a_role_has_to_be_named_and_does_not_train_alone(hunt, tmp_path):
    with pytest.raises(UsageError, match=r"has the roles wolf, hare\. Choose one with --role"):
        hotlap.load(hunt)
    with pytest.raises(UsageError, match=r"no role 'wolff'\. Did you mean wolf\?"):
        hotlap.evaluate(hunt, role="wolff")
    with pytest.raises(UsageError, match="is the role wolf, not hare"):
        hotlap.load(hunt.roles["wolf"], role="hare")
    with pytest.raises(UsageError, match="opponent plays wolf, which is the role that is scored"):
        hotlap.evaluate(hunt, role="wolf", opponent=hunt.roles["wolf"])
    with pytest.raises(UsageError, match="Hunt has the roles wolf, hare"):
        hotlap.evaluate("random", Hunt)
    with pytest.raises(UsageError, match="--role is wolf for one, and hare for the other"):
        hotlap.evaluate(list(hunt.roles.values()))
    alone = shutil.copytree(hunt.roles["wolf"], tmp_path / "wolf")
    with pytest.raises(UsageError, match="only trains beside the others"):
        hotlap.resume(alone)
    with pytest.raises(UsageError, match="a search or a curriculum"):
        hotlap.tune(Hunt, out=tmp_path / "search")


def test_a_run_opens_by_itself_if_the_series_around_it_is_damaged(tmp_path):
    run = train("CartPole-v1", tmp_path / "seed-0")
    (tmp_path / "series.toml").write_text("runs = [")
    assert hotlap.load(run).act(np.zeros(4)) in (0, 1)
