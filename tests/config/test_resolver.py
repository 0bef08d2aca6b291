"""From layers to settings, with no training."""

import itertools
from pathlib import Path

import pytest
from gymnasium.spaces import Box, Discrete

from hotlap import A3C, DQN, PPO, UsageError, presets
from hotlap.config import resolver
from hotlap.config.code import FROM_SCRATCH
from hotlap.config.plan import Request, plan_to_resume, plan_to_train
from hotlap.config.resolver import Facts, SetBy
from hotlap.runs import config as configs
from hotlap.spaces.reading import USUAL
from hotlap.spaces.spec import Spec

from helpers import TINY, config_of
from toy_envs import Counter, name_the_sign

SPEC = Spec.of(Box(-1, 1, (1,)), Discrete(2), USUAL)
GIVEN_BY = [set_by for set_by in SetBy if set_by != SetBy.GPU]  # The resolver makes that layer.


def planned(env=None, **options):
    """As it is once the environments are open."""
    own = {name: options.pop(name) for name in options.keys() & set(Request._fields)}
    return plan_to_train(Request(env, **own, set=options)).resolved_with(spec=SPEC)


def recorded(plan):
    """The `config.toml` of its run."""
    teacher = plan.teacher and plan.teacher.name
    record = configs.Record(spec=SPEC, spans={}, platform={}, imitate=teacher)
    configs.write_run(Path("config.toml"), plan.as_config(), record)
    return Path("config.toml")


def resumed(plan, **changes):
    request = Request(set=changes)
    return plan_to_resume(*configs.read_run(recorded(plan)), request).resolved_with(spec=SPEC)


def resolved(cls, set_by=SetBy.FLAGS, facts=None, **values):
    layers = [(SetBy.DEFAULT, cls.run_defaults), (set_by, values)]
    return resolver.resolve(cls, layers, Facts(spec=SPEC, **facts or {}))


@pytest.mark.parametrize(("first", "second"), list(itertools.pairwise(GIVEN_BY)))
def test_the_last_layer_wins_and_each_value_keeps_its_source(first, second):
    layers = [(first, {"gamma": 0.5, "vf_coef": 2}), (second, {"gamma": "0.75"})]
    found = resolver.resolve(PPO, layers, Facts(spec=SPEC))
    assert (found.algo.gamma, found.algo.vf_coef, found.run.log_every) == (0.75, 2, 1000)
    sources = [found.set_by[name] for name in ("gamma", "vf_coef", "clip_range", "log_every")]
    assert sources == [second, first, SetBy.DEFAULT, SetBy.SPACES]


@pytest.mark.parametrize("set_by", GIVEN_BY)
@pytest.mark.parametrize("values", [{"recurrent_size": 8}, {"actor_device": "cpu"}])
def test_only_what_the_user_gives_now_is_refused_for_having_no_effect(values, set_by):
    if set_by in (SetBy.FILE, SetBy.FLAGS):
        with pytest.raises(UsageError, match=f"{min(values)} has no effect"):
            resolved(PPO, set_by, **values)
    else:
        assert values.items() <= resolved(PPO, set_by, **values).settings.items()


@pytest.mark.parametrize(
    ("cls", "values", "facts", "runner", "envs", "workers"),
    [
        (PPO, {}, {}, "sync", 8, 0),
        (PPO, {}, {"is_slow": True}, "sync", 8, 3),
        (PPO, {"runner": "ray"}, {}, "ray", 8, 2),
        (PPO, {"runner": "ray", "workers": 3}, {}, "ray", 9, 3),
        (DQN, {"runner": "asl"}, {}, "asl", 16, 0),
        (DQN, {"runner": "asl", "envs": 1}, {}, "asl", 1, 0),
        (A3C, {"envs": 8}, {}, "hogwild", 8, 3),
        (A3C, {"envs": 8}, {"backend": "jax"}, "sync", 8, 0),
    ],
)
def test_the_runner_and_its_sizes_follow_from_the_facts(cls, values, facts, runner, envs, workers):
    run = resolved(cls, facts=facts | {"cores": 3}, **values).run
    assert (run.runner, run.envs, run.workers) == (runner, envs, workers)


