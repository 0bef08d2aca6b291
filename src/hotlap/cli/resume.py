"""`hotlap resume`."""

from typing import Annotated

import hotlap
from hotlap.cli import options, output
from hotlap.cli.options import Text, text


def command(
    run: options.RunPath,
    steps: Annotated[Text, text("--steps", "TOTAL", "A new length for the run.")] = None,
    set_: options.Set = None,
    out: Annotated[Text, text("--out", "FORK", "Go on in a copy, and leave the run.")] = None,
    address: options.Address = None,
    env: options.Env = None,
    env_arg: options.EnvArg = None,
    eval_env_arg: options.EvalEnvArg = None,
    algo: options.OwnAlgo = None,
    network: options.Network = None,
    jobs: options.Jobs = None,
    quiet: options.Quiet = False,
    as_json: options.Json = False,
) -> None:
    """Go on from a run's last checkpoint."""
    output.report(
        lambda: hotlap.resume(
            run,
            steps=steps,
            set=options.settings(set_),
            out=out,
            address=address,
            env=env,
            env_args=options.arguments("--env-arg", env_arg),
            eval_env_args=options.arguments("--eval-env-arg", eval_env_arg),
            algo=algo,
            network=network,
            jobs=jobs,
            quiet=quiet,
        ),
        output.own_code(env, algo, network),
        address,
        as_json,
    )
