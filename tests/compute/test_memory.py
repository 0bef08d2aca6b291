"""Runs that are too large for their device. The programs and XLA's counts of them are real."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hotlap
from hotlap import RunError, UsageError
from hotlap.compute import devices, memory, xla
from hotlap.compute.programs import CompiledCall
from hotlap.core.settings import Settings

from helpers import train, train_from_replay
from jax_envs import Corridor
from toy_envs import Counter

MB = 2**20


@pytest.fixture
def gpu(monkeypatch):
    """Each program is checked as if its CPU were a GPU that has `free` bytes."""
    gpu, load = mock.Mock(platform="gpu"), memory.load
    monkeypatch.setattr(memory, "load", lambda *x: load(*x[:-1], x[-1]._replace(device=gpu)))
    monkeypatch.setattr(memory, "_WORTH_A_CHECK", 0)
    monkeypatch.setattr(devices, "free_memory", lambda _: gpu.free)
    return gpu


def square(_, state):
    """Its state is written over, and it needs the product beside that."""
    return {0: jnp.tanh(state[0] @ state[0])}, ()


def count(_, state):
    return {0: state[0] + 1}, ()


def program(function, side, borrowed=None):
    placement = devices.Placement(devices.cpu(1, "stand-in"), compiler="xla")
    state = borrowed or np.ones((side, side), np.float32)
    return CompiledCall(function, Settings(), [state], [], placement)


def test_a_program_needs_its_state_once_and_room_for_the_largest_call_on_its_device(gpu):
    gpu.free = 1.1 * MB
    program(count, 512)
    refusal = pytest.raises(memory.DoesNotFit, match="more of the GPU's memory")
    with refusal, mock.patch.object(xla, "XlaProgram") as allocating:
        program(square, 512)
    allocating.assert_not_called()
    gpu.free = 2.1 * MB
    cycle = [program(square, 512)]
    cycle.append(cycle)
    gpu.free = 1.1 * MB
    with pytest.raises(memory.DoesNotFit):
        program(count, 512)
    del cycle
    held = program(count, 512)
    gpu.free = 0.1 * MB
    program(count, 512, jax.ShapeDtypeStruct(held.state[0].shape, np.float32))


@pytest.mark.usefixtures("without_native_code")
def test_a_run_that_does_not_fit_is_refused_with_what_to_lower(gpu, out):
    gpu.free = 100_000
    advice = r"Lower envs from 2, n_steps from 16, batch_size from 32 or hidden from \[64, 64\]\."
    with pytest.raises(UsageError, match=f"GB is free. {advice}"):
        train(Counter, out)
    assert not out.exists()


def test_seeds_whose_loop_does_not_fit_leave_no_folder(gpu, out):
    gpu.free = 200_000
    with pytest.raises(UsageError, match=r"Lower jobs from 2, envs from 2, .* buffer_size from"):
        train_from_replay(Corridor, out, "dqn", compiler="xla", seeds=2, envs=2, eval_episodes=0)
    assert not out.exists()


def test_running_out_later_gets_the_same_advice_and_the_run_resumes(out):
    def allocate(event):
        if event.kind == "log" and event.step > 32:
            jnp.zeros(2**55, np.uint8).block_until_ready()

    with pytest.raises(RunError, match=r"out of memory\. Lower envs from 2.*RESOURCE_EXHAUSTED"):
        train(Counter, out, callback=allocate)
    assert hotlap.resume(out, quiet=True).steps == 64
