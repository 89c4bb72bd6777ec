"""Each command prints its measurements, and fails if they miss the targets in docs/faults.md."""

import logging
import sys

import click

from benchmarks.chaos import faults, leaks, network, stalls

_SEED_OPTION = click.option("--seed", default=0)


@click.group(context_settings={"show_default": True})
def main():
    """Inject faults into real Feedline processes."""
    logging.getLogger("feedline").setLevel(logging.ERROR)


@main.command("faults")
@_SEED_OPTION
@click.option("--faults", "fault_count", default=500, type=click.IntRange(1))
@click.option("--batches", "batch_count", default=100_000, type=click.IntRange(1))
def inject_faults(seed, fault_count, batch_count):
    """Compare a stream under random faults with a fault-free one."""
    _report_and_exit(
        *faults.run_with_faults(seed, fault_count, batch_count, _enable_network_faults())
    )


@main.command("stalls")
@click.option("--repeats", default=3, type=click.IntRange(1))
@click.option("--prefetch-steps", default=16, help="The loader's prefetch budget, in batches.")
def measure_stalls(repeats, prefetch_steps):
    """Measure how long a trainer waits when a worker fails."""
    _report_and_exit(*stalls.measure_stalls(repeats, prefetch_steps, _enable_network_faults()))


@main.command("soak")
@_SEED_OPTION
@click.option("--minutes", default=20.0, type=click.FloatRange(0.1))
def run_soak(seed, minutes):
    """Look for leaks under a slow consumer."""
    _report_and_exit(*leaks.run_soak(seed, minutes))


@main.command("cycles")
@_SEED_OPTION
@click.option("--cycles", "cycle_count", default=200, type=click.IntRange(5))
def run_cycles(seed, cycle_count):
    """Look for leaks over many loaders."""
    _report_and_exit(*leaks.run_cycles(seed, cycle_count))


def _enable_network_faults():
    if not (is_enabled := network.enter_namespace()):
        click.echo("This machine cannot make network namespaces, so there are no network faults.")
    return is_enabled


def _report_and_exit(measurements, passed):
    for name, value in measurements.items():
        click.echo(f"{name}: {value}")
    click.echo("passed" if passed else "FAILED")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
