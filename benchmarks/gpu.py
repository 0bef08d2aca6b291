"""Everything that there is to measure on a GPU, in under 15 minutes and with no network.

python benchmarks/gpu.py                          # with the cuda extra
python benchmarks/gpu.py G1 G2 --minutes 8        # some parts, which share the time
python benchmarks/gpu.py --device cpu --small     # only to see that it runs

It installs nothing. The exit status is 1 if a part failed, ran out of time or missed its target,
and otherwise 3 if a peer or an extra was missing.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import harness
from gpu_parts import PARTS, Bench

FAULTS = "failed", "out of time", "MISSED"


def run_apart(name, seconds, bench):
    """In a process group of its own, so that nothing of it outlasts its time or holds the GPU."""
    command = [sys.executable, __file__, *sys.argv[1:], f"--part={name}", f"--seconds={seconds}"]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        if status := process.wait(seconds):
            bench.record("the part", status="failed", note=f"Its exit status was {status}.")
    except subprocess.TimeoutExpired:
        note = f"It had {seconds:.0f} s. Give more with: gpu.py {name} --minutes N"
        bench.record("the part", status="out of time", note=note)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def describe_device(device):
    """Asked in another process, so that this one takes none of its memory."""
    code = f"import jax; print(jax.devices({device!r})[0].device_kind)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"JAX finds no {device}. It needs the cuda extra.\n{done.stderr[-500:]}")
    return done.stdout.strip()


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=" ".join(PARTS))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu")
    parser.add_argument("--small", action="store_true", help="tiny sizes, and no targets")
    parser.add_argument("--minutes", type=float, default=14.5, help="for all the chosen parts")
    parser.add_argument("--out", type=Path, default="gpu-results.jsonl", help="is added to")
    for peer in "rejax", "sb3":
        parser.add_argument(f"--{peer}", metavar="PYTHON", help="an interpreter that has this peer")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--seconds", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    # G1 stands for G1-seeds too.
    known = {name: {name, name.partition("-")[0]} for name in PARTS}
    if unknown := set(options.parts).difference(*known.values()):
        parser.error(f"there is no {min(unknown)}: choose from {', '.join(PARTS)}")
    return options, [name for name in PARTS if not options.parts or known[name] & {*options.parts}]


def main():
    options, names = parse()
    if options.part:
        return PARTS[options.part].run(Bench(options.part, options))
    end = time.monotonic() + 60 * options.minutes
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    if paths := os.environ.get("PYTHONPATH"):  # The commands run in another folder.
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    earlier = len(options.out.read_text().splitlines()) if options.out.exists() else 0
    machine = f"{describe_device(options.device)}; {harness.describe_machine()}"
    Bench("machine", options).record(machine)
    for number, name in enumerate(names):
        # Time that a part leaves over goes to the later ones.
        share = PARTS[name].seconds / sum(PARTS[later].seconds for later in names[number:])
        print(f"\n{name}  {PARTS[name].about}", flush=True)
        run_apart(name, max(share * (end - time.monotonic()), 0), Bench(name, options))
    rows = [json.loads(line) for line in options.out.read_text().splitlines()[earlier:]]
    print(f"\nThe results are in {options.out}.")
    found = {
        status: {row["part"]: None for row in rows if row["status"] == status}
        for status in (*FAULTS, "not run")
    }
    for status, parts in found.items():
        if parts:
            print(f"Parts with a line that says '{status}': {', '.join(parts)}")
    return 1 if any(map(found.get, FAULTS)) else 3 if found["not run"] else 0


if __name__ == "__main__":
    sys.exit(main())
