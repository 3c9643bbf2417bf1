"""Runs random training programs, and compares every step with eager. It fails on a wrong value or an error."""

import argparse
import collections
import functools
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from fuzz_chains import FIRST_CHAIN_SEED, check_chain
from fuzz_drawing import draw
from fuzz_habits import with_habits
from fuzz_reading import with_reads
from fuzz_tokens import FIRST_TOKEN_SEED, draw_tokens
from fuzz_verdicts import COMPARED, FINDINGS, STOCK, Verdict, check

PROGRAMS = {"lazybwd_eager": 500, "lazybwd": 12}
TOKEN_PROGRAMS = {"lazybwd_eager": 30, "lazybwd": 3}
CHAINS = {"lazybwd_eager": 200, "lazybwd": 3}
"""These two kinds follow the others, unless the seeds are chosen."""


def parse(arguments):
    parser = argparse.ArgumentParser(prog="make fuzz ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--backend", choices=list(STOCK), help="run only this one (both, or lazybwd_eager with --seed)")
    add("--programs", type=int, help=f"how many to run on each backend ({PROGRAMS})")
    kinds = f"From {FIRST_TOKEN_SEED} they are token models, and from {FIRST_CHAIN_SEED} chains on logits"
    add("--first-seed", type=int, default=0, help=f"each has the next seed (0). {kinds}")
    add("--seed", type=int, nargs="+", help="run only these programs, and print each with all its verdicts")
    add("--no-habits", action="store_true", help="draw no accumulation, hooks, watchers, late reads or heads")
    add("--jobs", type=int, default=1, help="processes to split the programs over")
    return parser.parse_args(arguments)


def program_of(seed, habits=True):
    if seed >= FIRST_TOKEN_SEED:
        return with_habits(draw_tokens(seed)) if habits else draw_tokens(seed)
    return with_reads(with_habits(draw(seed, heads=True))) if habits else draw(seed)


def seeds_for(backend, flags):
    count = PROGRAMS[backend] if flags.programs is None else flags.programs
    kinds = [(flags.first_seed, count)]
    if flags.programs is None and not flags.first_seed:
        kinds += [(FIRST_TOKEN_SEED, TOKEN_PROGRAMS[backend]), (FIRST_CHAIN_SEED, CHAINS[backend])]
    return flags.seed or [first + number for first, count in kinds for number in range(count)]


def run_seed(backend, habits, seed):
    torch.set_num_threads(1)
    try:
        return check_chain(seed, backend) if seed >= FIRST_CHAIN_SEED else check(program_of(seed, habits), backend)
    except Exception as error:
        raise RuntimeError(f"The fuzzer itself failed on seed {seed}.") from error


def outcomes(seeds, backend, habits, jobs):
    run = functools.partial(run_seed, backend, habits)
    if jobs == 1:
        yield from map(run, seeds)
    else:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            yield from pool.map(run, seeds)


def summary(results):
    steps = collections.Counter(verdict for outcome in results for verdict, _ in outcome.verdicts)
    coverages = [outcome.coverage for outcome in results]
    large_writes = [outcome.large_writes for outcome in results]
    rows = [
        ("programs", "steps", ""),
        (len(results), steps.total(), "in all"),
        *((sum(outcome.has(verdict) for outcome in results), steps[verdict], verdict.value) for verdict in Verdict),
        (sum(map(bool, large_writes)), sum(large_writes), "changed a large tensor before the backward"),
        (sum(each.later_plan for each in coverages), "", "made a later plan"),
        (sum(each.lost_bet for each in coverages), "", "lost a bet"),
        (sum(each.replayed for each in coverages), "", "replayed"),
        (sum(each.fell_back for each in coverages), "", "fell back"),
        (sum(each.added_in_place for each in coverages), "", "added to .grad in place"),
        (sum(each.ran_in_stages for each in coverages), "", "ran in stages"),
        (sum(each.watched_an_output for each in coverages), "", "watched an output"),
        (sum(each.lazy for each in coverages), "", "returned lazy logits"),
        (sum(each.read for each in coverages), "", "read them"),
        (sum(each.read_late for each in coverages), "", "read them after their weight had changed"),
        (sum(each.went_plain for each in coverages), "", "went from lazy logits to plain ones"),
        (sum(each.lazy_again for each in coverages), "", "went back to lazy ones"),
        (sum(each.long_way for each in coverages), "", "took the long way from a loss to its logits"),
        (sum(each.chunked for each in coverages), "", "computed a head by chunks"),
        (sum(each.chunked_several for each in coverages), "", "computed several in one region"),
        (sum(each.program.architecture.shares_labels for each in results), "", "had heads that share their labels"),
        (sum(each.program.architecture.has_users_operators for each in results), "", "called a user's operator"),
        (sum(each.skipped_in_a_forward for each in coverages), "", "packed the live rows of a forward"),
        (sum(each.skipped_in_a_backward for each in coverages), "", "packed those of a backward by itself"),
    ]
    return "\n".join(f"{programs:>8} {count:>6}  {words}".rstrip() for programs, count, words in rows)


def fuzz(backend, flags):
    """Prints each finding and a summary, and returns whether the backend passed."""
    seeds = seeds_for(backend, flags)
    programs, chains = ([seed for seed in seeds if (seed >= FIRST_CHAIN_SEED) == kind] for kind in (False, True))
    passed = [run(its, backend, flags) for run, its in ((fuzz_programs, programs), (fuzz_chains, chains)) if its]
    return all(passed)


def fuzz_chains(seeds, backend, flags):
    start, results = time.perf_counter(), []
    for outcome in outcomes(seeds, backend, True, flags.jobs):
        results.append(outcome)
        if flags.seed or outcome.failure:
            print(outcome.chain, outcome.failure, sep="\n", flush=True)
    failed = [str(outcome.chain.seed) for outcome in results if outcome.failure]
    chunked, read = (
        sum(bool(each.stats[name]) for each in results) for name in ("chunked_forwards", "deferred_computed")
    )
    print(
        f"On {backend}, in {time.perf_counter() - start:.0f} s: of {len(results)} chains, {len(failed)} failed, "
        f"{sum(each.is_refused for each in results)} were refused, {chunked} went by chunks and {read} were read."
    )
    if failed:
        print(f'To run those that failed again: make fuzz ARGS="--backend {backend} --seed {" ".join(failed)}"')
    return not failed


def fuzz_programs(seeds, backend, flags):
    start, results = time.perf_counter(), []
    for outcome in outcomes(seeds, backend, not flags.no_habits, flags.jobs):
        results.append(outcome)
        if flags.seed or outcome.has(*FINDINGS):
            print(outcome.report(list(Verdict) if flags.seed else FINDINGS), end="\n\n", flush=True)
        if len(results) % 50 == 0:
            print(f"{len(results)} of {len(seeds)} programs are done.", flush=True)
    print(f"On {backend}, in {time.perf_counter() - start:.0f} s:\n{summary(results)}", flush=True)
    if failed := [str(outcome.program.seed) for outcome in results if outcome.has(*FINDINGS)]:
        chosen = f"--backend {backend}" + " --no-habits" * flags.no_habits
        print(f'To run those that failed again: make fuzz ARGS="{chosen} --seed {" ".join(failed)}"')
    return not failed and any(outcome.has(*COMPARED) for outcome in results)


def main(arguments):
    flags = parse(arguments)
    backends = [flags.backend] if flags.backend else ["lazybwd_eager"] if flags.seed else list(PROGRAMS)
    passed = [fuzz(backend, flags) for backend in backends]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
