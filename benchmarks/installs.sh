#!/usr/bin/env bash
# Installs Hotlap as its users do, outside the checkout and with no lock file, and uses it:
#   benchmarks/installs.sh python3.11 python3.13
# It installs the last commit: from a wheel, from a git URL, with each extra, and with all of them.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$root" clone
uv build --quiet --wheel --out-dir . clone
wheel=$(echo "$scratch"/hotlap-*.whl)

use="hotlap train CartPole-v1 --steps 1k --out run && hotlap eval run --episodes 2"
use+=" && hotlap plot run && hotlap export run && test -s curves.png -a -s run/policy.onnx"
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
  [onnx]=$use
)

try() {
  rm -rf venv run curves.png
  uv venv --quiet --python "$1" venv
  uv pip install --quiet --python venv "$2"
  PATH=$scratch/venv/bin:$PATH bash -c "$3" >log 2>&1 || { tail -n 30 log; exit 1; }
  echo "$1: ${2/$scratch\//} works"
}

for python in "$@"; do
  try "$python" "hotlap[onnx] @ git+file://$scratch/clone" "$use"
  try "$python" "${wheel}[$(IFS=,; echo "${!checks[*]}")]" "$use"
  for extra in "${!checks[@]}"; do
    try "$python" "${wheel}[$extra]" "${checks[$extra]}"
  done
  # Several GB that are of no use without a GPU, so it is only resolved.
  uv pip install --quiet --dry-run --python venv "${wheel}[cuda,$(IFS=,; echo "${!checks[*]}")]"
  uv pip install --quiet --dry-run --python venv "${wheel}[cuda12,onnx]"
  echo "$python: all the extras resolve together with cuda"
done
