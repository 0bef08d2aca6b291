"""Running Hotlap and its peers, each time in a new process."""

import argparse
import contextlib
import hashlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).parent
PEERS_FOLDER = HERE / ".peers"

PEERS = {
    "SB3": {"library": "stable_baselines3"},
    "SB3, 1 thread": {"library": "stable_baselines3", "threads": 1},
    "SB3 on envpool": {"library": "stable_baselines3", "envpool": True},
    "SBX": {"library": "sbx"},
    "sb3-contrib": {"library": "sb3_contrib"},
    "sb3-contrib, 1 thread": {"library": "sb3_contrib", "threads": 1},
}


def environment_for(requirements, folder, base=sys.executable):
    """The interpreter of a virtual environment, which is made on first use."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    requirements, installed = HERE / requirements, folder / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"Installing {requirements.name} in {folder}", file=sys.stderr)
        subprocess.run([base, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements], check=True)
        installed.write_text(requirements.read_text())
    return python


def peers_python():
    return environment_for("peers.txt", PEERS_FOLDER)


def spread(values, form):
    low, middle, high = (format(f(values), form) for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def run_peer(name, job):
    if name == "RLtools":
        python = environment_for("rltools.txt", HERE / ".rltools")
        return last_json([python, HERE / "peer_rltools.py", json.dumps(job)])
    return last_json([peers_python(), HERE / "peer.py", json.dumps(PEERS[name] | job)])


def run_rejax(job):
    python = environment_for("rejax.txt", HERE / ".rejax")
    return last_json([python, HERE / "peer_rejax.py", json.dumps(job)])


def run_brax(job):
    """It comes with the playground extra, so both sides have the same JAX and the same physics."""
    return last_json([sys.executable, HERE / "peer_brax.py", json.dumps(job)])


def kept_result(key):
    """The file for a result that took minutes. It is with the peers, for this kind of machine."""
    PEERS_FOLDER.mkdir(exist_ok=True)
    digest = hashlib.sha256(json.dumps([key, describe_machine()]).encode()).hexdigest()
    return PEERS_FOLDER / f"result-{digest[:16]}.json"


def run_peer_once(name, job):
    sources = [(HERE / file).read_text() for file in ("peers.txt", "peer.py", "scoring.py")]
    kept = kept_result([name, job, *sources])
    if not kept.exists():
        kept.write_text(json.dumps(run_peer(name, job)))
    return json.loads(kept.read_text())


@contextlib.contextmanager
def train_hotlap(env, settings, *arguments):
    """The result of `hotlap train`, whose folder lasts as long as the context."""
    pairs = [f"--set={name}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as out:
        command = sys.executable, "-m", "hotlap", "train", env, *pairs, *arguments
        yield last_json([*command, "--out", out, "--json"])


def add_choices(parser, name, known):
    """An argument for any number of the `known`. In Python 3.11, `choices` refuses to have none."""

    def one(word):
        if word not in known:
            raise argparse.ArgumentTypeError(f"there is no {word}: choose from {', '.join(known)}")
        return word

    parser.add_argument(name, nargs="*", type=one, metavar=name[:-1].upper(), help=" ".join(known))


def cases_or_a_run(parser, cases):
    """The arguments of a script that trains its cases, or scores one that is trained."""
    add_choices(parser, "cases", cases)
    parser.add_argument("--run", help="the folder of a run that is already trained")
    arguments = parser.parse_args()
    if arguments.run and len(arguments.cases) != 1:
        parser.error("--run goes with one case")
    print(describe_machine())
    return arguments


def describe_machine():
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "gymnasium"))
    from hotlap.core.machine import processor  # The peers, which import this file, lack Hotlap.

    return f"{processor()}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}"


def variables(cache="off"):
    """Everyone starts from bytecode, as after a normal installation, and compiles all else."""
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return kept | {"HOTLAP_CACHE": cache}


def last_json(command, cache="off"):
    started, start = time.time(), time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=variables(cache), cwd=HERE)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{subprocess.list2cmdline(map(str, command))} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1]) | {
        "started": started,
        "command_seconds": seconds,
    }
