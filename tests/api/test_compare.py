import json

import pytest

import hotlap
from hotlap import UsageError, cli

from helpers import TOYS, train
from toy_envs import Counter, name_the_sign


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("compare"), f"{TOYS}:Parity"
    options = {"seeds": 5, "jobs": 1, "steps": 640, "env_args": {"numbers": 12}}
    train(env, folder / "good", learning_rate=1e-2, **options)
    train(env, folder / "bad", learning_rate=1e-7, **options)
    return folder


def command(capfd, *words):
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["eval", *map(str, words)])
    return capfd.readouterr()


def test_folders_of_seeds_play_the_episodes_that_each_run_would_alone(runs):
    found = hotlap.evaluate([runs / "bad", runs / "good"], episodes=30, seed=4)
    bad, good = found.runs
    assert found.winner == good.name == str(runs / "good")
    assert good.over(bad).mean == pytest.approx(good.score.mean - bad.score.mean)
    for seed, scores in enumerate(bad.seeds):
        assert scores == hotlap.evaluate(runs / f"bad/seed-{seed}", episodes=30, seed=4)


def test_the_command_prints_a_table_and_its_json_has_the_runs(runs, capfd):
    printed = command(capfd, runs / "good", runs / "bad/seed-1", "--baseline=random")
    by_seed, table = printed.out.split("\n\n")
    assert [row.split()[0][-11:] for row in by_seed.splitlines()[1:]] == [
        f"good/seed-{seed}" for seed in range(5)
    ]
    *rows, verdict = table.splitlines()
    assert [row.split()[1] for row in rows] == ["SEEDS", "1", "5", "1"]
    assert verdict.startswith(f"{runs / 'good'} leads ")
    assert verdict.endswith(f"). {runs / 'good'} is the best.")
    assert "One training seed" in printed.err
    data = json.loads(command(capfd, runs / "good", f"--baseline={runs / 'bad'}", "--json").out)
    (good,) = data["runs"]
    assert good["difference"]["mean"] == pytest.approx(good["mean"] - data["baseline"]["mean"])
    assert [len(seed["returns"]) for seed in good["seeds"]] == [20] * 5


def test_a_run_can_be_the_baseline_of_one_run(runs, capfd):
    good, bad = runs / "good/seed-0", runs / "bad/seed-0"
    assert hotlap.evaluate(good, baseline=bad).baseline == hotlap.evaluate(bad)
    printed = command(capfd, good, f"--baseline={bad}", "--eval-max-steps=1")
    assert "Difference" in printed.out
    assert all(f"{run}: 20 of 20 episodes had not ended" in printed.err for run in (good, bad))


def test_on_pure_noise_there_is_no_winner(tmp_path, capfd):
    for number, rate in enumerate((1e-4, 1e-3, 1e-2)):
        options = {"seeds": 3, "seed": 3 * number, "jobs": 1, "learning_rate": rate}
        train(f"{TOYS}:Lottery", tmp_path / str(number), **options)
    printed = command(capfd, *sorted(tmp_path.iterdir()))
    assert printed.out.endswith("There is no clear winner.\n")
    assert len({row.split()[2] for row in printed.out.splitlines()[-4:-1]}) == 3


def test_runs_of_different_tasks_are_refused_until_one_is_named_for_all(tmp_path):
    env = f"{TOYS}:Counter"
    both = [train(env, tmp_path / str(n), env_args={"length": n}) for n in (2, 3)]
    with pytest.raises(UsageError, match="--env-arg length is 2 for one, and 3 for the other"):
        hotlap.evaluate(both)
    assert [x.score.mean for x in hotlap.evaluate(both, env_args={"length": 4}).runs] == [10, 10]
    cut = train(env, tmp_path / "cut", env_args={"length": 2}, max_episode_steps=1)
    with pytest.raises(UsageError, match="--max-episode-steps is"):
        hotlap.evaluate(both[0], baseline=cut)
    with pytest.raises(UsageError, match="holds runs with different settings"):
        hotlap.evaluate(tmp_path)
    with pytest.raises(UsageError, match="is empty"):
        hotlap.evaluate([], Counter)


def test_each_run_plays_with_its_own_stack_beside_a_function(tmp_path):
    both = [train(f"{TOYS}:Guess", tmp_path / str(n), frame_stack=n) for n in (3, 1)]
    found = hotlap.evaluate([*both, name_the_sign], episodes=40)
    assert [x.seeds[0] for x in found.runs[:2]] == [hotlap.evaluate(x, episodes=40) for x in both]
    assert (found.runs[2].name, found.runs[2].score.mean) == ("name_the_sign 2", 5)


def test_copies_of_a_seed_and_unfinished_seeds_are_no_sample(tmp_path):
    for name in "ab":
        train(Counter, tmp_path / "copies" / name)
    with pytest.raises(UsageError, match="have the same seed"):
        hotlap.evaluate(tmp_path / "copies", Counter)
    stop = lambda event: event.out.name == "seed-1" and event.stop()  # noqa: E731
    train(Counter, tmp_path / "half", seeds=2, jobs=1, callback=stop)
    with pytest.raises(UsageError, match="seed-1 has taken 0 steps, and another seed 64"):
        hotlap.evaluate(tmp_path / "half", Counter)


def test_an_agents_file_plays_in_the_environment_of_the_run(out):
    run, env = train(f"{TOYS}:Counter", out, env_args={"length": 2}), Counter()
    hotlap.Agent(hotlap.DQN(hidden=[8]), env.observation_space, env.action_space).save("agent")
    assert hotlap.evaluate(run, baseline="agent", checkpoint="last").baseline.mean == 3
