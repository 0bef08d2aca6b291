"""A value that a person types is read as it was meant, or refused: never as something else."""

import contextlib
import json
from pathlib import Path

import gymnasium as gym
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hotlap
from hotlap import PPO, UsageError, cli
from hotlap.core import schedules, values
from hotlap.envs.episodes import parse_metrics
from hotlap.envs.resolving import resolve
from hotlap.games.console.moves import read_macros

from helpers import config_of
from toy_envs import Counter

seeded = settings(max_examples=200, deadline=None, derandomize=True, database=None)
REFUSED = object()
COUNTRIES = [(",", "."), (".", ","), (" ", ","), ("\u202f", ","), ("'", "."), ("_", "."), ("", ".")]
counts = st.integers(0, 10**9) | st.integers(1, 999).map(lambda n: n * 1000)


def read(reader, *arguments):
    with contextlib.suppress(ValueError):
        return reader(*arguments)
    return REFUSED


def written(number, country, form=","):
    return format(number, form).translate(str.maketrans(dict(zip(",.", country, strict=True))))


@seeded
@given(counts, st.sampled_from(COUNTRIES))
def test_a_count_from_any_country(count, country):
    text = written(count, country)
    assert read(values.convert, text, int) == (REFUSED if text.count(".") == 1 else count)
    assert read(values.convert, text, tuple[int, ...]) in ((count,), REFUSED) or count > 9999


@seeded
@given(st.integers(-(10**9), 10**9), st.integers(1, 5), st.sampled_from(COUNTRIES))
def test_a_real_number_from_any_country(digits, places, country):
    text = written(number := digits / 10**places, country, f",.{places}f")
    assert read(values.convert, text, float) in (number, REFUSED)
    assert read(values.convert, text, float) == number or places == 3


@seeded
@given(st.lists(st.integers(1, 8192), max_size=4), st.sampled_from([",", ", ", " "]), st.booleans())
def test_a_list_of_widths(widths, between, brackets):
    text = between.join(map(str, widths))
    found = read(values.convert, f"[{text}]" if brackets else text, tuple[int, ...])
    assert found == tuple(widths) or (found is REFUSED and not brackets and len(text) == 5)


@seeded
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=6,
    )
)
def test_an_argument_as_json_or_python(value):
    for text in (json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value)):
        assert repr(values.literal(text)) == repr(value)


@seeded
@given(st.floats(0.001, 9), st.floats(0.001, 9), counts.filter(bool), st.sampled_from(COUNTRIES))
def test_a_schedule_from_any_country(start, end, steps, country):
    numbers = [written(number, country, ".4f") for number in (start, end)]
    text = f"linear({numbers[0]}, {numbers[1]}, steps={written(steps, country)})"
    meant = schedules.Schedule("linear", round(start, 4), round(end, 4), 1, steps)
    assert read(schedules.parse, text) in (meant, REFUSED)
    assert read(schedules.parse, text) == meant or country[1] == ","


