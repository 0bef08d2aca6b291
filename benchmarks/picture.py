"""The README's pictures: speed as a ratio to each peer, and steps to a score."""

import math
import statistics

from matplotlib.figure import Figure

TITLES = {
    "W6": "PPO with an LSTM",
    "W3": "DQN, CartPole",
    "W1": "PPO, CartPole",
    "W9": "the same, with start-up",
    "W10": "A2C, CartPole",
    "W4": "TD3, one layer of 300",
    "W12": "PPO, gymnax's CartPole",
    "W13": "DQN, gymnax's CartPole",
    "W14": "SAC, gymnax's Pendulum",
    "W8": "DQN, Pong",
    "W7": "PPO, Pong",
    "W5": "TD3, 256x256",
    "W2": "PPO, HalfCheetah",
    "W11": "TD3, 64x64",
}


def draw(ratios, path):
    """`ratios` has, for each workload and peer, the ratio in each round."""
    rows = [(name, *row) for name in TITLES for row in ratios.get(name, {}).items()]
    figure = Figure(figsize=(7.5, 0.9 + 0.17 * len(rows)), dpi=110, layout="constrained")
    axes, ticks, y = figure.add_subplot(xscale="log", xlim=(0.5, 80)), {}, 0
    for name, peer, own in rows:
        y += 1 if name in ticks else 1.4
        ticks.setdefault(name, []).append(y)
        middle = statistics.median(own)
        axes.barh(y, middle - 1, 0.85, left=1, color="C0" if middle >= 1 else "C3")
        axes.plot([min(own), max(own)], [y, y], color="black", linewidth=1)
        axes.text(1.04 * max(*own, 1), y, f"{middle:.3g}x {peer}", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks([*map(statistics.mean, ticks.values())], map(TITLES.get, ticks), fontsize=9)
    axes.set_xticks(marks := [0.5, 1, 2, 5, 10, 20], [f"{mark}x" for mark in marks])
    axes.set(xlabel="Hotlap's steps a second, over the peer's: median and range", ylim=(y + 1, 0))
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path)


def draw_steps(tasks, path):
    """`tasks` has, for each task and library, each seed's steps to the score."""
    figure = Figure(figsize=(7.5, 2.9), dpi=110, layout="constrained")
    axes = figure.add_subplot(xscale="log", xlim=(1000, 400_000))
    for row, sides in enumerate(tasks.values()):
        for number, (name, steps) in enumerate(sides.items()):
            y, reached = row + 0.36 * number - 0.18, [x for x in steps if x < math.inf]
            label, middle = None if row else name, statistics.median(steps)
            length = middle - 1000 if middle < math.inf else 0
            axes.barh(y, length, 0.32, left=1000, color=["C0", "darkgrey"][number], label=label)
            axes.plot(reached, [y] * len(reached), "k.", markersize=4)
            words = [f"{middle / 1000:.0f}k"] if length else []
            if missed := len(steps) - len(reached):
                words.append(f"{missed} of {len(steps)} never")
            x = 1.08 * max(reached, default=1000)
            axes.text(x, y, "; ".join(words), va="center", fontsize=8)
    axes.set_yticks(range(len(tasks)), tasks, fontsize=9)
    axes.set_xticks(marks := [1000, 10_000, 100_000], [f"{mark // 1000}k" for mark in marks])
    axes.set(xlabel="Steps to the score, fewer is better: median and each seed")
    axes.invert_yaxis()
    axes.legend(frameon=False, fontsize=9, loc="upper right")
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path)
