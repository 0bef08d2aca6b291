"""Whose reward is whose, in games with several players."""

import numpy as np
import pytest

import hotlap
from hotlap import UsageError
from hotlap.envs.episodes import Episode, parse_metrics
from hotlap.policy.episodes import FunctionPlayer
from hotlap.spaces.reading import SpaceOptions

from helpers import opened, train
from players import Duel, Relay


def duel(steps, **options):
    """Row 0 is a, and row 1 is b. They play 1, and their opponents 2."""
    with opened(Duel, 2, autoreset=False, **options) as envs:
        envs.seat_opponents(FunctionPlayer(lambda _: 2))
        envs.reset([0, 1])
        return [envs.step(np.array([1, 1])) for _ in range(steps)]


def column(steps, name):
    return np.array([getattr(step, name) for step in steps]).reshape(len(steps), -1).T.tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_reward_in_anothers_turn_goes_to_ones_own_last_move(workers):
    steps = duel(3, workers=workers)
    assert column(steps, "reward") == [[1 + 20, 3 + 20, 5 + 1000], [2 + 20, 4 + 20 - 1000, 0]]
    assert column(steps, "terminated") == [[False, False, True], [False, True, False]]
    assert column(steps, "valid") == [[True] * 3, [True, True, False]]
    assert column(steps[:2], "observation") == [[0, 2], [1, 3]]
    assert column(steps[:2], "next_observation") == [[2, 4], [3, 5]]
    # The 20 that b is paid before its first move count in its score, and belong to no move.
    assert steps[1].episodes == [Episode(1, 20 + 22 - 976, 2, {}, -1)]
    assert steps[2].episodes == [Episode(0, 21 + 23 + 1005, 3, {}, 1)]


@pytest.mark.parametrize("options", [{"limit": 2}, {"args": {"moves": 4, "ending": "truncations"}}])
def test_a_time_limit_truncates_at_the_players_own_observation(options):
    last = duel(2, **options)[-1]
    assert (last.truncated.tolist(), last.terminated[0]) == ([True, True], False)
    assert last.next_observation[0][0] == 4
    assert last.next_mask[0].tolist() == [False, True, True]
    assert last.next_mask.any(axis=1).all()


def test_a_game_that_ends_before_ones_first_move_counts():
    scores = hotlap.evaluate(lambda _: 1, Duel, env_args={"moves": 1}, opponent=lambda _: 2)
    assert set(zip(scores.returns, scores.lengths, scores.outcomes, strict=True)) == {
        (1001, 1, 1),
        (20 - 1000, 0, -1),
    }
    assert scores.shares()["wins"] == pytest.approx((0.5, 0.299, 0.701), abs=1e-3)


def test_agents_leave_and_join_and_the_critic_reads_the_state():
    reading, metrics = SpaceOptions(critic_only=("state",)), parse_metrics(["time:sum"])
    with opened(Relay, 3, reading=reading, metrics=metrics) as envs:
        steps = [envs.step(np.array([0, 1, 2])) for _ in range(5)]
    assert column(steps[:4], "reward") == [[10, 0, 0, 0], [11, 21, 31, 41], [0, 0, 32, 42]]
    assert np.array(column(steps[:4], "valid"), int).tolist() == [
        [1, 0, 0, 0],
        [1, 1, 1, 1],
        [0, 0, 1, 1],
    ]
    assert steps[0].terminated.tolist() == [True, False, False]
    assert steps[3].truncated.tolist() == [False, True, True]
    assert [part[2].tolist() for part in steps[3].next_observation] == [[2, 4], [4, 50]]
    assert [episode for step in steps[:4] for episode in step.episodes] == [
        Episode(0, 10, 1, {"time": 1}),
        Episode(1, 104, 4, {"time": 10}),
        Episode(2, 74, 2, {"time": 7}),
    ]
    assert steps[4].valid.sum() == 2


class Endless(Relay):
    """a and b leave at once, and c plays on."""

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["a", "b", "c"], 0
        return self._seen(self.agents), {}

    def step(self, actions):
        self.agents, self.time = ["c"], self.time + 1
        assert self.time < 20
        return self._seen(actions), {}, {"a": True, "b": True}, {}, {}


def test_a_game_that_every_row_has_left_is_given_up():
    with opened(Endless, 2, limit=4) as envs:
        assert len(envs.step(np.zeros(2, int)).episodes) == 2
        assert envs.step(np.zeros(2, int)).valid.all()


def test_every_seat_is_evaluated_with_the_player_as_its_partners():
    scores = hotlap.evaluate(lambda _: 1, Relay, episodes=3)
    assert (sorted(scores.returns), scores.outcomes) == ([11, 72, 104], [])


@pytest.mark.parametrize(
    ("env", "options", "says"),
    [
        (
            Relay,
            {"env_args": {"odd": "c"}, "roles": "shared"},
            r"spaces differ: a has .*, and c has",
        ),
        (Relay, {"pool_size": 4}, "no effect without self-play"),
        (Duel, {"critic_only": "state"}, "state_space"),
        ("CartPole-v1", {"self_play": True}, "needs two players or more"),
        (Duel(), {}, "not an instance"),
    ],
)
def test_refusals(out, env, options, says):
    with pytest.raises(UsageError, match=says):
        train(env, out, **options)
    assert not out.exists()
