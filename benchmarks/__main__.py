"""Time our strategies against their peers, and print each figure beside its limit.

The exit code is 1 if a contestant failed. A missed limit is only reported.
"""

import argparse
import gc
import importlib.util
import json
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.runner import run_in_turns
from benchmarks.suites import SUITES


def main(arguments=None):
    options = parse(arguments)
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    gc.freeze()  # or each rank's collector would copy the pages that it inherits
    machine = report.machine(options.accelerator)
    print(machine)
    outcomes = {}
    for name, suite in options.suites.items():
        print(f"\n## {name}: {suite.title}\n", flush=True)
        if options.accelerator == "cuda":
            suite = on_gpus(suite, torch.cuda.device_count())
        if reason := why_skipped(suite, options.accelerator):
            print(f"Skipped: {reason}.")
            continue
        outcomes[name] = run(suite, options.accelerator)
        print(report.describe(outcomes[name], with_memory=suite.fresh), flush=True)
        if options.json:  # after every suite, so that an interrupted run keeps what it has
            suites = {name: asdict(outcome) for name, outcome in outcomes.items()}
            options.json.write_text(json.dumps({"machine": machine, "suites": suites}, indent=1))
    if options.plot and not report.plot(outcomes, machine, options.plot):
        print("\nNo plot: it shows steps against the floor, and no floor ran.")
    verdicts = [
        reading.met for outcome in outcomes.values() for reading in outcome.readings if reading.limit is not None
    ]
    if verdicts:
        print("\nLimits: {} met, {} missed, {} not measured.".format(*map(verdicts.count, (True, False, None))))
    return int(any(result.status == "failed" for outcome in outcomes.values() for result in outcome.results.values()))


def run(suite, accelerator):
    start = time.monotonic()
    results = run_in_turns(suite.contestants, suite.laps, suite.warm_up, accelerator, suite.fresh)
    readings = [figure.read(results) for figure in suite.figures if set(figure.contestants) <= results.keys()]
    return report.Outcome(suite.title, results, readings + suite.study(), time.monotonic() - start)


def narrowed(suite, only, laps):
    contestants = {
        name: replace(contestant, laps=laps or contestant.laps)
        for name, contestant in suite.contestants.items()
        if not only or name in only or contestant.method in only
    }
    return replace(suite, contestants=contestants, laps=laps or suite.laps)


def on_gpus(suite, gpus):
    """A suite for two ranks runs on all GPUs, even on one, unless its ranks share a batch.

    The limits go, because they were set for CPU.
    """
    contestants = suite.contestants
    if all(contestant.ranks == 2 and not contestant.shares_batches for contestant in contestants.values()):
        contestants = {name: replace(contestant, ranks=gpus) for name, contestant in contestants.items()}
    figures = [replace(figure, limit=None) for figure in suite.figures]
    return replace(suite, title=f"{suite.title} (here on {gpus} GPUs)", contestants=contestants, figures=figures)


def why_skipped(suite, accelerator):
    contestants = suite.contestants.values()
    if accelerator == "cuda":
        if not contestants:
            return "it is for CPU"
        if any(contestant.hosts > 1 for contestant in contestants):
            return "GPUs of one machine would talk past the link"
        if (ranks := max(contestant.ranks for contestant in contestants)) > torch.cuda.device_count():
            return f"it needs {ranks} GPUs"
    elif suite.fresh and sys.platform != "linux":
        return "resident memory is measured on Linux only"
    return None


def parse(arguments):
    listing = "\n".join(
        f"  {name}: {suite.title}\n      {' '.join(suite.contestants)}" for name, suite in SUITES.items()
    )
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"suites and their contestants:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all; 'scale' means every scale-*")
    parser.add_argument("--only", nargs="+", default=[], metavar="CONTESTANT", help="leave the others out")
    parser.add_argument("--laps", type=int, help="timed turns for every contestant (default: each suite's own)")
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every turn and figure here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the step times here (.png, .svg or .pdf)")
    options = parser.parse_args(arguments)

    suites = {} if options.suites else SUITES
    for word in options.suites:
        found = {name: suite for name, suite in SUITES.items() if f"{name}-".startswith(f"{word}-")}
        if not found:
            parser.error(f"there is no suite {word!r}. Choose from: {' '.join(SUITES)}")
        suites |= found
    known = {
        word for suite in suites.values() for name, entry in suite.contestants.items() for word in (name, entry.method)
    }
    if unknown := set(options.only) - known:
        parser.error(f"these suites have no contestant {min(unknown)!r}. Choose from: {' '.join(sorted(known))}")
    if options.laps is not None and options.laps < 1:
        parser.error("--laps must be 1 or more")
    if options.accelerator == "cuda" and not torch.cuda.device_count():
        parser.error("--accelerator cuda needs a GPU, and torch sees none")
    for path in filter(None, (options.json, options.plot)):
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"cannot write {path}: name a file in a folder that exists")
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot takes a .png, .svg or .pdf file")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib: pip install matplotlib")
    suites = {name: narrowed(suite, options.only, options.laps) for name, suite in suites.items()}
    options.suites = {name: suite for name, suite in suites.items() if suite.contestants or not options.only}
    return options


if __name__ == "__main__":
    sys.exit(main())
