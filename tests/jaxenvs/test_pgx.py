"""pgx's games: whose reward and whose win is whose, and self-play in a compiled rollout."""

import copy
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest
from pgx._src.struct import dataclass
from PIL import Image

import hotlap
from hotlap import PPO
from hotlap.core.errors import RunError, UsageError
from hotlap.envs.base import Options
from hotlap.envs.opening import open_envs
from hotlap.envs.resolving import resolve
from hotlap.jaxenvs import boards
from hotlap.jaxenvs.envs import JaxEnvs
from hotlap.jaxenvs.turns import GameEnvs
from hotlap.nets.noise import KeyedGenerator
from hotlap.policy.episodes import Cuts, FunctionPlayer, play
from hotlap.roles import device_opponents, opponents
from hotlap.roles.scanner import Scanner
from hotlap.runs.folder import RunFolder
from hotlap.spaces.reading import SpaceOptions
from hotlap.spaces.spec import Spec

from helpers import opened, rows, same_weights, stop_at_step, weights

MOVERS = np.array([0, 1, 1, 2, 0, 2, 0], np.int32)
PAY = np.float32([[1, 0, 2], [0, 4, 0], [8, 0, 16], [0, 32, 0], [64, 128, 0], [0, -91, 256]])
STEPS = {0: 1 + 8, 4: 64, 1: 4, 2: 32 + 128 - 91, 3: 0, 5: 256}
"""What each move leads to for its player, up to that player's next turn."""


@dataclass
class State(pgx.State):
    current_player: jax.Array = np.int32(0)
    observation: jax.Array = np.zeros(3, np.float32)
    rewards: jax.Array = np.zeros(3, np.float32)
    terminated: jax.Array = np.False_
    truncated: jax.Array = np.False_
    legal_action_mask: jax.Array = np.array([True, True, False])
    _step_count: jax.Array = np.int32(0)
    _ones: jax.Array = np.int32(0)
    env_id = "relay"


class Relay(pgx.Env):
    """Three players move as in `MOVERS`. With action 1, the last of them gives up the 256.

    A player sees the number of the move, its own id, and how many actions have been 1.
    """

    id, version, num_players = "relay", "v0", 3

    def __init__(self, movers=MOVERS, pay=PAY):
        self._movers, self._pay = jnp.asarray(movers), jnp.asarray(pay)

    def _init(self, key):
        return jax.tree.map(jnp.asarray, State())

    def _step(self, state, action, key):
        pay, is_over = self._pay[state._step_count - 1], state._step_count == len(self._pay)
        return state.replace(
            current_player=self._movers[state._step_count],
            rewards=jnp.where(is_over & (action == 1) & (pay == 256), 0, pay),
            terminated=is_over,
            _ones=state._ones + action,
        )

    def _observe(self, state, player_id):
        return jnp.stack([state._step_count, player_id, state._ones], dtype=np.float32)


RELAY = resolve(Relay)
"""One source, so that the tests share its compiled code."""


def relay(size=3, args=None, limit=None, action=0, **options):
    """Rows 0, 1 and 2 begin in those seats. The others always take `action`."""
    rivals = SpaceOptions(self_play=True)
    envs = opened(RELAY, size, args=args, limit=limit, reading=rivals, **options)
    envs.seat_opponents(FunctionPlayer(lambda seen: action))
    envs.reset(list(range(size)))
    return envs


def test_a_step_has_all_its_seats_rewards_up_to_its_next_turn():
    envs = relay(autoreset=False)
    assert envs.observation[0][:, :2].tolist() == [[0, 0], [1, 1], [3, 2]]
    first, last = (envs.step(np.zeros(3, int)) for _ in range(2))
    assert first.reward.tolist() == [STEPS[0], STEPS[1], STEPS[3]]
    assert first.next_observation[0][:, :2].tolist() == [[4, 0], [2, 1], [5, 2]]
    assert not first.episodes
    assert last.reward.tolist() == [STEPS[4], STEPS[2], STEPS[5]]
    assert last.terminated.all()
    assert last.next_observation[0][:, :2].tolist() == [[6, 0], [6, 1], [6, 2]]
    # The third seat had 2 and 16 before its first move.
    assert [x[:5] for x in last.episodes] == [
        (0, 73, 2, {}, -1),
        (1, 73, 2, {}, -1),
        (2, 18 + 256, 2, {}, 1),
    ]


