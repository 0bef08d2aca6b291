"""Playing the C headers and NumPy files that `hotlap.export` writes."""

import ctypes
import re
import runpy
import subprocess
from pathlib import Path

import jax
import numpy as np

import hotlap

WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
TYPES = {"float": "float32", "double": "float64"}


def compile_c(source, *flags, compiler=("gcc", "-std=c99", "-xc")):
    command = [*compiler, *WARNINGS, *flags, "-", "-lm"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:3000]


def inputs_of(observation, name="observation"):
    if isinstance(observation, dict | tuple):
        parts = observation.items() if isinstance(observation, dict) else enumerate(observation)
        return {k: v for key, part in parts for k, v in inputs_of(part, f"{name}.{key}").items()}
    array = np.asarray(observation)
    return {name: array.astype(np.float32) if array.dtype.kind == "f" else array}


class Header:
    """A compiled policy.h and one context, whose members are indexed by the names of ONNX."""

    def __init__(self, path, optimise="-O1"):
        members = re.findall(r"^    (\w+) (\w+)(?:\[(\d+)\])?;", Path(path).read_text(), re.M)
        layout = [(name, TYPES.get(kind, kind[:-2]), (int(n or 1),)) for kind, name, n in members]
        layout = np.dtype(layout, align=True)
        library = Path(path).absolute().with_suffix(".so")
        compile_c(
            f"""#include "{Path(path).absolute()}"
            typedef char has_this_size[sizeof(policy_context) == {layout.itemsize} ? 1 : -1];
            void reset(policy_context *p) {{ policy_reset(p); }}
            void act(policy_context *p) {{ policy_act(p); }}""",
            *(optimise, "-shared", "-fPIC", "-o", library),
        )
        # All NaN, so that whatever is read before it is written shows.
        self.context = np.full(layout.itemsize, 255, np.uint8).view(layout)
        self.library, self.address = ctypes.CDLL(library), ctypes.c_void_p(self.context.ctypes.data)

    def __getitem__(self, name):
        return self.context[name.replace(".", "_")][0]

    def reset(self):
        self.library.reset(self.address)

    def act(self, inputs):
        for name, value in inputs.items():
            self[name][:] = np.ravel(value)
        self.library.act(self.address)


def numpy_file(policy, **options):
    return runpy.run_path(hotlap.export(policy, format="numpy", **options))


def assert_same(found, expected, tolerance=1e-4):
    """In nesting, types and shapes too."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert type(one) is type(other)
        np.testing.assert_allclose(one, other, atol=tolerance, strict=True)


def compare_sources(policy, make, episodes=4, optimise="-O1"):
    """Both formats over whole episodes. It gives the actions."""
    header, module = Header(hotlap.export(policy, format="c"), optimise), numpy_file(policy)
    env, actions = make(), []
    env.observation_space.seed(0)
    for seed in range(episodes):
        (observation, info), done = env.reset(seed=seed), False
        policy.reset(), header.reset(), module["reset"]()
        while not done:
            mask = info.get("action_mask")
            actions.append(expected := policy.act(observation, mask))
            assert_same(own := module["act"](observation, mask), expected)
            assert env.action_space.contains(own)
            header.act(inputs_of(observation) | ({} if mask is None else {"mask": mask}))
            for name, part in inputs_of(expected, "action").items():
                np.testing.assert_allclose(header[name], part.ravel(), atol=1e-4)
            if (carry := policy._actor.carry) is not None:
                np.testing.assert_allclose(header["state"], carry[0], atol=1e-4)
            observation, _, terminated, truncated, info = env.step(expected)
            done = terminated or truncated
    return actions
