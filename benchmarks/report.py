"""A suite's outcome as text and as a plot."""

import platform
import re
import statistics
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch

from benchmarks.figures import Reading, step_ratio
from benchmarks.runner import Result
from lightning_lockstep.comm.transport import usable_cores

PEERS = ("lightning", "fsdp1", "zero", "transformers")


@dataclass
class Outcome:
    title: str
    results: dict[str, Result]
    readings: list[Reading]
    seconds: float

    def over_floor(self, name):
        """The `Reading` of a contestant against the floor with the same tag, if there is one."""
        floor = "floor" + "".join(name.partition("@")[1:])
        return (
            step_ratio(name, floor).read(self.results) if floor in self.results and self.results[name].turns else None
        )


def machine(accelerator):
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    gpus = f", {torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if accelerator == "cuda" else ""
    return (
        f"{usable_cores()} cores of {model[1] if model else platform.machine()}{gpus}, {platform.system()}, "
        f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {L.__version__}"
    )


def describe(outcome, with_memory):
    megabytes = ("link MB", "counted MB", "metered MB", "peak MB", "activations MB")
    contestants = [("contestant", "laps", "ms a step", "/ floor", *megabytes, "first loss")]
    notes = []
    for name, result in outcome.results.items():
        if result.status != "finished":
            notes.append(f"{name}: {result.status}: {result.reason}")
        if turns := result.turns:
            over_floor = outcome.over_floor(name)
            contestants.append(
                (
                    name,
                    str(len(turns)),
                    _cell(_median(turns, "seconds"), ".2f", 1e3),
                    _cell(over_floor and over_floor.value, ".3f"),
                    _cell(_median(turns, "link_bytes"), ".2f", 1e-6),
                    _cell(_median(turns, "counted_bytes"), ".2f", 1e-6),
                    _cell(_median(turns, "metered_bytes"), ".3f", 1e-6),
                    _cell(turns[-1].peak_memory if with_memory else None, ".0f", 1e-6),
                    _cell(_median(turns, "activations"), ".0f", 1e-6),
                    _cell(turns[0].loss, ".5f"),
                )
            )
    figures = [("figure", "median", "90% interval", "limit", "verdict"), *map(_figure_row, outcome.readings)]
    notes.append(f"Took {outcome.seconds:.0f} s.")
    # The wait for a first turn spans the set-up of the others.
    if later := [turn for result in outcome.results.values() for turn in result.turns[1:]]:
        idle_load = sum(turn.idle_cpu for turn in later) / sum(turn.seconds * turn.steps for turn in later)
        notes.append(f"The waiting contestants together used {idle_load:.1%} of a core.")
    return "\n\n".join(filter(None, [_table(contestants), _table(figures), "\n".join(notes)]))


def plot(outcomes, caption, path):
    """Step time against the floor, a panel for each suite that has one. False if none has."""
    from matplotlib.figure import Figure

    panels = {}
    for name, outcome in outcomes.items():
        readings = {contestant: outcome.over_floor(contestant) for contestant in outcome.results}
        bars = {key: bar for key, bar in readings.items() if bar and bar.value and not key.startswith("floor")}
        if bars:
            panels[name] = bars
    if not panels:
        return False
    heights = [len(bars) + 1.5 for bars in panels.values()]
    figure = Figure(figsize=(9, 0.8 + 0.3 * sum(heights)), layout="constrained")
    all_axes = figure.subplots(len(panels), height_ratios=heights, sharex=True, squeeze=False)[:, 0]
    for axes, (name, bars) in zip(all_axes, panels.items(), strict=True):
        colours = ["tab:gray" if key.startswith(PEERS) else "tab:blue" for key in bars]
        axes.bar_label(
            axes.barh(list(bars), [bar.value for bar in bars.values()], color=colours), fmt="%.2f", padding=3
        )
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.set_title(outcomes[name].title, loc="left", fontsize=9)
        axes.margins(x=0.08)
        axes.invert_yaxis()
    all_axes[-1].set_xlabel(f"Step time / floor. Ours are blue, and less is better.\n{caption}", fontsize=8)
    figure.savefig(path, dpi=110)
    return True


def _figure_row(reading):
    verdict = {True: "met", False: "MISSED", None: "not measured" if reading.value is None else ""}[reading.met]
    interval = "{:.3f} to {:.3f}".format(*reading.interval) if reading.interval else ""
    return reading.label, _cell(reading.value, ".3f"), interval, _cell(reading.limit, "g"), verdict


def _median(turns, field):
    values = [getattr(turn, field) for turn in turns]
    return None if None in values else statistics.median(values)


def _cell(value, form, scale=1):
    return "" if value is None else format(value * scale, form)


def _table(rows):
    """Markdown, without the columns that are empty."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = []
    for index, (heading, *cells) in enumerate(columns):
        width = max(map(len, [heading, *cells]))
        pad = str.rjust if index else str.ljust
        padded.append([pad(cell, width) for cell in (heading, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))