def test_each_setting_says_whether_it_may_change_on_resume():
    for cls, change in (PPO, {"gamma": 0.5}), (DQN, {"max_entities": 9}), (A3C, {"envs": 3}):
        resolver.refuse_fixed(resolved(cls, **change), resolved(cls).settings)
    for cls, change in (PPO, {"hidden": [8]}), (DQN, {"n_steps": 9}), (PPO, {"envs": 3}):
        with pytest.raises(UsageError, match=f"{min(change)} cannot change"):
            resolver.refuse_fixed(resolved(cls, **change), resolved(cls).settings)


def test_a_file_overrides_the_preset_and_arguments_override_the_file():
    file = Path("r\u00e9glages d'essai.toml")
    file.write_bytes(b"\xef\xbb\xbfgamma = 0.5\r\nent_coef = 0.25\r\nsteps = '1k'\r\n")
    recorded(planned("CartPole-v1", config=file, ent_coef=0.125))
    config, tuned = config_of("."), presets.named("cartpole").settings("ppo")
    assert (config["steps"], config["gamma"], config["ent_coef"]) == (1000, 0.5, 0.125)
    assert config["gae_lambda"] == tuned["gae_lambda"] != PPO().gae_lambda
    assert config["vf_coef"] == PPO().vf_coef


def test_an_object_is_used_as_given():
    plan = planned("CartPole-v1", algo=PPO(n_steps=16, n_epochs=2))
    assert (plan.preset, plan.algo.gae_lambda) == ("none", PPO().gae_lambda)


@pytest.mark.parametrize("algo", [PPO(gamma=0.75), PPO.from_preset("cartpole", gamma=0.75)])
def test_what_an_object_changes_overrides_the_file(algo):
    Path("file.toml").write_text("gamma = 0.5\nent_coef = 0.25")
    found = planned(Counter, algo=algo, config="file.toml").algo
    assert (found.gamma, found.ent_coef) == (0.75, 0.25)


def test_what_hotlap_worked_out_for_a_run_is_worked_out_anew_unless_it_was_edited():
    file = recorded(planned(Counter, **TINY | {"steps": 200}))
    file.write_text(file.read_text().replace("checkpoint_every = 20", "checkpoint_every = 7"))
    again = planned(config=file, steps=100, n_steps=8).settings
    names = "eval_every", "log_every", "checkpoint_every", "batch_size"
    assert [again[name] for name in names] == [10, 1, 7, 16]


def test_a_presets_value_that_has_no_effect_is_not_refused_on_resume(monkeypatch):
    tuned = {"eval_sample": True, "recurrent_size": 8, "steps": 64}
    monkeypatch.setattr(presets, "every", lambda: [presets.Preset("mine", "*", {"ppo": tuned})])
    plan = planned(Counter, preset="mine", eval_episodes=0)
    assert resumed(plan, steps=96).run.steps == 96
    with pytest.raises(UsageError, match="eval_sample has no effect"):
        resumed(plan, steps=128, eval_sample=True)


def test_a_resume_keeps_what_the_user_chose_though_it_has_lost_its_effect():
    plan = planned(Counter, best_by="length", eval_env_args={"length": 2})
    later = resumed(resumed(plan, eval_episodes=0))
    assert (later.run.best_by, later.eval_env_args) == ("length", {"length": 2})
    with pytest.raises(UsageError, match="best_by has no effect"):
        planned(config=recorded(later))


def test_a_resume_keeps_a_chosen_value_that_equals_the_default():
    usual = DQN().epsilon
    assert resumed(planned(Counter, algo="dqn", noisy=True)).algo.epsilon == 0
    assert resumed(planned(Counter, algo="dqn", noisy=True, epsilon=usual)).algo.epsilon == usual


def test_a_clones_own_spread_is_not_refused_on_discrete_actions():
    plan = planned(Counter, imitate=name_the_sign)
    assert resumed(plan).settings == plan.settings
    assert planned(config=recorded(plan)).algo.log_std_init == plan.algo.log_std_init != 0
    with pytest.raises(UsageError, match="log_std_init has no effect on discrete actions"):
        resumed(plan, log_std_init=plan.algo.log_std_init)


@pytest.mark.parametrize(
    ("name", "hint"), [("A2C", "--algo a3c --runner sync"), ("Recurrent-PPO", "recurrent=lstm")]
)
def test_another_librarys_name_for_an_algorithm_leads_to_ours(name, hint):
    with pytest.raises(UsageError, match=hint):
        planned("CartPole-v1", algo=name)


