"""Training, resuming, scoring and serving in games with several players."""

import json
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import hotlap
from hotlap import PPO, cli
from hotlap.monitor.selection import Selection
from hotlap.roles import opponents
from hotlap.runs.folder import RunFolder
from hotlap.runs.settings import RunSettings

from helpers import (
    learning_rows,
    lively,
    same_weights,
    stop_at_step,
    train,
    train_from_replay,
    weights,
)
from players import Cards, Duel, Relay

TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _versions_are_kept_often(monkeypatch):
    monkeypatch.setattr(opponents, "FIRST_INTERVAL", 32)
    monkeypatch.setattr(opponents, "STEPS_BETWEEN_DRAWS", 16)


@pytest.mark.parametrize(
    ("begin", "env", "algo", "options"),
    [
        (train, Duel, "ppo", {"recurrent": "gru", "recurrent_size": 4, "pool_size": 3}),
        (train_from_replay, Duel, "dqn", {"pool_size": 3}),
        (train, Relay, "pqn", {"envs": 4}),
    ],
)
def test_a_resume_is_exact_and_the_pool_is_bounded(tmp_path, begin, env, algo, options):
    options = options | {"steps": 320, "log_every": 32, "hidden": [8], "eval_episodes": 0}
    whole = begin(env, tmp_path / "whole", algo, **options)
    part = begin(env, tmp_path / "part", algo, callback=stop_at_step(200), **options)
    assert part.steps < hotlap.resume(part, quiet=True).steps
    assert same_weights(weights(whole), weights(part))
    assert learning_rows(whole) == learning_rows(part)
    saved = RunFolder(whole).checkpoints.open("last").state()["runner"]["actor"]["opponents"]
    assert len(saved["versions"]) in ((2, 3) if env is Duel else (0,))


class Side:
    """Four seats that all see the same."""

    def __init__(self, spec):
        self.spec, self.size, self.mask = spec, 4, spec.all_legal(4)
        self.observation = spec.observations.zeros(4)


def test_opponents_are_earlier_versions_half_of_the_time_and_remember_their_own_turns():
    policy = lively(PPO(recurrent="gru", recurrent_size=4, hidden=[8]), Duel)
    pool = opponents.Opponents(policy.algo, policy._model, np.random.default_rng(0), 4)
    pool.begin(side := Side(policy.spec))
    ages = []
    for version in range(200):
        pool.use([np.full_like(pack, version) for pack in policy._actor._weights], 16 * version)
        ages += [version - actor._weights[0].flat[0] for actor in pool._actors]
    assert 0.4 < np.mean(np.array(ages) == 0) < 0.65
    assert max(ages) > 100
    pool.begin(side)
    pool.act(side, np.array([True, False, True, False]))
    pool.forget(2)
    assert [carry.any() for carry in pool.save()["carries"]] == [True, False, False, False]


def test_tictactoe_from_the_command_line(out, capfd):
    def command(*words):
        with pytest.raises(SystemExit, match=r"^0$"):
            cli.main(list(map(str, words)))
        return capfd.readouterr().out

    assert "2 who take turns, in self-play" in command("check", TICTACTOE)
    run = train(TICTACTOE, out, eval_episodes=6)
    assert sum(learning_rows(run)[-1][f"eval/{x}"] for x in ("wins", "draws", "losses")) == 1
    assert "95% interval" in command("eval", out, "--opponent", "random")
    # One rule against itself would play one game, from both seats.
    itself = json.loads(command("eval", out, "--opponent", out, "--episodes", 400, "--json"))
    assert itself["wins"] == pytest.approx(itself["losses"], abs=0.1)
    assert len({*zip(itself["returns"], itself["lengths"], strict=True)}) > 4
    with pytest.raises(hotlap.UsageError, match="no seat for an opponent"):
        hotlap.evaluate("random", "CartPole-v1", opponent="random")


