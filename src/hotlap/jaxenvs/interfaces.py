"""The interfaces of gymnax, Brax, MuJoCo Playground and Gymnasium's FuncEnv, as one."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from hotlap.core.errors import UsageError
from hotlap.envs.kinds import kind_of, layers, modules_of, time_limit
from hotlap.envs.source import Source, jax_has_64_bits
from hotlap.jaxenvs import physics

KEY = jax.ShapeDtypeStruct((2,), np.uint32)

_LAST = np.uint32(2**32 - 1)
"""Folded into an environment's key to draw its model. Its steps fold in numbers from 0 up."""

_BRAX_EPISODE = 1000
"""The time limit that Brax's own trainers give every task."""

_FALLS_AS_TIME_OUTS = (
    "brax.envs.inverted_pendulum",
    "mujoco_playground._src.dm_control_suite.cartpole",
)
"""The tasks of these modules set `time_out` at every end."""

_RESETTING = ("AutoReset", "Episode", "Vmap", "Eval", "DomainRandomization")
"""The names of Brax's and Playground's wrappers for training."""


class Outcome(NamedTuple):
    """The result of a reset or a step."""

    state: Any
    observation: Any
    info: Mapping[str, Any]
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False


class Functions(abc.ABC):
    """The pure functions of one environment, with no autoreset."""

    observation_space: gym.Space
    action_space: gym.Space
    time_limit: int | None
    frame_rate: float = 10
    has_assumed_limit = False
    is_engine = False
    """A physics engine is slow to compile, and may be slow to reset."""
    model_shapes: tuple[Any, ...] = ()
    is_warp = False
    """Warp steps a batch as a whole, on one device."""
    worlds: int | None = None
    """The batch size that its cameras render, if it has cameras."""
    seats = 1
    cannot_draw = (
        "Its library cannot draw it. If Gymnasium has the same task, name that with --env."
    )

    def __init__(self, env: Any, source: Source) -> None:
        self.env, self.name, self.time_limit = env, source.label, source.max_episode_steps
        self.x64 = jax_has_64_bits()
        self._precision = jax.default_matmul_precision.value or "highest"

    @contextlib.contextmanager
    def own_options(self) -> Iterator[None]:
        """Use the environment's own precision, whatever the networks or a GPU default to."""
        with jax.enable_x64(self.x64), jax.default_matmul_precision(self._precision):
            yield

    def models(self, keys: Any) -> tuple[Any, ...]:
        """Further arguments of `reset` and `step`, with a row for each environment."""
        return ()

    def observed(self, revision: int) -> gym.Space:
        return self.observation_space

    def is_own_turn(self, state: Any) -> Any:
        """Whether the learning seat is to move. In a game, a `step` may be an opponent's move."""
        return True

    @cached_property
    def traced(self) -> tuple[Any, Any]:
        """`reset` and `step`, traced only once, because tracing a physics engine takes seconds."""
        return jax.jit(self.reset), jax.jit(self.step)

    @abc.abstractmethod
    def reset(self, key: Any) -> Outcome: ...

    @abc.abstractmethod
    def step(self, key: Any, state: Any, action: Any, length: Any) -> Outcome:
        """`length` counts the episode's steps, with this one."""

    @abc.abstractmethod
    def draw(self, state: Any) -> Any:
        """A picture, or None if the library has none."""


class Gymnax(Functions):
    """gymnax sets `done` at its time limit too, so truncations have to be told apart."""

    def __init__(self, env: Any, source: Source) -> None:
        super().__init__(env, source)
        env, params = env if isinstance(env, tuple) else (env, env.default_params)
        if not hasattr(type(env), "step_env"):
            raise _wrapped(source, env)
        own = int(getattr(params, "max_steps_in_episode", 0))
        own = own if own > 1 else 0  # A class that has no limit inherits one of 1.
        if own and (asked := source.max_episode_steps or 0) > own:
            own, params = asked, _limited(params, asked)
        self.env, self._params, self._own_limit = env, params, own
        self.time_limit = source.max_episode_steps or own or None
        self.observation_space = _space(env.observation_space(params))
        self.action_space = _space(env.action_space(params))

    def reset(self, key: Any) -> Outcome:
        observation, state = self.env.reset_env(key, self._params)
        return Outcome(state, observation, {})

    def step(self, key: Any, state: Any, action: Any, length: Any) -> Outcome:
        observation, after, reward, done, info = self.env.step_env(key, state, action, self._params)
        done = jnp.asarray(done, bool)
        if limit := self._own_limit:
            # Step again with a longer limit. The compiler merges the work that the two steps share.
            longer = _limited(self._params, limit + 1)
            ends_anyway = self.env.step_env(key, state, action, longer)[3]
            done &= (length != limit) | jnp.asarray(ends_anyway, bool)
        return Outcome(after, observation, info, reward, done)

    def draw(self, state: Any) -> Any:
        from matplotlib import pyplot  # It is slow to import.
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        if hasattr(self.env, "render"):
            self.env.render(state, self._params)
        elif "MinAtar" in getattr(self.env, "name", ""):
            from gymnax.visualize.vis_minatar import init_minatar

            init_minatar(pyplot.subplots(figsize=(3, 3), layout="tight")[1], self.env, state)
        else:
            return None
        pyplot.close(figure := pyplot.gcf())
        (canvas := FigureCanvasAgg(figure)).draw()
        return np.array(canvas.buffer_rgba())


