"""`--wrapper` and `frame_stack`: what the policy reads, and that a run brings them along."""

import functools
import json
import pickle
import runpy
import shutil
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import ClipReward, FlattenObservation, TransformReward

import hotlap
from hotlap import UsageError, cli
from hotlap.config.plan import Request, plan_to_train
from hotlap.replay.frames import Frames
from hotlap.spaces.reading import SpaceOptions

from helpers import config_of, opened, same_weights, train, train_from_replay, weights
from players import Duel
from toy_envs import AnySpaces, Corridor, Counter, Film, Guess, Lock, Masked

CODE = """
import gymnasium as gym

class Bonus(gym.RewardWrapper):
    def __init__(self, env, extra=1.0):
        super().__init__(env)
        self.extra = extra

    def reward(self, reward):
        return reward + self.extra

def scaled(env, factor=2, extra=0):
    return gym.wrappers.TransformReward(env, lambda reward: factor * reward + extra)
"""
BONUS, SCALED = "mine.py:Bonus", "mine.py:scaled"
UNTRUSTED = "no record that you trained it.*--trust"
# An episode of Counter pays 1, 2 and 3, whatever the actions.


@pytest.fixture(autouse=True)
def _users_file():
    Path("mine.py").write_text(CODE)


def score(policy, env=None, **options):
    return hotlap.evaluate(policy, env, episodes=1, **options).mean


def command(*words):
    with pytest.raises(SystemExit) as end:
        cli.main(list(map(str, words)))
    assert end.value.code == 0


def test_a_run_brings_its_wrappers_to_every_command(out, tmp_path, monkeypatch):
    both = {"wrapper": [BONUS, SCALED], "wrapper_args": {"Bonus": {"extra": 2}, "factor": 10}}
    assert train(Counter, out, frame_stack=2, **both).eval_mean == 120
    monkeypatch.chdir(tmp_path)
    assert score(out) == score(hotlap.load(out), Counter) == 120
    assert score(out, lambda: Counter(length=1)) == 30
    assert score(out, wrapper="none") == 6
    assert score(out, wrapper_args={"factor": 1}) == 12
    film = train(Film, "film", wrapper=ClipReward, wrapper_args={"max_reward": 1}, hidden=[4])
    assert hotlap.play(film, video="film.gif").mean == 3
    assert hotlap.train(config=out / "config.toml", quiet=True).eval_mean == 120
    assert train(Counter, "next", init_from=out).eval_mean == 120
    assert hotlap.resume(out, steps=96, quiet=True).eval_mean == 120
    assert hotlap.resume(out, steps=128, wrapper_args={"factor": 1}, quiet=True).eval_mean == 12
    change = {"step": 96, "setting": "wrapper_args.scaled.factor", "from": 10, "to": 1}
    assert change in config_of(out)["record"]["changes"]
    with pytest.raises(UsageError, match="frame_stack cannot change"):
        hotlap.resume(out, frame_stack=3)


def test_flags_and_a_config_file_name_wrappers(out, capsys):
    Path("own.toml").write_text(f'wrapper = "{BONUS}"\n[wrapper_args]\nextra = 3')
    assert train(Counter, "file", config="own.toml").eval_mean == 15
    flags = "--wrapper", BONUS, "--wrapper", SCALED, "--wrapper-arg", "scaled.extra=0.5"
    command("train", "--config", "file/config.toml", *flags, "--out", out, "--json")
    assert json.loads(capsys.readouterr().out)["eval_mean"] == 31.5
    command("check", "toy_envs:Counter", *flags, "--frame-stack", 3, "--json")
    report = json.loads(capsys.readouterr().out)
    assert report["facts"]["wrappers"] == "Bonus, scaled"
    assert report["facts"]["returns"].startswith("19.5")
    assert "(3, 1)" in report["facts"]["observations"]
    assert "checker" not in str(report["findings"])


