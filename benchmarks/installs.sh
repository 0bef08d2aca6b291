#!/usr/bin/env bash
# Installs Hotlap as its users do, outside the checkout and with no lock file, and uses it:
#   benchmarks/installs.sh python3.11 python3.13
# It installs the last commit: from a git URL, from a wheel, with all the extras, and with each one.
# EXTRAS="mujoco pgx" chooses the extras, for a Python that some have no wheels for yet.
# EACH=no leaves out the installs of one extra at a time, which take longest.
set -euo pipefail
unset PYTHONPATH
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export HOTLAP_CACHE=$scratch/cache
git clone --quiet "$root" clone
uv build --quiet --wheel --out-dir . clone
wheel=$(echo "$scratch"/hotlap-*.whl)

use="hotlap train CartPole-v1 --steps 1k --out run && hotlap eval run --episodes 2"
use+=" && hotlap plot run && hotlap play run --video run.mp4 --eval-max-steps 3"
use+=" && hotlap export run --format numpy && test -s curves.png -a -s run.mp4 -a -s run/policy.py"
declare -A checks=(
  [box2d]="hotlap check LunarLander-v3"
  [mujoco]="hotlap check HalfCheetah-v5"
  [envpool]="hotlap check ALE/Pong-v5"
  [retro]="hotlap check retro/Airstriker"
  [mame]="python -c 'import MAMEToolkit'"
  [ray]="python -c 'import hotlap.runners.ray.masters'"
  [minari]="python -c 'import minari, h5py'"
  [gymnax]="hotlap check gymnax/CartPole-v1"
  [brax]="hotlap check brax/inverted_pendulum"
  [playground]="hotlap check playground/CartpoleBalance"
  [pettingzoo]="hotlap check pettingzoo.classic.tictactoe_v3:env"
  [pgx]="hotlap check pgx/tic_tac_toe"
  [onnx]="$use && hotlap export run && test -s run/policy.onnx"
)
read -ra extras <<<"${EXTRAS:-${!checks[*]}}"
all=$(IFS=,; echo "${extras[*]}")
[[ ,$all, == *,onnx,* ]] && use_all=${checks[onnx]} || use_all=$use

try() {
  rm -rf venv cache run run.mp4 curves.png
  uv venv --quiet --python "$1" venv
  uv pip install --quiet --python venv "$2"
  PATH=$scratch/venv/bin:$PATH bash -c "$3" >log 2>&1 || { tail -n 30 log; exit 1; }
  echo "$(venv/bin/python -V), $(uv pip freeze --quiet --python venv | grep ^jax=): ${2/$scratch\//} works"
}

for python in "$@"; do
  try "$python" "git+file://$scratch/clone" "$use"
  try "$python" "$wheel" "$use"
  try "$python" "${wheel}[$all]" "$use_all"
  for extra in "${extras[@]}"; do
    [[ ${EACH:-} == no ]] || try "$python" "${wheel}[$extra]" "${checks[$extra]}"
  done
  # Several GB that are of no use without a GPU, so they are only resolved.
  uv pip install --quiet --dry-run --python venv "${wheel}[cuda,$all]"
  uv pip install --quiet --dry-run --python venv "${wheel}[cuda12,$all]"
  echo "$python: all the extras resolve together with cuda"
done
