"""`Source`, which builds an environment in any process."""

import contextlib
import dataclasses
import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import VectorEnv

from hotlap.core import paths, usercode
from hotlap.core.errors import FAILURES, UsageError, described
from hotlap.core.settings import Settings, declared
from hotlap.core.values import Pair
from hotlap.envs import registry
from hotlap.envs.arguments import own_containers, require_known, typed
from hotlap.envs.copies import CannotBuild, CannotBuildAnother
from hotlap.envs.kinds import IN_WORDS, LIMITED_BY_THEIR_BACK_END, OLD_API, kind_of, time_limit
from hotlap.envs.registry import Task
from hotlap.spaces.stacking import FrameStack

if TYPE_CHECKING:
    from hotlap.envs.wrappers import Wrappers

EnvLike = str | Callable[..., Any] | VectorEnv

GAME_FACTORIES = "env", "raw_env", "parallel_env"
"""The names of the factories in each of PettingZoo's game modules."""

_NAMES_OF_MAKE = "id", "max_episode_steps", "disable_env_checker"

_built_here: set[str] = set()


def jax_has_64_bits() -> bool:
    return "jax" in sys.modules and bool(sys.modules["jax"].config.jax_enable_x64)


class _ProcessCache(dict[str, Any]):
    """A dict that arrives empty when it is sent to another process."""

    lock = threading.RLock()

    def __reduce__(self) -> Any:
        return _ProcessCache, ()


