"""Microseconds for one action of an exported policy, on one thread.

python benchmarks/exported.py [--only NAME] [--rounds N]

The header is called from C. onnxruntime and the NumPy file are called from Python, so the time of
a graph that does nothing is given too. It needs gcc and the onnx extra.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import functools
import runpy
import subprocess
import tempfile
import time
from pathlib import Path

import harness
import jax
import numpy as np
import onnx.parser
import onnxruntime
from gymnasium.spaces import Box, Discrete

import hotlap
from hotlap.spaces.reading import USUAL
from hotlap.spaces.spec import Spec

POLICIES = {
    "mlp": (hotlap.PPO(), Box(-1, 1, (4,)), Discrete(2)),
    "lstm": (hotlap.PPO(recurrent="lstm"), Box(-1, 1, (8,)), Discrete(4)),
    "sac": (hotlap.SAC(hidden=[256, 256]), Box(-1, 1, (17,)), Box(-1, 1, (6,))),
    "cnn": (hotlap.PPO(), Box(0, 255, (4, 84, 84), np.uint8), Discrete(6)),
}
FLAGS = "-O2", "-O3 -march=native"
SECONDS = 0.2
"""Of one round."""

MAIN = """
#include <stdio.h>
#include <time.h>
#include "policy.h"

static policy_context context;
static void (*volatile act)(policy_context *) = policy_act;

int main(void) {
    long calls = 0;
    if (!fread(&context.observation, sizeof context.observation, 1, stdin)) return 1;
    act(&context);
    printf("%f ", (double)FIRST(context.action));
    clock_t start = clock();
    for (; clock() - start < SECONDS * CLOCKS_PER_SEC; calls += calls / 4 + 1)
        for (long i = 0; i < calls / 4 + 1; i++) act(&context);
    printf("%f", 1e6 * (clock() - start) / CLOCKS_PER_SEC / calls);
}
"""
NOTHING = """<ir_version: 10, opset_import: ["": 21]>
    nothing (float[1] x) => (float[1] y) { y = Identity(x) }"""


def microseconds(call):
    call()
    calls, start = 0, time.process_time()
    while time.process_time() - start < SECONDS:
        for _ in range(batch := calls // 4 + 1):
            call()
        calls += batch
    return 1e6 * (time.process_time() - start) / calls


def in_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return functools.partial(onnxruntime.InferenceSession(model, options).run, None, inputs)


def in_c(header, flags, observation, action):
    program = header.with_name("program" + flags.replace(" ", ""))
    defined = f"-DSECONDS={SECONDS}", "-DFIRST(x)=x" + "[0]" * np.ndim(action), f"-I{header.parent}"
    command = ["gcc", *flags.split(), *defined, "-xc", "-", "-o", program, "-lm"]
    subprocess.run(command, input=MAIN, text=True, check=True)

    def timed():
        found, took = subprocess.check_output(program, input=observation.tobytes()).split()
        np.testing.assert_allclose(float(found), np.ravel(action)[0], atol=1e-4)
        return float(took)

    return timed


def timers(algo, observations, actions, folder):
    spec, _ = Spec.of(observations, actions, USUAL), observations.seed(0)
    algo = algo.fit(spec, 1, set())
    model = jax.device_put(algo.build(spec, np.random.default_rng(0), None))
    policy, observation = hotlap.Policy(algo, spec, model), observations.sample()
    header, graph, module = (
        hotlap.export(policy, folder / f"policy.{x}") for x in ("h", "onnx", "py")
    )
    inputs, state = {"observation": observation[None]}, policy.initial_state(1)
    calls = {
        "onnxruntime": in_onnxruntime(graph, inputs | ({"state": state} if state.size else {})),
        "NumPy": functools.partial(runpy.run_path(module)["act"], observation),
    }
    action = policy.act(observation)
    found = {f"C, gcc {flags}": in_c(header, flags, observation, action) for flags in FLAGS}
    return found | {name: functools.partial(microseconds, call) for name, call in calls.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=POLICIES, action="append")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    gcc = subprocess.check_output(["gcc", "-dumpfullversion"], text=True).strip()
    print(f"{harness.describe_machine()}, gcc {gcc}, onnxruntime {onnxruntime.__version__}")
    nothing = onnx.parser.parse_model(NOTHING).SerializeToString()
    empty = microseconds(in_onnxruntime(nothing, {"x": np.zeros(1, np.float32)}))
    print(f"A call into onnxruntime that does nothing: {empty:.1f} microseconds")
    for name in given.only or POLICIES:
        with tempfile.TemporaryDirectory() as folder:
            each = timers(*POLICIES[name], Path(folder))
            rounds = [[timer() for timer in each.values()] for _ in range(given.rounds)]
        for kind, times in zip(each, zip(*rounds, strict=True), strict=True):
            print(f"{name:<6}{kind:<26}{harness.spread(times, ',.2f')} microseconds")


if __name__ == "__main__":
    main()