def test_workers_seeds_and_stages_have_them(tmp_path):
    assert train(Counter, "workers", wrapper=BONUS, frame_stack=2, workers=1).eval_mean == 9
    unnamed = {"wrapper": lambda env: TransformReward(env, lambda reward: -reward)}
    assert train(Counter, "seeds", seeds=2, jobs=1, **unnamed).eval_mean == -6
    assert hotlap.resume("seeds", steps=96, jobs=1, quiet=True, **unnamed).eval_mean == -6
    assert train([Guess, Counter], "stages", **unnamed).eval_mean == -6


def test_another_machine_gets_the_code_itself():
    source = plan_to_train(Request("CartPole-v1", wrapper=BONUS)).source
    sent = cloudpickle.dumps(source.portable(other_machine=True))
    Path("mine.py").unlink()
    assert pickle.loads(sent).build().extra == 1


@pytest.mark.parametrize(
    "wrapper", [lambda env: ClipReward(env, 0, 1), functools.partial(ClipReward, max_reward=1)]
)
def test_a_wrapper_with_no_name_has_to_be_given_again(wrapper, out):
    assert train(Counter, out, wrapper=wrapper).eval_mean == 3
    with pytest.raises(UsageError, match=r"cannot be imported.*wrapper="):
        score(out)
    assert score(out, wrapper=wrapper) == 3


def test_an_argument_that_is_an_object_has_to_be_given_again(out):
    train(Counter, out, wrapper=TransformReward, wrapper_args={"func": np.negative})
    with pytest.raises(UsageError, match=r"TransformReward.func.*--wrapper-arg"):
        score(out)
    assert score(out, wrapper_args={"func": np.negative}) == -6


def test_a_trained_baseline_has_its_own_and_any_other_has_the_policys(out, capsys):
    wrapped, plain = train(Counter, out, wrapper=BONUS, frame_stack=2), train(Counter, "plain")
    shapes = set()

    def rule(seen):
        shapes.add(seen.shape)
        return 0

    assert hotlap.evaluate(wrapped, baseline=rule).baseline.mean == 9
    assert shapes == {(1,)}
    assert "different wrappers" not in capsys.readouterr().err
    assert hotlap.evaluate(wrapped, baseline=hotlap.load(plain)).baseline.mean == 6
    assert hotlap.evaluate(plain, baseline=hotlap.load(wrapped)).baseline.mean == 9
    assert "different wrappers" in capsys.readouterr().err


def forged(run, name, args=""):
    config = Path(shutil.copytree(run, "theirs", dirs_exist_ok=True), "config.toml")
    text = config.read_text().replace("[env_args]", f"[wrapper_args]\n{args}\n[env_args]")
    config.write_text(f"wrapper = [{name!r}]\n{text}")
    return config.parent


def test_someone_elses_wrapper_is_not_imported_without_trust(guess_run):
    Path("planted.py").write_text(f"open('it ran', 'w').close()\n{CODE}")
    run = forged(guess_run, "planted.py:Bonus")
    for call in (
        lambda: score(run),
        lambda: score(run, Guess),
        lambda: score(hotlap.load(run), Guess),
        lambda: hotlap.evaluate(guess_run, baseline=hotlap.load(run)),
        lambda: hotlap.play(run, video="v.gif"),
        lambda: hotlap.resume(run),
        lambda: hotlap.train(config=run / "config.toml"),
        lambda: hotlap.train(Guess, init_from=run),
    ):
        with pytest.raises(UsageError, match=UNTRUSTED):
            call()
    assert not Path("it ran").exists()
    assert score(run, trust=True) == score(run) == 10
    with pytest.raises(UsageError, match=UNTRUSTED):
        score(forged(guess_run, "planted.py:Bonus", "extra = 2"))


def test_only_gymnasiums_own_classes_need_no_trust_and_trust_calls_no_function(guess_run):
    assert score(forged(guess_run, "gymnasium.wrappers:ClipReward", "max_reward = 0.5")) == 2.5
    with pytest.raises(UsageError, match=UNTRUSTED):
        score(forged(guess_run, "gymnasium.wrappers:RecordVideo", 'video_folder = "elsewhere"'))
    for name in ("importlib.import_module", "__getattr__", "ClipReward.__init__", "vector"):
        run = forged(guess_run, f"gymnasium.wrappers:{name}")
        with pytest.raises(UsageError, match=r"not a gymnasium.Wrapper subclass"):
            score(run, trust=True)
        with pytest.raises(UsageError, match=UNTRUSTED):
            score(run)


