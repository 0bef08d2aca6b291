"""What a run says about itself."""

import re
import time

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import hotlap
from hotlap.config.code import ALGORITHMS, fitting
from hotlap.monitor import diagnosis, display
from hotlap.policy.scores import Estimate

from helpers import opened, rows, same_weights, train, train_from_replay, weights
from toy_envs import Counter


class Fixed(gym.Env):
    """Episodes of two steps. Each step pays `pay(action, steps of all copies so far)`."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)
    clock = 0

    def __init__(self, pay, seen=1.0):
        self.pay, self.seen, Fixed.clock = pay, np.array([seen], np.float32), 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.seen, {}

    def step(self, action):
        self.steps, Fixed.clock = self.steps + 1, Fixed.clock + 1
        return self.seen, float(self.pay(action, Fixed.clock)), False, self.steps == 2, {}


@pytest.fixture
def warnings_of(out, capfd, monkeypatch):
    monkeypatch.setattr(diagnosis, "_PATIENCE", 100)

    def warnings_of(pay, algo="ppo", seen=1.0, **options):
        begin = train if algo == "ppo" else hotlap.train
        begin(lambda: Fixed(pay, seen), out=out, algo=algo, **{"quiet": False} | options)
        return re.findall("Warning: (.*)", capfd.readouterr().err)

    return warnings_of


def regardless(_, clock):
    """Returns vary a little, whatever the actions are."""
    return 1 + (clock % 3) / 1000


@pytest.mark.parametrize("reward", [0, -100])
def test_a_return_that_never_varies(warnings_of, reward):
    (said,) = warnings_of(lambda *_: reward, steps=256, ent_coef=1)
    assert re.search(
        f"had a return of {2 * reward}\\b.*with --set 'exploration_bonus.*--imitate", said
    )


class Saves(Fixed):
    def get_state(self):
        return self.steps

    def set_state(self, state):
        self.steps = state


class HasGoals(Saves):
    observation_space = gym.spaces.Dict(
        dict.fromkeys(("achieved_goal", "desired_goal"), Fixed.observation_space)
    )

    def __init__(self, pay, actions=Fixed.action_space):
        super().__init__(pay)
        self.seen, self.action_space = dict.fromkeys(self.observation_space, self.seen), actions

    def compute_reward(self, achieved, desired, info):
        return 0.0


@pytest.mark.parametrize(
    ("env", "algo", "says"),
    [
        (HasGoals, hotlap.PPO(), "hindsight replay, with --algo dqn."),
        (lambda pay: HasGoals(pay, gym.spaces.Box(-1, 1)), hotlap.PPO(), "with --algo sac."),
        (HasGoals, hotlap.DQN(her=False), "with --set her=true."),
        (HasGoals, hotlap.DQN(), "--imitate search"),
        (Saves, hotlap.PPO(), "--imitate search"),
        (Fixed, hotlap.DQN(), "--algo ppo --set 'exploration_bonus="),
        (Fixed, hotlap.PQN(exploration_bonus=0.1), "a higher exploration_bonus"),
    ],
)
def test_the_remedy_for_equal_returns_fits_the_environment_and_is_not_in_use(env, algo, says):
    with opened(lambda: env(lambda *_: 0)) as envs:
        assert says in diagnosis.for_equal_returns(envs, algo.as_dict(), fitting(envs.spec))


def test_workers_tell_whether_their_environments_can_save_a_state():
    class Saved(Counter):
        get_state = set_state = lambda *_: None

    with opened(Saved, workers=1) as envs:
        assert envs.can_save_state


def test_check_says_so_too():
    (finding,) = hotlap.check("MountainCar-v0").findings
    assert "had a return of -200" in finding.text
    assert "exploration_bonus" in finding.remedy


def test_entropy_gone_before_any_progress(warnings_of):
    (said,) = warnings_of(regardless, steps=1024, learning_rate=0.3, log_every=32)
    assert re.search("entropy is gone.*higher ent_coef", said)


@pytest.mark.parametrize(
    ("algo", "says"),
    [
        (hotlap.PPO(ent_coef=0), "--set ent_coef=0.02"),
        (hotlap.A3C(), "a higher ent_coef"),
        (hotlap.SAC(), "a higher target_entropy"),
        (hotlap.SAC(ent_coef=0.1), "a higher ent_coef"),
        (hotlap.IQL(), "a lower learning_rate"),
    ],
)
def test_the_remedy_for_lost_entropy_changes_a_setting_that_the_algorithm_uses(algo, says):
    assert diagnosis._for_lost_entropy(algo.as_dict()).startswith(f"Try {says}")


def test_entropy_that_goes_as_the_return_rises_is_healthy(warnings_of, out):
    assert warnings_of(lambda action, _: action, steps=1024, learning_rate=0.01, log_every=32) == []
    assert rows(out)[-1]["train/entropy"] < rows(out)[0]["train/entropy"] / 20


def test_diverging_values(warnings_of):
    settings = {"hidden": [8], "learning_starts": 16, "learning_rate": 30, "gamma": 0.5}
    (said,) = warnings_of(regardless, "dqn", steps=200, eval_episodes=0, **settings)
    assert "values are diverging" in said


def test_a_policy_that_ends_far_below_its_best(warnings_of):
    (said,) = warnings_of(lambda _, clock: 100 < clock < 250, steps=384, eval_every=64, ent_coef=1)
    assert "ends at 0, far below its best of 2" in said


@pytest.mark.parametrize("norm_obs", [False, True])
def test_large_observations_that_nothing_scales(warnings_of, norm_obs):
    said = warnings_of(regardless, seen=5000, norm_obs=norm_obs)
    assert ["norm_obs=true" in text for text in said] == [True] * (not norm_obs)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_presets_healthy_run_has_no_warning_and_shows_its_figures(out, capfd, algo):
    run = hotlap.train("CartPole-v1", algo, out=out, steps=40_000)
    said = capfd.readouterr().err
    assert "Warning" not in said
    figures = "entropy .*, KL .*, explained variance" if algo == "ppo" else "epsilon .*, Q .*, real"
    assert re.search(figures, said)
    assert re.search(r"Evaluation at .*\(95% interval \S+ to \S+, \d+ episodes\)", said)
    assert (run.score.mean, run.score.samples) == (run.eval_mean, 10)


def test_a_slow_environment_is_named_with_its_remedy(out, capfd, monkeypatch):
    monkeypatch.setattr(diagnosis, "_SECONDS_TO_JUDGE", 0)
    train(lambda: Fixed(lambda *_: time.sleep(0.01) or 1), out, quiet=False)
    assert re.search(
        r"Time: environment \d+%, acting.*--workers.* \d\d ms: --preset sample-efficient",
        capfd.readouterr().err,
    )


@pytest.mark.parametrize(("algo", "says"), [("sac", "higher train_freq"), ("ppo", "n_epochs")])
def test_slow_updates_are_named_with_what_makes_fewer_of_them(algo, says):
    known = diagnosis.Diagnosis(ALGORITHMS[algo](), None, 1, False)
    known.seconds.update(update=9, acting=1)
    (said,) = known.at_the_end()
    assert says in said
    assert "batch_size" not in said


def test_a_return_that_still_rises_is_told_from_noise_and_from_a_plateau():
    def said(means):
        known = diagnosis.Diagnosis(hotlap.PPO(), None, 1, False)
        known.evaluations += [Estimate(x, 0.6 * x, 1.4 * x, 10) for x in means]
        return "".join(known.of_last_step(100))

    assert "hotlap resume RUN --steps 200" in said([4, 7, 11, 23, 40])
    assert said([4, 10, 32])
    assert not said([4, 7, 11, 39, 40]) + said([4, 10, 14])
    assert sum(bool(said(x)) for x in np.random.default_rng(0).lognormal(0, 0.3, (500, 5))) < 5


def test_check_draws_no_conclusion_from_a_few_steps():
    report = hotlap.check(lambda: Fixed(lambda *_: time.sleep(0.1) or 0))
    assert not any("Every reward" in finding.text for finding in report.findings)
    assert "too few to tell" in report.facts["episodes"]


def test_the_real_value_and_the_curve_by_hand():
    known = diagnosis.Diagnosis(hotlap.DQN(gamma=0.5), None, 1, False)
    known.see([hotlap.envs.episodes.Episode(0, 6, 3, {})])
    assert known.real_value() == pytest.approx((3.5 + 3 + 2) / 3)
    assert display.sparkline([0, 7, 1, 1]) == "▁█▂▂"


@pytest.mark.parametrize("count", [2, 3, 10, 5000])
def test_an_interval_is_students(count):
    values = np.random.default_rng(0).normal(size=count)
    expected = stats.t.interval(0.95, count - 1, values.mean(), stats.sem(values))
    assert Estimate.of(values)[1:3] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("low", [0, -1])
@pytest.mark.parametrize("wins", [1, 8])
def test_the_interval_of_successes_is_wilsons(low, wins):
    shares = stats.binomtest(wins, 10).proportion_ci(method="wilson")
    found = Estimate.of_returns([1.0] * wins + [low] * (10 - wins))
    assert found[1:3] == pytest.approx([low + share * (1 - low) for share in shares], rel=1e-5)


def test_an_interval_of_returns_stays_among_them_and_is_not_empty_for_want_of_successes():
    assert Estimate.of_returns([0.0] * 8 + [0.7, 0.9]).low == 0
    assert Estimate.of_returns([0.0] * 10)[1:3] == pytest.approx((0, 0.2775), abs=1e-4)


def test_a_callback_logs_what_the_present_policy_says_and_changes_nothing(tmp_path):
    def probe(event):
        event.log(value=event.policy.value(np.zeros(4)))

    watched = train_from_replay("CartPole-v1", tmp_path / "a", "dqn", callback=probe)
    values = [row["value"] for row in rows(watched) if "value" in row]
    assert values[-1] == hotlap.load(watched, "last").value(np.zeros(4)) != values[0]
    alone = train_from_replay("CartPole-v1", tmp_path / "b", "dqn")
    assert same_weights(weights(watched), weights(alone))


@pytest.mark.parametrize(
    ("name", "says"), [("total_timesteps", "steps"), ("policy_kwargs", "hidden")]
)
def test_stable_baselines3s_names_are_translated(out, name, says):
    with pytest.raises(hotlap.UsageError, match=f"no setting '{name}'. Use {says}"):
        train("CartPole-v1", out, **{name: 1})