@pytest.mark.parametrize(
    ("text", "kind", "meant"),
    [
        ("100.000", int, REFUSED),
        ("1.500k", int, REFUSED),
        ("1,5M", int, 1_500_000),
        ("1.000.000", int, 1_000_000),
        ("0,99", float, 0.99),
        ("1,000", float, REFUSED),
        ("\u22120.5", float, -0.5),
        ("10m", float, REFUSED),
        ("1,024", tuple[int, ...], REFUSED),
        ("1,536", tuple[int, ...], REFUSED),
        ("[64,1,024]", tuple[int, ...], REFUSED),
        ("1,536,1,536", tuple[int, ...], REFUSED),
        ("0,5 0,9", tuple[float, ...], REFUSED),
        ("64,,64", tuple[int, ...], REFUSED),
        ("-1,100", tuple[float, ...], (-1, 100)),
        ("linear(1, 0,1)", hotlap.Rate, REFUSED),
        ("linear(1 0, 2)", hotlap.Rate, REFUSED),
        ("linear(1, 0, steps=100.000)", hotlap.Rate, REFUSED),
        ("linear(1,0.5,0.1)", hotlap.Rate, "linear(1.0, 0.5, fraction=0.1)"),
    ],
)
def test_a_setting(text, kind, meant):
    assert read(values.convert, text, kind) == meant


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *((text, REFUSED) for text in ("1,500", "0,5", "100.000", "[1,000]", "1_1", '{"a": }')),
        *((text, text) for text in ("1-1", "007", "1#2", "none", "{name}.csv", "...", "a,b")),
        *((text, REFUSED) for text in ("5.000", "1.500.000", "1.500,25")),
        ("1,000", 1000),
        ("0,0", (0, 0)),
        ("1.500", 1.5),
        ("[1.000, 0.500]", [1, 0.5]),
        ("3,4", (3, 4)),
        ("[1.5, 2.25]", [1.5, 2.25]),
        ("[true,false]", [True, False]),
        ("{a: true, b: left}", {"a": True, "b": "left"}),
        ("{\u201ca\u201d: null}", {"a": None}),
        ("'1,500'", "1,500"),
    ],
)
def test_an_argument(text, meant):
    assert read(values.literal, text) == meant


def test_several_metrics_in_one_flag():
    assert [metric[1:] for metric in parse_metrics(["a:sum, b:max", "c,d:last"])] == [
        ("a", "sum"), ("b", "max"), ("c,d", "last"),
    ]  # fmt: skip
    with pytest.raises(UsageError, match="comma"):
        parse_metrics(["a:sum b:max"])


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("steps = 100.000", "steps must be a whole number with one meaning"),
        ("gamma =\u00a00.9", "no-break space"),
        ("mask = \u201cnone\u201d", "left double quotation mark"),
    ],
)
def test_a_config_file(line, says):
    Path("my.toml").write_text(line, encoding="utf-8")
    with pytest.raises(UsageError, match=says):
        hotlap.train("CartPole-v1", config="my.toml")


def test_dotted_keys_change_one_entry_of_a_table(out, monkeypatch):
    built = []

    def make(config, label):
        built.append(config)
        return Counter()

    spec = gym.envs.registration.EnvSpec("Nested-v0", make, kwargs={"config": {"a": 1, "b": 2}})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    flags = "--env-arg=config.b=1,000 --eval-env-arg=config.c.d=true --env-arg=label=caf\udce9"
    with pytest.raises(SystemExit, match="0"):
        cli.main(
            f"train Nested-v0 --steps=32 --envs=2 --set=n_steps=16 --out={out} {flags}".split()
        )
    assert (built[0], built[-1]) == ({"a": 1, "b": 1000}, {"a": 1, "b": 1000, "c": {"d": True}})
    assert config_of(out)["env_args"]["label"] == {"python": r"'caf\udce9'"}


def test_a_table_is_not_read_as_a_list_of_its_keys():
    with pytest.raises(UsageError, match="hidden must be"):
        PPO(hidden={64: 32})


def test_an_argument_in_quotes_is_read_as_the_kind_that_its_parameter_has():
    def make(size=3, hard=True, name="", scale: float | str = 1.0, rate: float = 1): ...

    typed = {"size": "3k", "hard": "false", "name": "30", "scale": "2", "rate": "0,5"}
    assert resolve(make).with_args(typed).args == typed | {"size": 3000, "hard": False, "rate": 0.5}


def test_a_comma_is_a_decimal_point_only_where_a_real_number_is_wanted():
    def make(g=10.0, size=(1, 1), limit=None): ...

    typed = {"g": "9,81", "size": "9,81", "limit": "nan"}
    found = resolve(make).with_args({k: values.literal(v) for k, v in typed.items()}).args
    assert repr(found) == "{'g': 9.81, 'size': (9, 81), 'limit': nan}"


def test_an_empty_macro_is_refused():
    Path("macros.toml").write_text('jump = ""')
    with pytest.raises(UsageError, match="jump is empty"):
        read_macros("macros.toml")