def on_a_gpu(env="gymnax/Pendulum-v1", **options):
    own = {name: options.pop(name) for name in options.keys() & set(Request._fields)}
    return plan_to_train(Request(env, **own, set=options)).resolved_with(device="gpu")


def of_the_gpu(plan):
    return {name: plan.settings[name] for name, by in plan.set_by.items() if by == SetBy.GPU}


def gradient_steps(plan):
    own = plan.settings
    if "train_freq" in own:
        return own["steps"] * own["gradient_steps"] / own["train_freq"]
    rollout = own["envs"] * own["n_steps"]
    return own["steps"] * own.get("n_epochs", 1) / own.get("batch_size", rollout)


def test_a_gpu_gets_its_own_environments_batch_and_rate():
    plan = on_a_gpu(steps="50M")
    sizes = {"envs": 4096, "n_steps": 32, "batch_size": 16_384, "n_epochs": 4}
    assert of_the_gpu(plan) == sizes | {"learning_rate": plan.algo.learning_rate}
    assert plan.algo.final_rates()["learning_rate"] == 2 * PPO().final_rates()["learning_rate"]
    assert plan.resolved_with(spec=SPEC).run.envs == 4096
    assert plan.resolved_with(device=None).settings == planned_for_a_cpu(steps="50M").settings
    assert not of_the_gpu(on_a_gpu("Pendulum-v1", steps="50M"))
    assert not of_the_gpu(on_a_gpu(steps="50M", runner="ray"))
    assert not of_the_gpu(on_a_gpu(steps="50M", algo=PPO()))


def planned_for_a_cpu(algo=None, **settings):
    return plan_to_train(Request("gymnax/Pendulum-v1", algo, set=settings))


@pytest.mark.parametrize("algo", FROM_SCRATCH)
def test_a_run_of_any_length_keeps_enough_updates_on_a_gpu(algo):
    for steps in (2000, 50_000, 10**6, 10**7, 10**9):
        plan, usual = on_a_gpu(algo=algo, steps=steps), planned_for_a_cpu(algo, steps=steps)
        assert gradient_steps(plan) >= min(gradient_steps(usual), 6400)
        assert plan.algo.data().warm_up < steps
        assert steps > 2000 or not of_the_gpu(plan)
    assert plan.run.envs >= 128


@pytest.mark.parametrize(
    ("algo", "own"),
    [
        ("ppo", {"envs": 256}),
        ("ppo", {"n_steps": 512, "learning_rate": 1e-4}),
        ("ppo", {"batch_size": 64}),
        ("sac", {"train_freq": 1}),
        ("sac", {"envs": 4, "batch_size": 32}),
    ],
)
def test_what_the_user_set_wins_over_a_gpus_values_and_the_others_fit_it(algo, own):
    plan = on_a_gpu(algo=algo, steps="50M", **own)
    assert own.items() <= plan.settings.items()
    assert of_the_gpu(plan).keys() - own.keys()
    assert algo == "sac" or 8 * plan.algo.batch_size <= plan.run.envs * plan.algo.n_steps <= 250_000


def test_a_preset_has_its_own_table_for_a_gpu_or_else_grows_with_the_run():
    table = presets.named("atari").for_gpu("ppo")
    assert of_the_gpu(on_a_gpu("ALE/Pong-v5")) == table
    assert table["policy_lag"] == 1
    assert on_a_gpu("ALE/Pong-v5", policy_lag=0).algo.policy_lag == 0
    assert not of_the_gpu(on_a_gpu("ALE/Pong-v5", runner="ray"))
    assert not of_the_gpu(on_a_gpu("gymnax/CartPole-v1"))
    assert of_the_gpu(on_a_gpu("gymnax/CartPole-v1", steps="100M")).keys() == {"envs", "batch_size"}


@pytest.mark.parametrize("began_on", ["cpu", "gpu"])
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_resume_keeps_its_sizes_on_any_device(algo, began_on):
    plan = on_a_gpu(algo=algo, steps="5M").resolved_with(device=began_on, spec=SPEC)
    for device in "cpu", "gpu":
        later = resumed(plan, steps="500M").resolved_with(device=device)
        assert (later.algo, later.run.envs) == (plan.algo, plan.run.envs)