class Brax(Functions):
    """Brax and Playground. Neither declares spaces, and both take actions from -1 to 1."""

    def __init__(self, env: Any, source: Source) -> None:
        super().__init__(env, source)
        for layer in layers(env):
            if type(layer).__name__.removeprefix("Brax").startswith(_RESETTING):
                raise _wrapped(source, layer)
        config = getattr(env, "_config", {})
        self._repeat = config.get("action_repeat", 1)
        own = config.get("episode_length", _BRAX_EPISODE) // self._repeat
        modules = modules_of(type(layers(env)[-1]))
        is_declared = self.time_limit or "episode_length" in config
        self.has_assumed_limit = not (is_declared or modules[0].startswith("brax."))
        self.time_limit, self._time_outs = self.time_limit or own, ["truncation"]
        self._time_outs += [] if {*modules} & {*_FALLS_AS_TIME_OUTS} else ["time_out"]
        self.action_space = gym.spaces.Box(-1, 1, (env.action_size,))
        self._randomiser = getattr(env, "domain_randomize", None) and physics.Randomiser(env)
        self.is_engine = hasattr(env, "mjx_model") or hasattr(env, "sys")
        self.worlds = physics.worlds_rendered(env)
        self._reset, self._step = jax.jit(self._own_reset), jax.jit(self._own_step)
        with self.own_options():
            models = jax.eval_shape(self.models, jax.ShapeDtypeStruct((1, 2), np.uint32))
            model = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), models)
            self.model_shapes, first = model, self._reset.eval_shape(KEY, *model).state
            self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), first)
            shared = physics.shared_by_warp(first)
            self._kept, self.is_warp = set(physics.leaves_of(first)) - shared, bool(shared)
            if not (self.is_warp or source.renders):
                self._kept = physics.read_by(self._any_step, self._shapes)
            self._seen = self.traced[0].eval_shape(KEY, *model).observation

    def observed(self, revision: int) -> gym.Space:
        return _space_like(self._seen, has_bytes=revision > 3)

    @property
    def frame_rate(self) -> float:  # type: ignore[override]
        return 1 / float(getattr(self.env, "dt", 0.1) * self._repeat)

    def models(self, keys: Any) -> tuple[Any, ...]:
        if not self._randomiser:
            return ()
        return (self._randomiser.draw(jax.vmap(lambda x: jax.random.fold_in(x, _LAST))(keys)),)

    def reset(self, key: Any, *model: Any) -> Outcome:
        return self._pruned(self._own_reset if self.worlds else self._reset, key, *model)

    def step(self, key: Any, state: Any, action: Any, length: Any, *model: Any) -> Outcome:
        step = self._own_step if self.worlds else self._step
        return self._pruned(
            lambda kept, *rest: step(self._whole(kept), *rest), state, action, *model
        )

    def draw(self, state: Any) -> Any:
        drawn = getattr(whole := self._whole(state), "pipeline_state", whole)
        return self.env.render([drawn])[0] if hasattr(self.env, "render") else None

    def _pruned(self, function: Callable[..., Outcome], *arguments: Any) -> Outcome:
        """Call `function`, and drop the arrays of the state that no later step reads."""

        def call(*arguments: Any) -> Outcome:
            outcome = function(*arguments)
            leaves = physics.leaves_of(outcome.state)
            return outcome._replace(state={name: leaves[name] for name in self._kept})

        if self.worlds:
            return physics.in_batches_of(self.worlds, call)(*arguments)
        return physics.without_dead_code(call, *arguments)

    def _whole(self, kept: Any) -> Any:
        return physics.with_leaves(_zeros(self._shapes), kept)

    def _any_step(self, state: Any) -> tuple[Any, Any]:
        action = jnp.zeros(self.env.action_size, np.float32)
        after, *results = self._step(state, action, *_zeros(self.model_shapes))
        return after, results

    def _own_reset(self, key: Any, *model: Any) -> Outcome:
        with self._using(*model):
            state = self.env.reset(key)
        return Outcome(state, state.obs, {**state.info, **state.metrics})

    def _own_step(self, state: Any, action: Any, *model: Any) -> Outcome:
        reward, done, is_cut = jnp.float32(0), jnp.bool(False), jnp.bool(False)
        for _ in range(self._repeat):
            with self._using(*model):
                state = self.env.step(state, action)
            for key in state.info.keys() & self._time_outs:
                is_cut |= ~done & (state.done > 0) & (state.info[key] > 0)
            reward, done = reward + jnp.where(done, 0, state.reward), done | (state.done > 0)
        info = {**state.info, **state.metrics}
        return Outcome(state, state.obs, info, reward, done & ~is_cut, is_cut)

    def _using(self, *model: Any) -> Any:
        return self._randomiser.using(*model) if self._randomiser else contextlib.nullcontext()


