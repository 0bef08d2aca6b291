import pytest

from hotlap import PPO, UsageError
from hotlap.config.code import ALGORITHMS
from hotlap.core import schedules, seeds, terminal, values
from hotlap.core.settings import declared, tagged
from hotlap.runs.settings import RunSettings


@pytest.mark.parametrize(
    "text", ["1e6", "1_000_000", "1M", "1m", "1000k", "1,000,000", " 1000000 ", 1e6, 10**6]
)
def test_a_count_is_read_however_it_is_spelt(text):
    assert RunSettings(steps=text).steps == 1_000_000


@pytest.mark.parametrize("text", ["1.5", "1,5", "many", "", "1e999", "nan", True, -3, "1kk"])
def test_a_count_with_no_one_meaning_is_refused(text):
    with pytest.raises(UsageError, match="steps must be"):
        RunSettings(steps=text)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("norm_obs", "False", False),
        ("norm_obs", "true", True),
        ("hidden", "[32, 16]", (32, 16)),
        ("hidden", "32,16", (32, 16)),
        ("hidden", 32, (32,)),
        ("hidden", "[]", ()),
        ("hidden", "AUTO", "auto"),
        ("shared", "no", False),
        ("target_kl", "none", None),
        ("target_kl", "0.02", 0.02),
        ("activation_fn", "ReLU", "relu"),
        ("learning_rate", "3e-4", 3e-4),
        ("learning_rate", "Linear( 1e-3,0 )", "linear(0.001, 0.0)"),
        (
            "critic_learning_rate",
            "linear(1, 0.05, fraction=0.1)",
            "linear(1.0, 0.05, fraction=0.1)",
        ),
    ],
)
def test_a_setting_may_be_text(name, text, value):
    assert getattr(PPO(**{name: text}), name) == value


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("gamma", 1.1, "at most 1"),
        ("gamma", "nan", "finite"),
        ("learning_rate", 0, "above 0"),
        ("learning_rate", "linear(0, 0)", "above 0"),
        ("learning_rate", "linear(1, -1)", "above 0"),
        ("learning_rate", "linear(1e999, 1)", "schedule"),
        ("learning_rate", "cosine(1, 0)", r"such as linear\("),
        ("learning_rate", "exponential(1, 0)", "two positive numbers"),
        ("learning_rate", "linear(1, 0, fraction=2)", "fraction"),
        ("learning_rate", "linear(1, 0, steps=5)", "above 0"),
        ("learning_rate", "linear(1, 1, steps=0)", "at least one step"),
        ("learning_rate", "exponential(1, 0, decay=0)", "at least one step"),
        ("learning_rate", "linear(1, 0, decay=5)", "an exponential one with decay"),
        ("learning_rate", "linear(1, 0, after=-5)", "at least 0"),
        ("hidden", [64, 0], "at least 1"),
        ("hidden", "[64, x]", "whole number"),
        ("norm_obs", "maybe", "true or false"),
        ("activation_fn", "rellu", "Did you mean relu"),
    ],
)
def test_a_bad_value_is_refused_with_what_would_do(name, value, says):
    with pytest.raises(UsageError, match=f"{name} must be .*{says}"):
        PPO(**{name: value})


@pytest.mark.parametrize(
    ("rate", "step", "value"),
    [
        (0.5, 150, 0.5),
        ("linear(1, 0)", 100, 1),
        ("linear(1, 0)", 125, 0.75),
        ("linear(1, 0)", 999, 0),
        ("linear(1, 0.2, fraction=0.5)", 125, 0.6),
        ("linear(1, 0.2, fraction=0.5)", 175, 0.2),
        ("linear(1, 0, steps=0.4k)", 200, 0.75),
        ("exponential(1, 0.01)", 150, 0.1),
        ("exponential(0.9, 0.05, decay=200)", 300, 0.05 + 0.85 / 2.718281828),
        ("exponential(1, 0, decay=1,000, after=1k)", 1099, 1),
        ("exponential(1, 0, decay=1,000, after=1k)", 3100, 0.135335283),
        ("linear(1, 0, after=20)", 140, 0.75),
        ("linear(1, 0, 0.5, after=20)", 140, 0.5),
        ("linear(1, 0, fraction=0.5, after=1,000)", 140, 1),
        ("linear(1, 0, steps=10, after=20)", 119, 1),
        ("linear(1, 0, steps=10,after=20)", 124, 0.6),
    ],
)
def test_a_schedule_follows_its_span(rate, step, value):
    assert schedules.parse(rate).at(step, (100, 200)) == pytest.approx(value)
    assert schedules.parse(str(schedules.parse(rate))) == schedules.parse(rate)


def test_a_rate_that_only_nears_zero_never_stalls():
    assert PPO(learning_rate="exponential(1, 0, decay=9)").ending_at_zero() == []


@pytest.mark.parametrize(
    ("text", "value"),
    [("30", 30), ("true", True), ("None", None), ("(3, 4)", (3, 4)), ("4x4", "4x4"), ("'1'", "1")],
)
def test_an_environments_argument_is_a_literal_or_else_text(text, value):
    assert values.literal(text) == value


def test_neighbouring_seeds_and_purposes_share_no_environment_seed():
    drawn = [
        seed
        for run_seed in (*range(20), 2**40, 2**40 + 1)
        for purpose in ("train", "select", "test", "restart")
        for seed in seeds.env_seeds(run_seed, purpose, 1000)
    ]
    assert len(set(drawn)) == len(drawn)
    assert 0 <= min(drawn) <= max(drawn) < 2**31


def test_text_cannot_drive_the_terminal():
    assert terminal.printable("caf\u00e9\x1b[2J\r\x9b") == "caf\u00e9\\x1b[2J\\r\\x9b"


@pytest.mark.parametrize("cls", ALGORITHMS.values())
def test_each_algorithm_tags_the_settings_that_planning_passes_on(cls):
    assert tagged("inputs", cls) == {"norm_obs", "norm_obs_keys"}
    assert tagged("encoder", cls) == {"cnn", "subtract_background"} & declared(cls).keys()
    assert tagged("imitation", cls) == (set() if cls.name == "iql" else {"imitation"})
