"""Sweeps PyTorch's operator database against eager, with tangents in several layouts and some undefined.

Results are appended to a file as they come, so a run that is stopped goes on where it was.
"""

import argparse
import collections
import json
import random
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from op_cases import GOOD, check_operator, differentiable_operators
from support.haste import compile_with_haste

MOST_FALLBACKS = 0.01


def parse(arguments):
    parser = argparse.ArgumentParser(prog="make test-ops ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--backend", default="lazybwd_eager", choices=["lazybwd_eager", "lazybwd"])
    add("--sample", type=int, help="this many operators, drawn by --seed, instead of all")
    add("--seed", type=int, default=0, help="draws the operators, and their sample inputs")
    add("--inputs", type=int, default=3, help="sample inputs for each operator (%(default)s)")
    add("--only", nargs="+", help="these operators")
    add("--shard", default="0/1", help="I/N: every Nth operator, from the Ith")
    add("--jobs", type=int, default=1, help="processes to split the shard over")
    add("--results", type=Path, default=Path("results/ops"), help="where results are kept; delete it to start again")
    add("--worker", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def chosen_operators(flags):
    operators = differentiable_operators()
    names = flags.only or list(operators)
    if flags.sample:
        names = random.Random(flags.seed).sample(names, flags.sample)
    return {name: operators[name] for name in share(names, flags.shard)}


def share(names, shard):
    index, count = map(int, shard.split("/"))
    return list(names)[index::count]


def finished(log):
    """An operator that was started and never finished crashed its process."""
    lines = log.read_text().splitlines() if log.exists() else []
    latest = {row["operator"]: row["cases"] for row in map(json.loads, lines)}
    return {name: cases for name, cases in latest.items() if cases is not None}


def record(log, name, cases):
    with log.open("a") as file:
        file.write(json.dumps({"operator": name, "cases": cases}) + "\n")


def work(flags, log):
    compile_with_haste()
    operators = chosen_operators(flags)
    for name in share(operators, flags.worker):
        if name not in finished(log):
            record(log, name, [["crash", "the process died"]])
            try:
                record(log, name, check_operator(operators[name], flags.backend, flags.inputs, flags.seed))
            except KeyboardInterrupt:
                record(log, name, None)
                raise


def summarise(results):
    """Prints the counts, and returns whether they meet the bar."""
    counts = collections.Counter(outcome for cases in results.values() for outcome, _ in cases)
    for name, cases in results.items():
        for outcome, reason in dict.fromkeys(map(tuple, cases)):
            if outcome not in ("pass", "not compiled"):
                print(f"{outcome}: {name}: {reason}")
    compared = sum(counts[outcome] for outcome in ("pass", "fallback"))
    operators = sum(any(outcome in ("pass", "fallback") for outcome, _ in cases) for cases in results.values())
    print(f"{len(results)} operators, {operators} of them compared with eager. Backwards: {dict(counts)}")
    return bool(compared) and counts.keys() <= GOOD and counts["fallback"] <= MOST_FALLBACKS * compared


def main(arguments):
    flags = parse(arguments)
    flags.results.mkdir(parents=True, exist_ok=True)
    log = flags.results / f"{flags.backend}-seed{flags.seed}-inputs{flags.inputs}.jsonl"
    if flags.worker:
        work(flags, log)
        return 0
    names, left = list(chosen_operators(flags)), None
    while (missing := set(names) - finished(log).keys()) and missing != left:
        left = missing
        command = [sys.executable, __file__, *arguments, "--worker"]
        for worker in [subprocess.Popen([*command, f"{job}/{flags.jobs}"]) for job in range(flags.jobs)]:
            worker.wait()
    results = finished(log)
    return int(not summarise({name: results.get(name, [["crash", "never ran"]]) for name in names}))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
