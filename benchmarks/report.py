"""Markdown tables of the results. `runs[system]` lists one dict of metrics per run."""

import math
import statistics
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from benchmarks.case import Case, Target

Runs = dict[str, list[dict[str, float]]]

_PREFIXES = {-3: "n", -2: "µ", -1: "m", 0: "", 1: "k", 2: "M", 3: "G"}


def format_metrics(case: Case, runs: Runs, outputs: dict[str, str]) -> str:
    """Returns the table of `case`: the medians of `runs`, the rate ranges, and the `outputs`."""
    rate_unit, rate_prefix = _choose_si_unit(
        max(compute_median(system_runs, "rate") for system_runs in runs.values())
    )
    cpus = [
        compute_median(system_runs, "trainer_cpu")
        for system_runs in runs.values()
        if "trainer_cpu" in system_runs[0]
    ]
    cpu_unit, cpu_prefix = _choose_si_unit(min(cpus, default=1))
    units = {"trainer_cpu": cpu_unit, "cores_busy": 1, "memory": 2**20, "first_batch": 1}
    rows = []
    for name, system_runs in runs.items():
        rates = format_range([run["rate"] / rate_unit for run in system_runs])
        others = (
            format_number(compute_median(system_runs, key) / unit) if key in system_runs[0] else ""
            for key, unit in units.items()
        )
        rows.append([name, rates, *others, outputs.get(name, "")])
    header = [case.name, f"{rate_prefix} {case.unit}s/s".strip()]
    header += [f"Trainer {cpu_prefix}s/{case.unit}", "Cores", "Peak MiB", "First batch, s"]
    return format_table([*header, "Output"], rows)


def format_targets(results: list[tuple[Case, Runs]]) -> str:
    """Returns a table that says, for each target in `results`, whether it was met."""
    rows = []
    for case, runs in results:
        for target in case.targets:
            if (comparison := compute_ratio(target, runs)) is not None:
                baseline, value = comparison
                is_rate = target.metric == "rate"
                is_met = value >= target.ratio if is_rate else value <= target.ratio
                label = f"{target.subject} / {baseline}{'' if is_rate else ', trainer CPU'}"
                goal = f"{'at least' if is_rate else 'at most'} {target.ratio:g}"
                rows.append([case.name, label, f"{value:.2f}", goal, "yes" if is_met else "NO"])
    return format_table(["Case", "Ratio", "Measured", "Target", "Met"], rows)


def compute_ratio(target: Target, runs: Runs) -> tuple[str, float] | None:
    """Returns the best baseline of `target` in `runs`, and the subject's ratio to it.

    Returns None if the subject or all baselines are missing from `runs`.
    """
    baselines = [
        name for name in runs if any(fnmatchcase(name, pattern) for pattern in target.baselines)
    ]
    if target.subject not in runs or not baselines:
        return None
    best = (max if target.metric == "rate" else min)(
        baselines, key=lambda name: compute_median(runs[name], target.metric)
    )
    best_value = compute_median(runs[best], target.metric)
    return best, compute_median(runs[target.subject], target.metric) / best_value


def compute_median(runs: list[dict[str, float]], key: str) -> float:
    """Returns the median of the metric `key` over `runs`."""
    return statistics.median(run[key] for run in runs)


def format_range(values: Sequence[float]) -> str:
    """Returns the median, minimum and maximum of `values` as text."""
    median, low, high = map(format_number, (statistics.median(values), min(values), max(values)))
    return f"{median} ({low} to {high})"


def format_number(value: float) -> str:
    """Returns `value` with three significant digits, or as an integer if it has more."""
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.3g}"


def format_si(value: float) -> str:
    """Returns `value` as text with an SI prefix."""
    unit, prefix = _choose_si_unit(value)
    return format_number(value / unit) + prefix


def _choose_si_unit(value: float) -> tuple[float, str]:
    power = min(max(math.floor(math.log(value or 1, 1000)), -3), 3)
    return 1000.0**power, _PREFIXES[power]


def format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Returns `header` and `rows` as a Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
