"""Threads share a large program's kernels, and change nothing but the time."""

import os
import queue
import threading
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hotlap.compute.native import threads as pools
from hotlap.compute.native.program import NativeCode

from helpers import same_weights, train, train_from_replay, weights
from toy_envs import Film

X = np.random.default_rng(0).standard_normal((300, 300), np.float32) / 10


def long_chain(x):
    def step(x, _):
        x = jnp.tanh(x @ x.T)
        return x - x.mean(0), (x * x).sum()

    return jax.lax.scan(step, x, length=20)


def program_on(threads):
    return NativeCode(jax.make_jaxpr(long_chain)(X), 0, [], threads)([])


def bits(program):
    return [array.tobytes() for array in program.run([X])]


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        ("ppo", Film, {}),
        ("dqn", Film, {"buffer_size": 100}),
        ("sac", "Pendulum-v1", {"hidden": [200, 200], "batch_size": 64}),
    ],
)
def test_training_is_the_same_to_the_bit_on_1_2_or_16_threads(algo, env, options, tmp_path):
    start = train if algo == "ppo" else train_from_replay
    alone, *shared = (
        weights(start(env, tmp_path / str(n), algo, threads=n, eval_episodes=0, **options))
        for n in (1, 2, 16)
    )
    assert all(same_weights(alone, each) for each in shared)


def test_programs_that_run_at_once_on_too_few_cores_keep_their_results():
    wanted, found = bits(program_on(1)), []

    def repeat(program):
        found.extend(bits(program) == wanted for _ in range(10))

    callers = [threading.Thread(target=repeat, args=[program_on(n)]) for n in (2, 5, 16)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, callers))
    assert found == [True] * 30


def test_a_call_does_not_wait_for_helpers_that_never_come(monkeypatch):
    program, wanted = program_on(4), bits(program_on(1))
    with monkeypatch.context() as patch:
        patch.setattr(pools, "_requests", unanswered := queue.SimpleQueue())
        assert bits(program) == wanted
    assert unanswered.qsize() == 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gets_helpers_of_its_own_so_that_no_requests_pile_up():
    wanted = bits(program := program_on(2))
    if not (child := os.fork()):
        same, deadline = all(bits(program) == wanted for _ in range(5)), time.monotonic() + 30
        while pools._requests.qsize() and time.monotonic() < deadline:
            time.sleep(0.01)
        os._exit(not same or pools._requests.qsize())
    assert os.waitpid(child, 0)[1] == 0


def test_helpers_stay_for_a_call_and_leave_when_it_fails():
    members, code = queue.SimpleQueue(), NativeCode(jax.make_jaxpr(long_chain)(X), 0, [], 3)

    def noted(address, member):
        members.put(member)
        code.help(address, member)
        members.put(-member)

    def interrupted():
        assert {members.get(timeout=60) for _ in range(2)} == {1, 2}
        time.sleep(0.05)
        assert members.empty()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pools.ThreadPool(types.SimpleNamespace(help=noted), 3).run(interrupted)
    assert {members.get(timeout=60) for _ in range(2)} == {-1, -2}


def test_a_call_beside_another_gives_its_result_or_its_error():
    assert pools.beside(threading.current_thread).result(60).name == "hotlap-helper"
    with pytest.raises(ZeroDivisionError):
        pools.beside(divmod, 1, 0).result(60)
