"""Times Feedline and its peers on the same records and cores, and prints Markdown tables."""

import argparse
import json
import os
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import isolation, processes, report, runner
from benchmarks.case import Case
from benchmarks.cases import CASES
from benchmarks.systems.in_feedline import INTERFACES


def parse_arguments() -> argparse.Namespace:
    """Returns the validated command line, with `cases` as Case objects."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add_argument = parser.add_argument
    add_argument("cases", nargs="*", metavar="case", help=f"of {', '.join(CASES)} (default: all)")
    add_argument(
        "--systems", default="*", help="comma-separated patterns, such as feedline,tfdata*"
    )
    add_argument(
        "--interfaces", action="store_true", help=f"time Feedline alone: {', '.join(INTERFACES)}"
    )
    add_argument("--runs", type=int, default=3, help="timed runs a system (default: 3)")
    add_argument("--seconds", type=float, default=3, help="timed seconds a run (default: 3)")
    add_argument(
        "--cores", type=int, default=2, help="cores for workers and trainer together (default: 2)"
    )
    add_argument(
        "--no-check", action="store_true", help="skip the check that outputs are equivalent"
    )
    add_argument("--json", type=Path, metavar="FILE", help="also write every run's figures here")
    add_argument("--chart", type=Path, metavar="FILE", help="also draw the rates, as SVG or PNG")
    arguments = parser.parse_args()
    for case in arguments.cases:
        if case not in CASES:
            parser.error(f"no case is named {case!r}; choose from {', '.join(CASES)}")
    arguments.cases = [CASES[name] for name in arguments.cases or CASES]
    if not any(select_systems(case, arguments) for case in arguments.cases):
        names = sorted({entry.name for case in arguments.cases for entry in case.entries})
        parser.error(f"no system matches {arguments.systems!r}; choose from {', '.join(names)}")
    if min(arguments.runs, arguments.seconds, arguments.cores) <= 0:
        parser.error("--runs, --seconds and --cores must be above 0")
    return arguments


def select_systems(case: Case, arguments: argparse.Namespace) -> list[str]:
    """Returns the names of the systems of `case` that `arguments` selects."""
    names = [entry.name for entry in case.entries]
    if arguments.interfaces:
        names = [f"{names[0]}@{interface}" for interface in INTERFACES]
    patterns = arguments.systems.split(",")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def main() -> None:
    arguments = parse_arguments()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])
    print(
        f"Medians of {arguments.runs} runs of {arguments.seconds:g} s, after a warm-up, on "
        f"{processes.count_cores()} cores. Rates have their lowest and highest.\n"
    )
    results, json_report = [], {}
    try:
        for case in arguments.cases:
            if names := select_systems(case, arguments):
                outputs = {} if arguments.no_check else runner.check_outputs(case, names)
                runs = runner.time_systems(case, names, arguments.runs, arguments.seconds)
                print(report.format_metrics(case, runs, outputs), end="\n\n", flush=True)
                results.append((case, runs))
                json_report[case.name] = {"runs": runs, "outputs": outputs}
    except isolation.RunFailedError as failure:
        raise SystemExit(str(failure)) from None
    finally:
        if arguments.json:
            arguments.json.write_text(json.dumps(json_report, indent=2) + "\n")
    if not arguments.interfaces:
        print(report.format_targets(results))
    if arguments.chart:
        from benchmarks import chart

        chart.draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
