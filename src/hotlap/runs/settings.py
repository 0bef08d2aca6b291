"""The settings of a run that are not its algorithm's."""
# ruff: noqa: RUF009  (Each call declares a field.)

import dataclasses
from functools import partial
from typing import Any, Literal, Self

from hotlap.core import limits, values
from hotlap.core.errors import UsageError, suggest
from hotlap.core.settings import COUNT, Settings, setting
from hotlap.envs.episodes import Metric, parse_metrics
from hotlap.spaces.reading import MOST_FRAMES, SpaceOptions

Auto = Literal["auto"] | int
Device = Literal["auto", "cpu", "gpu"]

DISTRIBUTED = ("hogwild", "ray")
"""The runners whose workers act in environments of their own."""

HELD_OUT, _USUAL_EPISODES = 0.1, 10
_NO_EPISODES = {"with eval_episodes=0": lambda run, _: not run.eval_episodes}
_NO_INTERVAL = {"with eval_every=0": lambda run, _: run.eval_every == 0}

_fixed = partial(setting, fixed=True)
_inputs = partial(_fixed, tags=["inputs"])
_upkeep = partial(setting, tags=["upkeep"])
_score = partial(setting, tags=["score"], unused=_NO_EPISODES)
_at_intervals = partial(_upkeep, unused=_NO_EPISODES | _NO_INTERVAL)


def _search(default: int, help: str, **about: Any) -> Any:
    unused = {"without --imitate search": lambda _, plan: plan.facts.teacher != "search"}
    return setting(
        default, f"For `--imitate search`: {help}", tags=["imitation"], unused=unused, **about
    )