def vector():
    return gym.vector.SyncVectorEnv([Counter] * 2)


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (Counter, {"wrapper_args": {"extra": 1}}, "No wrapper has an argument 'extra'. Add --wr"),
        (Counter, {"wrapper": BONUS, "wrapper_args": {"Bonus.exra": 1}}, "mean Bonus.extra"),
        (Counter, {"wrapper": [BONUS, SCALED], "wrapper_args": {"extra": 1}}, "scaled.extra"),
        (Counter, {"wrapper": "gymnasium.wrappers:RepeatAction"}, "--wrapper-arg.*num_repeats"),
        (Counter, {"wrapper": lambda env: None}, "gave a NoneType"),
        (Counter, {"wrapper": "mine.py:gym"}, "is a module"),
        (Counter, {"wrapper": "gymnasium.wrappers:NormalizeObservation"}, "norm_obs"),
        (Counter, {"wrapper": lambda env: gym.wrappers.NormalizeReward(env)}, "norm_reward"),
        (Counter, {"frame_stack": 2, "imitate": "log.npz"}, "logged episodes"),
        (Counter, {"wrapper": BONUS, "imitate": "log.npz"}, "logged episodes"),
        (vector, {"wrapper": BONUS}, "gymnasium.wrappers.vector"),
        (vector, {"frame_stack": 2}, "is a vector environment"),
        (Duel, {"wrapper": BONUS}, "PettingZoo's kind"),
        (Duel, {"frame_stack": 2}, "several agents"),
        ("gymnax/CartPole-v1", {"wrapper": BONUS}, "written in JAX"),
        ("CartPole-v1", {"frame_stack": 2, "backend": "envpool"}, "Leave out --backend"),
        (
            lambda: AnySpaces(spaces.Sequence(spaces.Discrete(2))),
            {"frame_stack": 2},
            "no effect on lists",
        ),
    ],
)
def test_what_cannot_be_wrapped_is_refused(env, options, words, out):
    with pytest.raises(UsageError, match=words):
        train(env, out, **options)
    assert not out.exists()


def test_vector_environments_and_games_take_wrappers_of_their_own_kind():
    own = {"wrapper": "gymnasium.wrappers.vector:ClipReward", "wrapper_args": {"max_reward": 1}}
    assert score("random", vector, **own) == 3
    from pettingzoo.utils import BaseWrapper

    class Counted(BaseWrapper):
        def step(self, action):
            moves.append(action)
            super().step(action)

    moves = []
    score("random", Duel, wrapper=Counted)
    assert moves


def test_a_wrapper_that_hides_the_mask_is_warned_of():
    source = functools.partial(Masked, "obs:action_mask")
    with opened(lambda: FlattenObservation(source())) as envs:
        assert "hides observation['action_mask']" in envs.notices[0].text


def stacked(env, **options):
    return opened(env, reading=SpaceOptions(frame_stack=3), **options)


def pixels(*shape, high=255):
    return spaces.Box(0, high, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "read_as"),
    [
        (spaces.Box(0, 1, (5,)), "numbers (3, 5), flattened"),
        (spaces.Box(0, 1, (5, 5)), "numbers (3, 5, 5), flattened"),
        (spaces.Discrete(4, start=2), "one of 4 x 4 x 4"),
        (spaces.MultiDiscrete([2, 5], start=[1, -1]), "one of 2 x 5 x 2 x 5 x 2 x 5"),
        (spaces.MultiBinary(4), "flags (3, 4)"),
        (pixels(40, 40), "image (3, 40, 40), stacked frames"),
        (pixels(40, 40, 3), "image (3, 40, 40, 3), stacked frames"),
        (pixels(5, 5, high=2), "grid (3, 5, 5), 3 codes one-hot"),
        (pixels(7, 7, 3, high=9), "grid (3, 7, 7, 3), 10 codes one-hot"),
        (
            spaces.Dict(a=spaces.Tuple([spaces.Discrete(2)]), b=spaces.Text(3)),
            "a/0: one of 2 x 2 x 2",
        ),
    ],
)
def test_a_stack_is_read_as_one_of_its_frames_is(space, read_as):
    with stacked(lambda: AnySpaces(space)) as envs:
        assert str(envs.spec.observations) == read_as
        envs.step(np.zeros(1, int))
        assert envs.spec.from_dict(envs.spec.to_dict()) == envs.spec