def test_only_games_that_repeat_get_random_openings():
    policy = lively(PPO(hidden=[8]), Cards)
    dealt = []

    def knowing(card):
        dealt.append(card)
        return card

    scores = hotlap.evaluate(policy, Cards, opponent=knowing, episodes=30)
    assert len(dealt) == sum(scores.lengths)
    assert max(scores.returns) <= 0
    fixed = hotlap.evaluate(policy, Cards, opponent=knowing, episodes=30, env_args={"cards": 1})
    assert len(set(fixed.returns)) > 1


class Bully(Cards):
    """0 earns most against random play, and loses to 1. In training, a coach pays for one move."""

    def __init__(self, coach):
        super().__init__(cards=1)
        self.coach = coach

    def step(self, actions):
        seen, _, *rest = super().step(actions)
        lead = [[0, -1, 10], [1, 0, 0], [-10, 0, 0]][actions["a"]][actions["b"]]
        coached = {agent: float(action == self.coach.wants) for agent, action in actions.items()}
        return seen, {"a": lead, "b": -lead} if self.coach.wants is None else coached, *rest


@pytest.mark.parametrize("wanted", [(0, 1), (1, 0)])
def test_the_best_among_rivals_is_the_one_that_beats_the_other(out, wanted):
    coach = SimpleNamespace(wants=wanted[0])

    def change(event):
        coach.wants = wanted[event.step >= 640]

    options = {
        "env_args": {"coach": coach},
        "eval_env_args": {"coach": SimpleNamespace(wants=None)},
    }
    options |= {"steps": 1920, "eval_every": 640, "eval_episodes": 60, "self_play": True}
    run = train(Bully, out, callback=change, learning_rate=0.003, ent_coef=0.5, **options)
    scores = [row["eval/return"] for row in learning_rows(run) if "eval/return" in row]
    assert (scores[0] > scores[-1]) == (wanted[0] == 0)
    assert (hotlap.load(run).act(0), hotlap.load(run, "last").act(0)) == (1, wanted[1])


def test_a_match_that_is_level_goes_to_the_later_checkpoint():
    selection = Selection(RunSettings(), "terms")
    assert selection.consider(1, {"return": 0.9})
    assert not selection.consider(2, {"return": 1.0}, [-1] * 30 + [1] * 10)
    assert selection.consider(3, {"return": 0.8}, [1] * 30 + [-1] * 10)
    assert selection.consider(4, {"return": 0.7}, [1] * 19 + [-1] * 21)


def test_rivals_who_move_at_once_are_scored_against_random_play_within_the_budget(out):
    run = train(Cards, out, steps=6400, eval_episodes="auto", learning_rate=0.01)
    assert run.eval_mean > 1.5
    assert [hotlap.load(run).act(card) for card in range(3)] == [0, 1, 2]
    assert 0 < json.loads((out / "closing-score.json").read_text())["earlier_eval_steps"] <= 640


def test_a_run_too_short_for_a_budget_still_ends_with_a_match_against_its_best(out, capfd):
    run = train(Cards, out, steps=64, eval_episodes="auto", learning_rate=0.01)
    hotlap.resume(run, env=Cards, steps=128)
    assert "Against the best, of step 64" in capfd.readouterr().err


def test_a_video_shows_the_opponents_moves_too(tmp_path):
    hotlap.play(Duel, random=True, opponent=lambda _: 1, video=tmp_path / "a.gif")
    assert Image.open(tmp_path / "a.gif").n_frames == 6


def test_a_policy_whose_critic_read_the_state_is_served_without_it(out):
    train("mpe2.simple_spread_v4:env", out, critic_only="state", envs=3)
    seen = np.linspace(-1, 1, 18, dtype=np.float32)
    session = onnxruntime.InferenceSession(hotlap.export(out))
    assert session.run(None, {"observation": seen[None]})[0] == hotlap.load(out).act(seen)
    assert hotlap.evaluate(out, episodes=2).lengths == [25, 25]
    game = "mpe2.simple_spread_v4:env"
    assert len(hotlap.evaluate("random", game, opponent=out, episodes=3).outcomes) == 3
