"""Measures Feedline by itself, and prints Markdown tables."""

import argparse
import importlib

from benchmarks import isolation, report

PARTS = ("waits", "quality", "cached", "growth", "wide")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.standalone", description=__doc__)
    parser.add_argument(
        "part", nargs="?", choices=[*PARTS, "device"], help="default: all but device"
    )
    parser.add_argument("only", nargs="*", help="rows of waits, growth, wide or device, by name")
    arguments = parser.parse_args()
    for part in [arguments.part] if arguments.part else PARTS:
        try:
            module = importlib.import_module(f"benchmarks.standalone.{part}")
            header, *rows = module.generate_rows(*arguments.only)
        except isolation.RunFailedError as failure:
            raise SystemExit(str(failure)) from None
        print(report.format_table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