def _only_for(runners: str, name: str, default: Any, help: str, **about: Any) -> Any:
    unused = {f"here: it is for {runners}": lambda _, plan: name not in plan.kind.settings}
    return setting(default, f"For {runners}: {help}", unused=unused, **about)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """Each `unused` condition is given these settings and the run's plan."""

    runner: Literal["sync", "asl", "hogwild", "ray"] = _fixed(
        "sync", "How acting and learning are scheduled; hogwild by default for A3C."
    )
    backend: Literal["auto", "gymnasium", "envpool", "jax"] = _fixed(
        "auto",
        "What steps the environments: envpool for Atari and football, jax for those in JAX, "
        "else gymnasium.",
    )
    device: Device = _upkeep(
        "auto", "Where the networks run: cpu, gpu, or the one that should be faster."
    )
    devices: int = _upkeep(
        1,
        "Devices that share each update, and the environments if those are in JAX.",
        minimum=1,
        unused={
            "where workers learn": lambda _, plan: plan.kind.workers_learn,
            "with compiler=native": lambda run, _: run.compiler == "native",
        },
    )
    actor_device: Device = _only_for(
        "the asl runner",
        "actor_device",
        "auto",
        "where the actor runs, if not on `device`.",
        tags=["upkeep"],
    )
    compiler: Literal["auto", "native", "xla"] = setting(
        "auto", "What compiles the networks: native on a CPU where it can, and else xla."
    )
    precision: Literal["auto", "float32", "tf32", "bfloat16"] = setting(
        "auto",
        "Of matrix products: tf32 on a GPU for images or JAX environments, else float32.",
        unused={
            "as tf32 on a CPU, which has none": lambda run, _: (
                (run.precision, run.device) == ("tf32", "cpu")
            )
        },
    )
    threads: Auto = _upkeep(
        "auto", "CPU threads: one or two for a small network, else all.", minimum=1, maximum=1024
    )
    steps: int = setting(
        100_000, "Steps to train for, over all environments: 100k, 1e6.", minimum=0
    )
    seed: int = _upkeep(0, "The seed of all random numbers.", minimum=0, fixed=True)
    envs: int = _fixed(
        8,
        "The number of environments, over all workers.",
        minimum=1,
        maximum=limits.COUNT,
        fixed_if=lambda _, plan: not plan.kind.workers_learn,
    )
    workers: Auto = setting(
        "auto",
        "Processes that step the environments: one for each core on hogwild and ray or for an "
        "emulator, else none.",
        minimum=0,
        maximum=limits.WIDTH,
    )
    gradients_per_update: int = _only_for(
        "A3C on the ray runner",
        "gradients_per_update",
        1,
        "how many gradients the master averages for an update, as they arrive.",
        minimum=1,
    )
    publish_every: int = _only_for(
        "the asl runner, and for DQN, TD3 and SAC on ray",
        "publish_every",
        50,
        "gradient steps between copies of the weights.",
        minimum=1,
    )
    send_every: int = _only_for(
        "DQN, TD3 and SAC on the ray runner",
        "send_every",
        16,
        "steps of each environment in an actor's message.",
        minimum=1,
        maximum=limits.COUNT,
    )
    exchange_every: Literal["minibatch", "epoch"] = _only_for(
        "PPO and PQN on the ray runner",
        "exchange_every",
        "minibatch",
        "workers average their gradients at each minibatch, or their weights once an epoch.",
    )
    max_episode_steps: int | None = setting(
        None, "Truncate episodes here, in place of a registered limit.", minimum=1, tags=["score"]
    )
    train_max_episode_steps: int | None = setting(
        None,
        "Truncate episodes here in training only. It cannot be above `max_episode_steps`.",
        minimum=1,
        unused={"above max_episode_steps": lambda run, _: run.limit != run.train_max_episode_steps},
    )
    self_play: Literal["auto"] | bool = _fixed(
        "auto", "Train one player against earlier versions: yes if the rewards are opposed."
    )
    roles: tuple[str, ...] = _inputs(
        ("auto",),
        "Which agents of a game share a policy: auto, shared, or prefixes of their names.",
    )
    teams: tuple[str, ...] = _fixed(
        (),
        "Which roles win together, as in a+b,c; by default, what random play shows.",
    )
    pool_size: int = _fixed(
        16, "In self-play: the most earlier versions to play against.", minimum=0, maximum=1024
    )
    mask: str = _fixed("auto", "Where action masks are: auto, none or a key.")
    ignore: tuple[str, ...] = _inputs((), "Observation keys to leave out.")
    critic_only: tuple[str, ...] = _inputs((), "Observation keys that only the critic reads.")
    grids: tuple[str, ...] = _inputs((), "Observation keys to read as grids, or `observation`.")
    picks: str | None = _inputs(None, "ACTION_KEY:OBSERVATION_KEY, for an index into a list.")
    frame_stack: int = _inputs(
        1, "The policy reads this many of the last observations.", minimum=1, maximum=MOST_FRAMES
    )
    max_entities: Auto = setting(
        "auto",
        "The longest list of entities: a `picks` action's number of choices, or else it grows.",
        minimum=1,
        maximum=limits.WIDTH,
    )
    imitate_steps: int = setting(
        20_000,
        "For `--imitate` of a function: the steps of demonstrations that it plays.",
        minimum=1,
        tags=["imitation"],
        unused={
            "on logged episodes": lambda _, plan: plan.facts.teacher == "logged",
            "with --imitate search": lambda _, plan: plan.facts.teacher == "search",
        },
    )
    imitate_updates: int = setting(
        4000, "For `--imitate`: the gradient steps of cloning.", minimum=1, tags=["imitation"]
    )
    held_out: Literal["auto"] | float = _fixed(
        "auto",
        "For `--dataset`: the share of episodes not trained on: 0.1, or 0 if the run is evaluated.",
        minimum=0,
        maximum=0.5,
        unused={"without --dataset": lambda _, plan: not plan.facts.is_offline},
    )
    search_steps: int = _search(200_000, "the most steps from each start.", minimum=1)
    search_starts: int = _search(1, "how many starts are searched from.", **COUNT)
    search_corrections: int = _search(3, "the most rounds of correcting the clone.", minimum=0)
    metrics: tuple[str, ...] = _upkeep((), "Numbers from info, as KEY:last|sum|mean|max.")
    eval_every: Auto = _upkeep(
        "auto",
        "Steps between evaluations: a tenth of the run, within a budget; 0 for none.",
        minimum=0,
        unused={"with eval_episodes=0": lambda run, _: run.eval_every and not run.eval_episodes},
    )
    eval_episodes: Auto = setting(
        "auto",
        "Episodes in an evaluation: up to 10, and more for the closing score if they are cheap; "
        "0 for no evaluation at all.",
        minimum=0,
        maximum=limits.COUNT,
        tags=["score", "upkeep"],
    )
    eval_sample: bool = _score(False, "Sample actions in evaluations, rather than take the best.")
    eval_max_steps: int | None = _score(
        None, "Cut evaluation episodes here; else at the time limit, or 10,000.", minimum=1
    )
    eval_max_repeats: int | None = _score(
        None, "Cut an evaluation episode after this many equal actions in a row.", minimum=2
    )
    best_by: str = _at_intervals(
        "return",
        "What the best checkpoint maximises: return, length or a metric. -NAME minimises.",
        tags=["score", "upkeep"],
    )
    stop_at: str | None = _at_intervals(
        None, "Stop when an evaluation reaches this by `best_by`, or NAME:VALUE.", tags=()
    )
    max_seconds: float | None = _upkeep(
        None, "Stop at the first update after this many seconds of this call.", positive=True
    )
    keep_first: str | None = _at_intervals(
        None, "Keep the first checkpoint whose evaluation has this metric above 0."
    )
    record_best: Literal["none", "mp4", "gif"] = _at_intervals(
        "none", "Record an episode of each new best checkpoint, in the run's `videos`."
    )
    checkpoint_every: Auto = _upkeep(
        "auto", "Steps between checkpoints: a tenth of the run; 0 for the end only.", minimum=0
    )
    checkpoint_seconds: float = _upkeep(
        600, "The most seconds between checkpoints; 0 for no limit.", minimum=0
    )
    keep_checkpoints: int = _upkeep(2, "Newest checkpoints kept, beside the best.", minimum=1)
    log_every: Auto = _upkeep(
        "auto", "Steps between logged rows of metrics: a hundredth of the run.", minimum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask.lower() in ("auto", "none"):
            object.__setattr__(self, "mask", self.mask.lower())
        if (roles := ",".join(self.roles).lower() or "shared") in ("auto", "shared"):
            object.__setattr__(self, "roles", (roles,))
        used = {"best_by": self.best_by, "keep_first": self.keep_first}
        for key, signed in (used | {"stop_at": self.target and self.target[0]}).items():
            names = ["return", "length", *(metric.name for metric in self.episode_metrics)]
            if signed and (name := self.metric_name(signed)) not in names:
                raise UsageError(
                    f"{key}={getattr(self, key)} is not something that episodes record. "
                    + suggest(name, names, f"Add --metric {name}:last, or choose from {names}.")
                )

    def metric_name(self, signed: str) -> str:
        """The metric that a name in `best_by` means. For an info key, that is its first metric."""
        name = signed.removeprefix("-")
        of_key = (metric.name for metric in self.episode_metrics if metric.key == name)
        return name if name in ("return", "length") else next(of_key, name)

    @property
    def target(self) -> tuple[str, float] | None:
        """The metric of `stop_at`, named as in `best_by`, and the value at which the run stops."""
        if self.stop_at is None:
            return None
        name, _, value = self.stop_at.rpartition(":")
        try:
            return name or self.best_by, values.real(value)
        except ValueError:
            raise UsageError(
                f"stop_at must be a number, or NAME:VALUE, but it is {self.stop_at!r}."
            ) from None

    @property
    def episode_metrics(self) -> tuple[Metric, ...]:
        return parse_metrics(self.metrics)

    def reading(self, base: SpaceOptions) -> SpaceOptions:
        most = None if self.max_entities == "auto" else self.max_entities
        return dataclasses.replace(
            base,
            ignore=self.ignore,
            critic_only=self.critic_only,
            grids=self.grids,
            picks=self.picks,
            max_entities=most,
            self_play=self.self_play,
            roles=self.roles,
            teams=self.teams,
            frame_stack=self.frame_stack,
        )

    @property
    def limit(self) -> int | None:
        """The steps at which an episode is truncated in training."""
        both = self.max_episode_steps, self.train_max_episode_steps
        return min(filter(None, both), default=None)

    @property
    def arithmetic(self) -> dict[str, Any]:
        """The compiler and the precision of the networks, on any device."""
        precision = "float32" if self.precision == "auto" else self.precision
        return {"compiler": self.compiler, "precision": precision}

    @property
    def is_distributed(self) -> bool:
        return self.runner in DISTRIBUTED

    @property
    def env_workers(self) -> int:
        """The number of worker processes that only step environments."""
        return 0 if self.is_distributed or self.workers == "auto" else self.workers

    def without_auto(self) -> Self:
        """These settings with a number in place of each automatic interval and episode count."""
        parts = {"eval_every": 10, "checkpoint_every": 10, "log_every": 100}
        chosen = {
            name: max(-(-self.steps // count), 1)
            for name, count in parts.items()
            if getattr(self, name) == "auto"
        }
        if self.eval_episodes == "auto":
            chosen["eval_episodes"] = _USUAL_EPISODES
        if not self.eval_episodes:
            chosen["eval_every"] = 0
        return dataclasses.replace(self, **chosen)  # type: ignore[arg-type]

    def intervals(self) -> dict[str, int]:
        """The steps between the periodic tasks that are switched on."""
        every = {task: getattr(self, f"{task}_every") for task in ("log", "eval", "checkpoint")}
        return {task: steps for task, steps in every.items() if steps}

    def next_task(self, step: int) -> int:
        """The next step at which there is something to log, evaluate or save."""
        return min(self.steps, *((step // n + 1) * n for n in self.intervals().values()))