@dataclasses.dataclass(frozen=True)
class Source:
    """Builds one environment. `name` is what the run folder records.

    `maker` is an `EnvLike`, Gymnasium's `EnvSpec`, envpool's `Task`, or None with a dataset alone.
    A built-in game declares its `arguments`, the `metrics` that are always logged, and other
    `defaults` of the run's settings. One that `is_slow` gets a worker process on each core.

    The environment is wrapped first in the user's `wrappers` (None until they are chosen), then in
    `frame_stack`, which does not stack the key `mask`, and last in `wrap`.
    """

    name: str
    maker: Any
    args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    max_episode_steps: int | None = None
    registrations: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    arguments: type[Settings] | None = None
    metrics: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: "Wrappers | None" = None
    frame_stack: int = 1
    mask: str = "auto"
    wrap: Callable[[gym.Env], gym.Env] | None = None
    is_slow: bool = False
    renders: bool = False
    in_jax: bool = False
    x64: bool = dataclasses.field(default_factory=jax_has_64_bits)
    """The caller's `jax_enable_x64`, which another thread or process would not inherit."""
    _cache: _ProcessCache = dataclasses.field(
        default_factory=_ProcessCache, compare=False, repr=False
    )
    home: Path = dataclasses.field(default_factory=paths.base)
    """The folder that every copy is built from, so that relative paths in `args` keep working."""

    @property
    def label(self) -> str:
        """The name without its file or module, unless only the module says what it is."""
        place, _, target = self.name.rpartition(":")
        is_bare = place and target in GAME_FACTORIES and not place.endswith(".py")
        return place.rpartition(".")[2] if is_bare else target

    @property
    def is_instance(self) -> bool:
        """Whether this is the user's own vector environment, of which there is only one."""
        return isinstance(self.maker, VectorEnv)

    @property
    def backend(self) -> Literal["gymnasium", "envpool", "jax"]:
        return "envpool" if isinstance(self.maker, Task) else "jax" if self.in_jax else "gymnasium"

    def on_backend(self, backend: str) -> "Source":
        if backend in ("auto", self.backend):
            return self
        if isinstance(self.maker, Task):
            raise UsageError(f"{self.name} runs on envpool. {self.maker.on_gymnasium}")
        if self.in_jax:
            raise UsageError(f"{self.label} is written in JAX. Leave out --backend.")
        if backend == "jax":
            return dataclasses.replace(self, in_jax=True)
        if ":" in self.name:
            raise UsageError(f"envpool cannot run your own {self.label}. Use --backend gymnasium.")
        if self.name not in registry.envpool("The envpool back end").list_all_envs():
            raise UsageError(f"envpool does not have {self.name}. Use --backend gymnasium.")
        return dataclasses.replace(self, maker=Task(self.name))

    def with_args(self, args: Mapping[str, Any]) -> "Source":
        """Declared arguments are checked and filled in, so that a run records all of them."""
        if self.arguments is None:
            has_text = any(isinstance(value, str | Pair) for value in args.values())
            known = (self._signature() if has_text else None) or {}
            return dataclasses.replace(self, args={k: typed(args[k], known.get(k)) for k in args})
        dataclasses.replace(self, args=args).check_args()
        settled = self.arguments(**args).as_dict()
        return dataclasses.replace(self, args={k: _plain(v) for k, v in settled.items()})

    @property
    def registered_args(self) -> Mapping[str, Any]:
        return self.maker.kwargs if isinstance(self.maker, EnvSpec) else {}

    def portable(self, other_machine: bool = False) -> "Source":
        """A source for another process, with the Gymnasium ids that this process registered.

        Another machine does not have the user's file, so it gets the code itself.
        """
        wrappers = self.wrappers.loaded() if self.wrappers and other_machine else self.wrappers
        source = dataclasses.replace(self, wrappers=wrappers)
        if isinstance(self.maker, EnvSpec | Task):
            return source
        maker = self._loaded() if other_machine else self.maker
        return dataclasses.replace(source, maker=maker, registrations=registry.export())

    def require_wrappable(self, kind: str) -> None:
        """Refuse wrappers and `frame_stack` if the back end `kind` cannot have them."""
        is_wrapped = kind in ("jax", "envpool") and self.wrappers and self.wrappers.names
        if is_wrapped or (self.frame_stack > 1 and kind != "gymnasium"):
            what = "--wrapper" if is_wrapped else "frame_stack"
            remedy = "Put that into the environment's own code"
            remedy += "." if is_wrapped else ", or use --set recurrent=lstm with PPO."
            if isinstance(task := self.maker, Task):
                has_no_other_form = self.arguments and "--backend" in task.on_gymnasium
                remedy = "Leave it out." if has_no_other_form else task.on_gymnasium
            raise UsageError(f"{what} does not work on {self.label}, {IN_WORDS[kind]}. {remedy}")

    def shared(self, make: Callable[[], Any], can_share: Callable[[Any], bool]) -> Any:
        """Call `make` once for all copies with these arguments, if `can_share` allows it."""
        # An object is keyed by id, as its repr may be cut. The cache keeps it alive, so ids differ.
        known = {
            k: x if isinstance(x, str | int | float) else [id(x)] for k, x in self.args.items()
        }
        with self._cache.lock:
            if (key := repr((known, self.max_episode_steps, self.renders))) not in self._cache:
                if not can_share(made := make()):
                    return made
                self._cache[key] = made, self.args
            return self._cache[key][0]

    def build(self) -> Any:
        identity = f"{self.name} {self.args}"
        try:
            with paths.starting_in(self.home):
                env = self._construct()
        except UsageError:
            raise
        except (DependencyNotInstalled, ModuleNotFoundError) as error:
            raise UsageError(f"{self.label} needs a package that is missing: {error}") from None
        except MemoryError:
            raise UsageError(f"The RAM ran out while {self.label} was built. Lower envs.") from None
        except FAILURES as error:
            kind = CannotBuildAnother if identity in _built_here else CannotBuild
            given = f" with {dict(self.args)}" if self.args else ""
            raise kind(f"{self.label} could not be built{given}. {described(error)}") from error
        _built_here.add(identity)
        try:
            with paths.starting_in(self.home):
                return self._wrapped(env)
        except BaseException:
            if hasattr(env, "close") and not self.is_instance:
                env.close()
            raise

    def _wrapped(self, env: Any) -> Any:
        self.require_wrappable(kind_of(env))
        env = self.wrappers.around(env, self.label) if self.wrappers else env
        env = FrameStack(env, self.frame_stack, self.mask) if self.frame_stack > 1 else env
        return self.wrap(env) if self.wrap else env

    def _construct(self) -> Any:
        maker, limit = self._loaded(), self.max_episode_steps
        registry.adopt(self.registrations)
        if isinstance(maker, EnvSpec):
            registry.require_extra(maker)
        self.check_args()
        env: Any
        if isinstance(maker, EnvSpec):
            # `make` deep-copies a spec's kwargs. Only names that clash with its own go in there.
            arguments = self._own_args()
            inside = {k: arguments.pop(k) for k in _NAMES_OF_MAKE if k in arguments}
            # Hotlap's own checks do the work of two of Gymnasium's wrappers.
            spec = dataclasses.replace(maker, kwargs=maker.kwargs | inside, order_enforce=False)
            return gym.make(spec, limit, disable_env_checker=True, **arguments)
        if isinstance(maker, VectorEnv):
            if self.args:
                raise UsageError("A vector environment is already built: it takes no env_args.")
            env = maker
        elif callable(maker):
            env = maker(**self._own_args())
        else:
            raise UsageError(f"{self.name} is neither a class nor a function that builds one.")
        if isinstance(env, type) or not (kind := kind_of(env)):
            raise UsageError(f"{self.label} gave a {type(env).__name__}. {OLD_API}")
        if limit is None or kind in LIMITED_BY_THEIR_BACK_END:
            return env
        if kind == "vector":
            raise UsageError(
                "max_episode_steps cannot cut the episodes of a vector environment. "
                "Wrap each environment in it with gymnasium.wrappers.TimeLimit."
            )
        if (own := time_limit(env)) and own < limit:
            raise UsageError(
                f"max_episode_steps={limit} has no effect, because {self.label} already cuts its "
                f"episodes at {own} steps. Raise that limit where the environment is built."
            )
        return gym.wrappers.TimeLimit(env, limit)

    def _own_args(self) -> dict[str, Any]:
        args = own_containers(dict(self.args))
        if self.renders and not self.in_jax:
            names, creator = None if self.arguments else self.parameters(), self._creator()
            metadata = getattr(getattr(creator, "func", creator), "metadata", None)
            # On a wrapper's class, `metadata` is a property.
            modes = metadata.get("render_modes", ()) if isinstance(metadata, Mapping) else ()
            if names is None or "render_mode" in names:
                # The list mode gives every frame between two steps.
                args["render_mode"] = "rgb_array_list" if "rgb_array_list" in modes else "rgb_array"
        return args

    def check_args(self) -> None:
        if (parameters := self.parameters()) is not None:
            require_known(self.label, self.args, parameters)

    def parameters(self) -> list[str] | None:
        """The arguments that the environment takes, or None if it may take any."""
        if self.arguments:
            return list(declared(self.arguments))
        if isinstance(self.maker, Task):
            return self.maker.parameters()
        if (parameters := self._signature()) is None:
            return None
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        return None if takes_any else list(parameters)

    def _signature(self) -> Mapping[str, inspect.Parameter] | None:
        with contextlib.suppress(TypeError, ValueError, ImportError, DependencyNotInstalled):
            return inspect.signature(self._creator()).parameters
        return None

    def _creator(self) -> Any:
        return registry.creator(self.maker) if isinstance(self.maker, EnvSpec) else self._loaded()

    def _loaded(self) -> Any:
        return usercode.load(self.maker) if isinstance(self.maker, str) else self.maker


def _plain(value: Any) -> Any:
    """The value as a person would write it in TOML."""
    return "none" if value is None else list(value) if isinstance(value, tuple) else value