def test_a_stack_is_oldest_first_and_ends_with_its_episode():
    with stacked(Counter) as envs:
        steps = [envs.step(np.zeros(1, int)) for _ in range(4)]
    before = [step.observation[0].ravel().tolist() for step in steps]
    assert before == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0]]
    assert steps[2].next_observation[0].ravel().tolist() == [1, 2, 3]


def test_replay_keeps_each_frame_of_a_stack_once():
    with stacked(Film, args={"length": 5}) as envs:
        frames = Frames(envs.spec.observations.fields[0], 100)
        for _ in range(4):
            step = envs.step(np.zeros(1, int))
            frames.number(step.observation[0], step.next_observation[0])
    assert frames.save()["added"] == 5


@pytest.mark.parametrize(
    ("place", "mask"), [("obs:action_mask", "auto"), ("obs:open", "open"), ("method", "auto")]
)
def test_masks_are_not_stacked_and_stay_in_reach(place, mask, out):
    # Masked refuses an illegal action.
    run = train(Masked, out, env_args={"place": place}, mask=mask, frame_stack=2, wrapper=BONUS)
    policy = hotlap.load(run)
    seen, _ = (env := policy.stack_frames(Masked(place))).reset()
    assert policy.act(seen, env.unwrapped.legal() if place == "method" else None) in (0, 1)
    with pytest.raises(UsageError, match=r"mine.py:Bonus.*policy.stack_frames\(env\)"):
        policy.act(Masked(place).reset()[0])


def test_goals_are_not_stacked_and_hindsight_goes_on(out):
    run = train_from_replay(Corridor, out, "dqn", frame_stack=2, her=True)
    shapes = [field.shape for field in hotlap.load(run).spec.observations.fields]
    assert shapes == [(1,), (1,), (2, 1)]


class Recall(Guess):
    """It pays for naming the sign of the number before this one."""

    def reset(self, **how):
        first = super().reset(**how)
        self.before = self.number
        return first

    def step(self, action):
        right, self.before = int(action) == (self.before > 0), self.number
        seen, _, *rest = super().step(action)
        return seen, float(right), *rest


def test_a_stack_solves_what_one_frame_cannot_and_resumes_exactly(tmp_path):
    how = {"steps": 4096, "learning_rate": 3e-3, "eval_episodes": 20}
    assert train(Recall, "one", **how).eval_mean < 4
    assert train(Recall, "two", frame_stack=2, **how).eval_mean == 5
    train(Recall, "parts", frame_stack=2, **how | {"steps": 64})
    hotlap.resume("parts", steps=4096, quiet=True)
    assert same_weights(weights("parts"), weights("two"))


def test_a_teacher_gets_single_observations_and_the_search_keeps_the_stack():
    how = {"frame_stack": 2, "imitate_updates": 150, "learning_rate": 1e-5}
    run = train(Lock, "rule", imitate=Lock.key, imitate_steps=200, wrapper=SCALED, **how)
    assert run.eval_mean == 2
    run = train(Lock, "search", imitate="search", search_steps=20_000, workers=0, **how)
    assert run.eval_mean == 1


def test_an_export_acts_on_the_stack_and_says_that_it_lacks_it(out, capfd):
    run = train(
        "CartPole-v1", out, frame_stack=3, wrapper="gymnasium.wrappers:TimeAwareObservation"
    )
    exported, policy = runpy.run_path(hotlap.export(run, format="numpy")), hotlap.load(run)
    assert "lacks: TimeAwareObservation; a stack of 3, oldest first." in capfd.readouterr().err
    stacks = np.random.default_rng(0).normal(size=(20, 3, 5)).astype(np.float32)
    assert [exported["act"](x) for x in stacks] == [policy.act(x) for x in stacks]