def test_a_win_is_a_higher_return_than_every_other_seats():
    envs = relay(action=1, autoreset=False)
    envs.step(np.ones(3, int))
    assert [(x.score, x.outcome) for x in envs.step(np.ones(3, int)).episodes] == [
        (73, 0),
        (73, 0),
        (18, -1),
    ]


def test_the_time_limit_counts_the_seats_own_moves_and_cuts_at_its_turn():
    step = relay(limit=1).step(np.zeros(3, int))
    assert step.reward.tolist() == [STEPS[0], STEPS[1], STEPS[3]]
    assert step.truncated.all()
    assert not step.terminated.any()
    assert step.next_observation[0][:, :2].tolist() == [[4, 0], [2, 1], [5, 2]]
    assert step.next_mask.tolist() == [[True, True, False]] * 3


def test_a_game_that_ends_before_the_seats_first_move_is_scored():
    envs = relay(args={"pay": PAY[:3]}, autoreset=False)
    episode = envs.step(np.zeros(3, int)).episodes[-1]
    assert episode[:5] == (2, 18, 0, {}, 1)


def test_a_seat_that_is_never_asked_again_is_truncated(monkeypatch):
    monkeypatch.setattr(boards, "MOST_WAITED", 2)
    envs = relay(args={"movers": np.minimum(np.arange(7), 1)}, autoreset=False)
    step = envs.step(np.zeros(3, int))
    assert (step.truncated[0], step.terminated[0], step.reward[0]) == (True, False, 1 + 8)
    assert step.next_observation[0][0, :2].tolist() == [3, 0]


def test_a_reward_that_is_not_finite_in_an_opening_is_reported():
    with pytest.raises(RunError, match="on reset, the reward is not finite"):
        relay(args={"pay": PAY * np.float32([[np.nan], *[[1]] * 5])})


def test_the_first_mover_wins_whichever_id_pgx_gives_it():
    """Two players who take the first free cell: the first gets 0, 2, 4 and 6, a diagonal."""

    def first_free(seen, mask):
        assert seen[..., 0].sum() <= seen[..., 1].sum(), "its own marks come first"
        return mask.argmax()

    scores = hotlap.evaluate(first_free, "pgx/tic_tac_toe", opponent=first_free, episodes=12)
    games = list(zip(scores.returns, scores.lengths, scores.outcomes, strict=True))
    assert {*games[:2]} == {(1, 4, 1), (-1, 3, -1)}
    assert games == games[:2] * 6


def _certain(algo, spec, action):
    """A model that all but always takes this action."""
    model = algo.build(spec, np.random.default_rng(action), None)
    return eqx.tree_at(
        lambda x: x.networks.actor.head.linear.bias, model, 50 * np.eye(3, dtype="f")[action]
    )


def test_a_compiled_rollout_is_the_one_that_python_steps_and_has_each_groups_version():
    algo, found = PPO(recurrent="gru", recurrent_size=4, hidden=[4], n_steps=8), []
    for kind in Scanner, opponents.SelfPlayer:
        envs = relay(size=4, pool_size=2)
        present, earlier = (_certain(algo, envs.spec, action) for action in range(2))
        actor = kind(algo, jax.device_put(present), envs, 8, 0)
        actor.use(actor._packing.pack(present))
        saved = actor.save()
        pool = {"versions": [actor._packing.pack(earlier)], "playing": np.array([-1, 0, 0, -1])}
        actor.restore(saved | {"opponents": saved["opponents"] | pool}, 0)
        episodes = [x for row in actor.collect(8, {}, False) for x in row.step.episodes]
        found.append((copy.deepcopy(actor.rollout), episodes, actor.save()["opponents"]))
    (compiled, episodes, pool), (stepped, same_episodes, same_pool) = found
    moves, seats, ones = compiled.observation[0].astype(int).transpose(2, 0, 1)
    assert {*seats.ravel()} == {0, 1, 2}
    assert np.array_equal(seats, MOVERS[moves])
    assert np.array_equal(compiled.reward, np.vectorize(STEPS.get)(moves))
    assert np.array_equal(compiled.terminated, np.isin(moves, [4, 2, 5]))
    assert ones.any(0).tolist() == [False, True, True, False]
    assert np.array_equal(compiled.observation, stepped.observation)
    assert episodes == same_episodes
    assert np.any(pool["carries"])
    np.testing.assert_allclose(pool["carries"], same_pool["carries"], atol=1e-5)


