"""Hotlap's speed as a ratio to the fastest peer, run in alternation on the same cores.

python benchmarks/speed.py W1 W2 --rounds 5
python benchmarks/speed.py --picture docs/speed.png    # all, and the README's picture
"""

import argparse
import statistics

import compiled
import harness
import picture
from harness import spread
from workloads import WORKLOADS


def one_round(workload, seed):
    """Steps a second for each library."""
    settings = workload.settings | workload.ours | {"envs": workload.envs, "seed": seed}
    settings |= {"steps": workload.steps, "eval_episodes": 0}
    flags = "--algo", workload.algo, "--preset=none", "--device=cpu"
    if workload.waits:
        with harness.train_hotlap(workload.env, settings, *flags) as unhindered:
            flags += (f"--env-arg=pause={1 / unhindered['steps_per_second']}",)
    with harness.train_hotlap(workload.env, settings | (workload.variant or {}), *flags) as result:
        results = {"Hotlap": result}
    if workload.variant:
        with harness.train_hotlap(workload.env, settings, *flags) as plain:
            return {"Hotlap": result["steps_per_second"], "without": plain["steps_per_second"]}
    job = {name: getattr(workload, name) for name in ("env", "envs", "warm_up")}
    job["class"] = workload.peer_class or workload.algo.upper()
    job |= {"steps": workload.peer_steps, "seed": seed}
    job["settings"] = workload.settings | workload.theirs
    for peer in (*workload.peers, *workload.on_our_backend):
        results[peer] = harness.run_peer(peer, job)
    if workload.whole_command:
        return {name: workload.steps / r["command_seconds"] for name, r in results.items()}
    return {name: r["steps_per_second"] for name, r in results.items()}


def report(name, workload, rounds):
    print(f"\n{name}  {workload.about}")
    for library in rounds[0]:
        rates = [rates[library] for rates in rounds]
        if workload.whole_command:
            print(f"  {library:<24}{spread([workload.steps / r for r in rates], '.1f')} s")
        else:
            print(f"  {library:<24}{spread(rates, ',.0f')} steps/s")
    rivals = rounds[0].keys() - {"Hotlap", *workload.on_our_backend}
    ratios = [rates["Hotlap"] / max(rates[rival] for rival in rivals) for rates in rounds]
    verdict = "met" if statistics.median(ratios) >= workload.target else "MISSED"
    print(f"  {'ratio':<24}{spread(ratios, '.2f')}; target {workload.target:.3g}x {verdict}")
    for peer in workload.on_our_backend:
        ratios = [rates["Hotlap"] / rates[peer] for rates in rounds]
        print(f"  {'to ' + peer:<24}{spread(ratios, '.2f')}")


def ratios_by_peer(rounds):
    """A peer that was tried in several ways counts with the fastest in each round."""
    ways = {}
    for way in list(rounds[0])[1:]:
        ways.setdefault(way.split(",")[0], []).append(way)
    return {
        peer: [rates["Hotlap"] / max(rates[way] for way in own) for rates in rounds]
        for peer, own in ways.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*WORKLOADS, *compiled.WORKLOADS]
    harness.add_choices(parser, "workloads", names)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--picture", metavar="FILE", help="draw the ratio to each peer")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    harness.peers_python()
    print(harness.describe_machine())
    print(f"Median (least to most) of {arguments.rounds} rounds; ratios to each round's best peer.")
    ratios = {}
    for name in arguments.workloads or names:
        if name in compiled.WORKLOADS:
            ratios[name] = {"Rejax": compiled.report(name, arguments.rounds)}
            continue
        workload = WORKLOADS[name]
        rounds = [one_round(workload, seed) for seed in range(arguments.rounds)]
        report(name, workload, rounds)
        ratios[name] = ratios_by_peer(rounds)
    if arguments.picture:
        picture.draw(ratios, arguments.picture)


if __name__ == "__main__":
    main()