class Func(Functions):
    """A `FuncEnv`, or a Gymnasium environment around one. A step's functions share one key."""

    def __init__(self, env: Any, source: Source) -> None:
        super().__init__(env, source)
        if isinstance(env, gym.Env):
            for layer in layers(env)[:-1]:
                if not isinstance(layer, _HARMLESS):
                    raise _wrapped(source, layer)
            self.time_limit, self.frame_rate = time_limit(env), env.metadata.get("render_fps", 10)
            self.env = env.unwrapped.func_env  # type: ignore[attr-defined]
        self.observation_space = self.env.observation_space
        self.action_space, self._screen = self.env.action_space, None

    def reset(self, key: Any) -> Outcome:
        state = self.env.initial(key)
        return Outcome(state, self.env.observation(state, key), self.env.state_info(state))

    def step(self, key: Any, state: Any, action: Any, length: Any) -> Outcome:
        env, after = self.env, self.env.transition(state, action, key)
        info = {**env.state_info(after), **env.transition_info(state, action, after)}
        reward, done = env.reward(state, action, after, key), env.terminal(after, key)
        return Outcome(after, env.observation(after, key), info, reward, done)

    def draw(self, state: Any) -> Any:
        self._screen, picture = self.env.render_image(state, self._screen or self.env.render_init())
        return picture


_HARMLESS = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker


def adapt(env: Any, source: Source) -> Functions:
    """Wrap `env` in the adapter for its interface, which records JAX's current precision."""
    is_around = isinstance(env, gym.Env) and hasattr(env.unwrapped, "func_env")
    if not (is_around or kind_of(env) == "jax"):
        raise UsageError(
            f"{source.label} is not written in JAX: it has none of the interfaces of gymnax, Brax, "
            "pgx and Gymnasium's FuncEnv. Leave out --backend."
        )
    own = env[0] if isinstance(env, tuple) else env
    if hasattr(own, "step_env") and not is_around:
        return Gymnax(env, source)
    return (Func if is_around or hasattr(own, "transition") else Brax)(env, source)


def _wrapped(source: Source, wrapper: Any) -> UsageError:
    name = type(wrapper).__name__
    return UsageError(
        f"{source.label} is inside {name}, which the compiled loop cannot keep. "
        "Give the bare environment: Hotlap batches it, resets it and applies max_episode_steps."
        + " Put the randomiser in its attribute domain_randomize."
        * ("Randomization" in name)
    )


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, shapes)


def _limited(params: Any, limit: int) -> Any:
    if isinstance(params, tuple):
        return params._replace(max_steps_in_episode=limit)  # type: ignore[attr-defined]
    return dataclasses.replace(params, max_steps_in_episode=limit)


def _space(space: Any) -> gym.Space:
    """Convert a gymnax space. gymnax's own conversion fails on Dict and Tuple."""
    if isinstance(space, gym.Space):
        return space
    if isinstance(parts := getattr(space, "spaces", None), Mapping):
        return gym.spaces.Dict({key: _space(part) for key, part in parts.items()})
    if parts is not None:
        return gym.spaces.Tuple(map(_space, parts))
    if hasattr(space, "n"):
        return gym.spaces.Discrete(int(space.n))
    shape, dtype = np.empty(space.shape, bool).shape, np.dtype(space.dtype)
    low, high = (np.broadcast_to(x, shape).astype(dtype) for x in (space.low, space.high))
    return gym.spaces.Box(low, high, shape, dtype.type)


def _space_like(seen: Any, has_bytes: bool) -> gym.Space:
    if isinstance(seen, Mapping):
        return gym.spaces.Dict({key: _space_like(part, has_bytes) for key, part in seen.items()})
    if has_bytes and seen.dtype == np.uint8:
        return gym.spaces.Box(0, 255, seen.shape, np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, seen.shape)