@pytest.mark.parametrize("room", [1, 4])
def test_the_compiled_pool_keeps_the_versions_that_pythons_does(room):
    envs, algo = relay(pool_size=room), PPO(hidden=[4])
    model = algo.build(envs.spec, np.random.default_rng(0), None)
    keeper = device_opponents.PoolKeeper(algo, model, envs, 0)
    pool, host = keeper.pool, opponents.Opponents(algo, model, np.random.default_rng(0), room)
    envs.seat_opponents(host)
    drawn = jax.jit(lambda *given, key: device_opponents._drawn(*given, KeyedGenerator(key)))
    met = []
    for steps in range(0, 200_000, 1000):
        packs = [np.full_like(x, steps) for x in keeper._weights]
        host.use(packs, steps)
        keeper.pool, chosen = drawn(pool, packs, key=np.array([0, steps], np.uint32))
        pools = host.save(), keeper.save()["opponents"]
        kept, own = ([version[0][0] for version in each["versions"]] for each in pools)
        assert own == kept
        met += (now := np.array(keeper.pool.versions[0])[chosen, 0] - steps).tolist()
        assert {*now + steps} <= {*kept, steps}
        pool = keeper.pool._replace(counts=keeper.pool.counts + np.int32([0, 1000, 1000]))
    assert 0.42 < np.mean(np.equal(met, 0)) < 0.62


SMALL = {"preset": "none", "quiet": True, "envs": 4, "hidden": [8], "pool_size": 2, "steps": 512}
SMALL |= {"eval_episodes": 0, "log_every": 64, "checkpoint_every": 64, "threads": 1}
SMALL |= {"self_play": True}
KINDS = {
    "ppo": {"n_steps": 8, "n_epochs": 1, "recurrent": "gru", "recurrent_size": 4},
    "dqn": {"batch_size": 8, "learning_starts": 16, "train_freq": 4, "buffer_size": 600},
}


@pytest.fixture
def quick_pool(monkeypatch):
    for module in opponents, device_opponents:
        monkeypatch.setattr(module, "FIRST_INTERVAL", 32)


def pool_of(run):
    return RunFolder(run).checkpoints.open("last").state()["runner"]["actor"]["opponents"]


@pytest.mark.parametrize("algo", KINDS)
def test_a_resume_is_exact_with_the_pool(algo, tmp_path, quick_pool, monkeypatch):
    monkeypatch.delattr(GameEnvs, "_advance")
    monkeypatch.delattr(JaxEnvs, "_advance")
    options = SMALL | KINDS[algo] | {"steps": 1024}
    whole = hotlap.train(RELAY, algo, out=tmp_path / "whole", **options)
    part = hotlap.train(RELAY, algo, out=tmp_path / "part", callback=stop_at_step(640), **options)
    assert part.steps < whole.steps
    assert pool_of(part)["versions"]
    shutil.copytree(part, tmp_path / "other")
    hotlap.resume(part, env=RELAY, quiet=True)
    assert same_weights(weights(whole), weights(part))
    np.testing.assert_equal(pool_of(whole), pool_of(part))
    if algo == "dqn":  # Where Python steps the batch, it takes over the loop's pool.
        monkeypatch.undo()
        other = hotlap.resume(tmp_path / "other", env=RELAY, compiler="native", quiet=True)
        assert pool_of(other)["counts"][0] == pool_of(whole)["counts"][0]


def test_several_seeds_in_one_loop_each_have_their_own_opponents(tmp_path, quick_pool):
    options = SMALL | {"n_steps": 8, "n_epochs": 1, "compiler": "xla", "seeds": 2}
    runs = hotlap.train(RELAY, "pqn", out=tmp_path, **options).runs
    first, second = (pool_of(run)["versions"][0][0] for run in runs)
    assert not np.array_equal(first, second)
    assert all(18 <= rows(run)[-1]["episode/return"] <= 274 for run in runs)


@pytest.fixture(scope="module")
def noughts(tmp_path_factory):
    options = {"steps": 20_000, "eval_every": 10_000, "quiet": True, "threads": 1}
    return hotlap.train("pgx/tic_tac_toe", out=tmp_path_factory.mktemp("pgx") / "run", **options)


def test_self_play_learns_to_beat_random_play(noughts):
    last = [row for row in rows(noughts) if "eval/wins" in row][-1]
    assert last["eval/wins"] > 0.65, "random play wins 44% of its games"
    assert last["eval/wins"] + last["eval/draws"] + last["eval/losses"] == pytest.approx(1)


