"""The replay buffer of the compiled loop, against the host's."""

import jax
import numpy as np
import pytest

from hotlap import DQN
from hotlap.envs.base import Rollout
from hotlap.nets.noise import KeyedGenerator
from hotlap.replay.layout import Layout
from hotlap.roles.actor import ActorStep
from hotlap.roles.device_buffers import DeviceReplay
from hotlap.roles.replay_buffer import ReplayBuffer

from helpers import opened
from toy_envs import Masked

ENVS = 3


def filled(steps, **settings):
    """Both buffers, after the same random steps with both kinds of ending."""
    data, rng = DQN(gamma=0.5, **settings).data(), np.random.default_rng(0)
    with opened(Masked, ENVS, last_masks=True) as envs:
        layout = Layout(envs.spec, masks=data.masks)
        host, device = ReplayBuffer(data, envs.spec, ENVS), DeviceReplay(layout, ENVS)
        stored, add = (
            device.from_host(data, host.save(), 1000),
            jax.jit(lambda *x: device.add(data, *x)),
        )
        for _ in range(steps):
            action = envs.spec.random(rng, envs.observation, envs.mask)
            step = envs.step(envs.spec.actions.decode(action))
            step = step._replace(truncated=rng.random(ENVS) < 0.2)
            host.add([ActorStep(step, action)])
            parts = {name: x for name, x in step._asdict().items() if name in Rollout._fields}
            rollout = Rollout(**parts, action=action, held_noise=None, carry=None)
            stored = add(stored, jax.tree.map(lambda x: x[None], rollout))
    return data, host, device, stored


@pytest.mark.parametrize(("n_steps", "size"), [(1, 1000), (3, 1000), (3, 17), (1, 4)])
def test_it_holds_the_rows_that_the_hosts_does_and_a_checkpoint_keeps_them(n_steps, size):
    both_masks = {"munchausen": 0.9} if size == 1000 else {}
    options = {"n_steps": n_steps, "buffer_size": size, "replay": "per", **both_masks}
    data, host, device, stored = filled(20, **options)
    copy = ReplayBuffer(data, device.layout.spec, ENVS)
    saved = device.to_host(data, jax.device_get(stored), host.save())
    copy.restore(saved, np.zeros(ENVS, bool))
    ours, theirs = (x.memory.storage for x in (copy, host))
    assert ours.added == theirs.added > 50
    slots = np.arange(len(theirs))
    jax.tree.map(np.testing.assert_array_equal, ours.take(slots), theirs.take(slots))
    again = device.from_host(data, copy.save(), 1000)
    jax.tree.map(np.testing.assert_array_equal, again, jax.device_get(stored))


def test_it_samples_in_proportion_to_priority_and_weighs_against_it():
    settings = {"n_steps": 1, "buffer_size": 2000, "replay": "per", "priority_alpha": 1}
    data, _, device, stored = filled(20, batch_size=6800, **settings)
    stored = jax.tree.map(jax.numpy.asarray, stored)
    stored = device.learned(data, stored, np.int32([[1, 40]]), np.float32([[-4, 6]]))
    rng = KeyedGenerator(jax.random.key(0))
    batch, slots = device.sample(data, stored, None, rng, {"priority_beta": 0.5})
    priorities = np.select([np.arange(60) == 1, np.arange(60) == 40], [4, 6], 1)
    np.testing.assert_allclose(np.bincount(slots[0]), 100 * priorities, atol=2)
    np.testing.assert_allclose(batch.weight[0], priorities[slots[0]] ** -0.5, rtol=1e-4)
    assert stored.highest == pytest.approx(6)


def test_a_checkpoint_keeps_the_sums_of_priorities_to_the_last_bit():
    data, host, device, stored = filled(60, n_steps=1, buffer_size=2000, replay="per")
    errors = np.random.default_rng(0).standard_normal(180, np.float32)
    stored = jax.jit(lambda *x: device.learned(data, *x))(stored, np.arange(180), errors)
    host.restore(device.to_host(data, jax.device_get(stored), host.save()), np.zeros(ENVS, bool))
    again = device.from_host(data, host.save(), 1000)
    jax.tree.map(np.testing.assert_array_equal, again.levels, stored.levels)


def test_it_takes_no_room_that_the_run_cannot_fill():
    data, host, device, _ = filled(0, buffer_size=1_000_000, replay="per")
    stored = device.from_host(data, host.save(), 3000)
    assert {len(array) for array in (*stored.tables, stored.levels[0])} == {4096}
