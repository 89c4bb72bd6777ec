"""Runs one case on several systems: the output check, then the timed runs."""

import sys

from benchmarks import isolation, timing
from benchmarks.case import Case
from benchmarks.cases import CASES

_TIMEOUT = 300


def check_outputs(case: Case, names: list[str]) -> dict[str, str]:
    """Returns how one epoch of `case` compares with the input, for each system in `names`.

    Raises:
        RunFailedError: If a system that should be exact is not.
    """
    descriptions = {}
    for name, pattern in prepare_patterns(case, names, once=True).items():
        if not timing.find_entry(case.name, name).is_bound:
            description = isolation.call_in_subprocess(
                timing.check_output, case.name, name, pattern, timeout=_TIMEOUT
            )
            _report_progress(f"{case.name}, {name}: {description}")
            descriptions[name] = description
    return descriptions


def time_systems(
    case: Case, names: list[str], run_count: int, seconds: float
) -> dict[str, list[dict]]:
    """Returns the metrics of `run_count` runs of `seconds`, for each system in `names`.

    The systems run `case` in round-robin order, on files of the same records.
    """
    globs, results = prepare_patterns(case, names, once=False), {name: [] for name in names}
    for name in names * run_count:
        arguments = (case.name, name, globs[name], seconds)
        metrics = isolation.call_in_subprocess(
            timing.measure_system, *arguments, timeout=_TIMEOUT + seconds
        )
        results[name].append(metrics)
        summaries = (f"{key} {value:.3g}" for key, value in metrics.items())
        _report_progress(f"{case.name}, {name}: {', '.join(summaries)}")
    return results


def write_files(case: str, formats: list[str], once: bool) -> list[str]:
    """Returns a glob for each of the `formats` of `case`. With `once`, it has fewer files."""
    return [suffix and CASES[case].files(suffix, once) for suffix in formats]


def prepare_patterns(case: Case, names: list[str], once: bool) -> dict[str, str]:
    """Returns the glob that each system in `names` reads for `case`: fewer files if `once`."""
    # Writing some formats requires TensorFlow, whose threads must not outlive it.
    formats = [timing.find_entry(case.name, name).files for name in names]
    globs = isolation.call_in_subprocess(
        write_files, case.name, formats, once, timeout=3 * _TIMEOUT
    )
    return dict(zip(names, globs, strict=True))


def _report_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