def test_the_best_is_chosen_by_a_match_among_rivals(out, capsys):
    options = SMALL | KINDS["ppo"] | {"eval_episodes": 3, "eval_every": 256, "quiet": False}
    hotlap.train(RELAY, out=out, **options)
    assert "Against the best, of step 256: wins 0.3" in capsys.readouterr().err


def test_a_run_against_itself_gets_random_openings(noughts, capsys):
    scores = hotlap.evaluate(noughts, opponent=noughts, episodes=100)
    assert "random opening" in capsys.readouterr().err
    assert {*scores.outcomes} == {-1, 0, 1}


def test_games_with_other_cards_are_no_repeats_though_their_moves_are():
    envs = opened("pgx/kuhn_poker", 20, autoreset=False)
    bets = FunctionPlayer(lambda seen: 0)
    scores = play(bets, envs, range(20), (), Cuts(None, None), opponent=bets)
    assert {*zip(scores.returns, scores.outcomes, strict=True)} == {(2, 1), (-2, -1)}
    assert not envs.has_repeated_itself()


def test_a_loaded_policy_takes_pgxs_own_observation_and_mask(noughts):
    game, policy = pgx.make("tic_tac_toe"), hotlap.load(noughts)
    state = game.init(jax.random.key(0))
    assert policy.act(state.observation, mask=state.legal_action_mask & (np.arange(9) == 5)) == 5


def test_a_film_has_the_moves_of_both_players(noughts, tmp_path):
    scores = hotlap.play(noughts, video=tmp_path / "game.gif")
    with Image.open(tmp_path / "game.gif") as film:
        assert abs(film.n_frames - 1 - 2 * scores.lengths[0]) <= 1


def test_a_game_whose_picture_has_text_is_not_filmed_without_it(tmp_path):
    with pytest.raises(UsageError, match="save_svg_animation"):
        hotlap.play("pgx/kuhn_poker", random=True, video=tmp_path / "game.gif")


@pytest.mark.parametrize(("pay", "are_rivals"), [([1, 1, 1], False), ([1, 1, -2], True)])
def test_random_play_tells_rivals_from_partners_and_the_spec_keeps_that(pay, are_rivals):
    source = RELAY.with_args({"pay": np.float32([[0, 0, 0], pay])})
    envs = open_envs(source, 1, Options(pool_size=4))
    assert (envs.has_rivals, envs.pool_size) == (are_rivals, 4 * are_rivals)
    reading = Spec.from_dict(envs.spec.to_dict()).reading
    assert open_envs(RELAY, 1, Options(reading=reading)).has_rivals == are_rivals


def test_partners_are_scored_with_the_policy_in_every_seat():
    envs = opened(RELAY, 3, autoreset=False, pool_size=4, reading=SpaceOptions(self_play=False))
    scores = play(FunctionPlayer(lambda seen: 1), envs, [0, 1, 2], (), Cuts(None, None))
    assert (scores.returns, scores.outcomes, envs.pool_size) == ([73, 73, 18], [], 0)
    assert envs.observation[0][:, 2].tolist() == [6, 6, 6]
    with pytest.raises(UsageError, match="pool_size has no effect"):
        envs.refuse_unused({"self_play": False, "pool_size": 4})


@pytest.mark.parametrize(
    ("name", "args", "seen", "seats"),
    [
        ("animal_shogi", {}, "grid (4, 3, 194)", 1),
        ("go_9x9", {"komi": 6.5}, "grid (9, 9, 17)", 1),
        ("minatar-breakout", {}, "grid (10, 10, 4)", 0),
    ],
)
def test_boards_are_grids_with_their_channels_last(name, args, seen, seats):
    envs = open_envs(resolve(f"pgx/{name}").with_args(args), 1, Options())
    assert (str(envs.spec.observations), envs.opponent_seats) == (seen, seats)
    assert envs.spec.observations.fields[0].layout == "HWC"


@pytest.mark.parametrize(
    ("env", "options", "said"),
    [
        ("pgx/connect4", {}, "pgx/connect_four"),
        ("pgx/tic_tac_toe", {"roles": "x,o"}, "roles is for PettingZoo"),
        ("pgx/hex", {"env_args": {"sise": 5}}, "no argument 'sise'"),
        ("pgx/minatar-breakout", {"self_play": True}, "needs two players or more"),
    ],
)
def test_what_cannot_be_is_refused_before_a_folder_is_made(env, options, said, out):
    with pytest.raises(UsageError, match=said):
        hotlap.train(env, out=out, **options)
    assert not out.exists()
