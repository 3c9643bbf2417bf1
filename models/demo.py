"""Run an unedited training script three ways: in eager, with stock Inductor, and under `python -m lazybwd`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from models.settings import Settings, add_job_flags, base_parser, positive
from models.trainers import catalog, commands
from models.trainers.measure import EXPLANATION, measure
from models.trainers.messages import MEMORY_STEPS
from models.trainers.table import STEADY_LEGEND, jobs_table

DEFAULT_JOB = "trainer_classification"
TIMED_STEPS = 5


def demonstrate(job: catalog.Job, settings: Settings, logs: Path) -> bool:
    """Print the table and lazybwd's verdict. Returns whether the job ran."""
    print(f"\nRunning {job.script.name} three times over, a step at a time. Logs go to {logs}.", flush=True)
    rows = measure(job, settings, logs, own_caches=False)
    print(f"\n{jobs_table(rows, starts=False)}")
    if any(row.status != "ok" for row in rows):
        return False
    verdict = (logs / EXPLANATION).read_text().partition("\n\n")[0]
    print("", STEADY_LEGEND, "", verdict, f"The whole report is in {logs / EXPLANATION}.", sep="\n")
    return True


def main(argv: Sequence[str] | None = None) -> int:
    parser = base_parser("models.demo", __doc__)
    add = parser.add_argument
    add(
        "--only", nargs="+", default=[DEFAULT_JOB], metavar="JOB", help=f"{', '.join(catalog.JOBS)}, or a script's path"
    )
    add("--steps", type=positive, help="of training, or more if the job needs them to settle and be measured")
    add("--amp", action="store_true", help="train under bfloat16 autocast")
    add("--output", type=Path, default=Path("results/demo"), help="the folder for logs (%(default)s)")
    add_job_flags(parser)
    flags = parser.parse_args(argv)
    settings = replace(Settings.from_flags(flags), repeat=TIMED_STEPS)
    if reason := commands.refusal(settings):
        parser.error(reason)
    jobs = [catalog.find(name) or parser.error(f"{name} is not a job: --help lists them") for name in flags.only]
    print("The first run compiles, which takes a few minutes. Later runs find the results on disk.")
    status = 0
    for job in jobs:
        if flags.steps:
            settings = replace(settings, repeat=max(1, flags.steps - job.settling(settings) - MEMORY_STEPS))
        status |= not demonstrate(job, settings, flags.output / job.name)
    return status


if __name__ == "__main__":
    sys.exit(main())
