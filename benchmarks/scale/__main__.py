"""Many hosts on many workers. Each part prints a Markdown table."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path

from benchmarks import corpus, processes
from benchmarks.scale import costs, pipelines, real, setup, waits
from benchmarks.scale.model import Scenario
from benchmarks.scale.simulation import SimulationResult, simulate_scenario
from benchmarks.vocabularies import GPT2
from feedline.client.prefetch.prefetcher import get_default_budget
from feedline.ordering.windows import FAN_IN

DATA_DIRECTORY = Path(__file__).resolve().parents[1] / "data"
FILE_KINDS = {True: "gzip", False: "random access"}
HOSTS_PER_WORKER = 4
_REAL_BLOCK_BYTES, _REAL_FILE_COUNT, _REAL_BLOCKS_PER_FILE = 256 << 10, 64, 20
# About 0.3 s per block, so that the workers are the bottleneck although all share a few cores.
_REAL_SLEEP_SECONDS = 0.004


class Benchmark:
    """The parts of the benchmark, configured by the command line's `arguments`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        directory = corpus.fetch_debian_docs(DATA_DIRECTORY / "debian")
        self._documents = corpus.read_documents(corpus.list_text_files(directory))

    def run_simulated(self) -> None:
        """Prints the measured costs, and the simulated scaling that follows from them."""
        profiles, rpc_costs = self._costs
        _print_costs(profiles, rpc_costs)
        base_profile = next(iter(profiles.values()))
        profiles |= {
            f"{block_ms} ms": replace(base_profile, compute_seconds=block_ms / 1e3)
            for block_ms in self._arguments.block_ms
        }
        mebibytes = self._arguments.prefetch_mib
        options = {"rpc_costs": rpc_costs, "prefetch_bytes": mebibytes and mebibytes << 20}
        scenarios = {
            (name, gzip, worker_count): Scenario(
                HOSTS_PER_WORKER * worker_count, worker_count, gzip, profile, **options
            )
            for name, profile in profiles.items()
            for gzip in FILE_KINDS
            for worker_count in sorted({1, *self._arguments.workers})
        }
        # Forked processes would inherit the state of gRPC's threads at an arbitrary moment.
        with ProcessPoolExecutor(processes.count_cores(), get_context("spawn")) as executor:
            block_counts = map(_get_block_count, scenarios.values())
            results = executor.map(simulate_scenario, scenarios.values(), block_counts)
            _print_header(
                *("Block", "Files", "Hosts", "Workers", "G tokens a second", "Of linear"),
                *("Host: calls a second", "connections", "cores", "MiB"),
                *("Worker: calls a second", "connections", "front cores", "MiB"),
            )
            for ((name, gzip, _), scenario), result in zip(scenarios.items(), results, strict=True):
                if scenario.worker_count == 1:
                    single_worker_rate = result.blocks_per_second
                cells = _format_cells(scenario, result, single_worker_rate)
                _print_row(name, FILE_KINDS[gzip], *cells)

    def run_real(self) -> None:
        """Prints real epochs beside their simulations. Exits with 1 if a stream is incorrect."""
        profiles, rpc_costs = self._costs
        _print_header(
            *("Files", "Blocks", "Stream", "Computations a block", "predicted"),
            *("Prepare calls a host", "predicted", "Fetch calls a host", "predicted"),
            *("Seconds", "predicted"),
        )
        for gzip, file_kind in FILE_KINDS.items():
            file_bytes = _REAL_BLOCKS_PER_FILE * _REAL_BLOCK_BYTES
            pattern = self._write_shards(gzip, _REAL_FILE_COUNT, file_bytes)
            args = {"pattern": pattern, "tokenizer": GPT2.download()}
            args |= {"block_bytes": _REAL_BLOCK_BYTES, "sleep_seconds": _REAL_SLEEP_SECONDS}
            with setup.start_workers(real.WORKER_COUNT) as workers:
                measured = real.read_epoch(workers, args)
            predicted = real.simulate_epoch(measured, gzip, profiles["GPT-2"], rpc_costs)
            block_count = measured.partition.block_count
            counter_pair = (measured.counters, predicted.totals)
            _print_row(
                *(file_kind, block_count, "correct" if measured.is_correct else "INCORRECT"),
                *(f"{counters['computed'] / block_count:.3f}" for counters in counter_pair),
                *(
                    round(counters[name] / real.HOST_COUNT)
                    for name in ("prepares", "fetches")
                    for counters in counter_pair
                ),
                *(round(measured.seconds), round(predicted.seconds)),
            )
            if not measured.is_correct:
                raise SystemExit(1)

    def run_waits(self) -> None:
        """Prints the fraction of time that a trainer waits for one worker."""
        file_bytes = waits.BLOCKS_PER_FILE * waits.BLOCK_BYTES
        pattern = self._write_shards(True, waits.FILE_COUNT, file_bytes)
        args = {"pattern": pattern, "tokenizer": GPT2.download()}
        wait_fraction, batch_size = waits.measure_wait_fraction(args)
        _print_header("Step", "Load", "Batch size", "Time spent waiting")
        step_time = f"{waits.STEP_SECONDS * 1e3:g} ms"
        _print_row(step_time, f"{waits.LOAD:.0%}", batch_size, f"{wait_fraction:.2%}")

    @cached_property
    def _costs(self) -> tuple[dict[str, costs.BlockProfile], costs.RpcCosts]:
        sentencepiece = setup.write_slow_sentencepiece(DATA_DIRECTORY / "scale")
        tokenizers = {"GPT-2": GPT2.download(), "SentencePiece's library": sentencepiece}
        return costs.measure_costs(self._write_shards(False, 1, 100 << 20), tokenizers)

    def _write_shards(self, gzip: bool, file_count: int, file_bytes: int) -> str:
        directory, suffix = DATA_DIRECTORY / "scale", "jsonl.gz" if gzip else "jsonl"
        return setup.write_shards(directory, self._documents, suffix, file_count, file_bytes)


def _get_block_count(scenario: Scenario) -> int:
    """Covers three files for each worker or slot of a round. Workers finish files in lockstep."""
    return 3 * scenario.blocks_per_file * max(scenario.worker_count, FAN_IN if scenario.gzip else 4)


def _format_cells(scenario: Scenario, result: SimulationResult, single_worker_rate: float) -> list:
    host_count, worker_count = scenario.host_count, scenario.worker_count
    rates, rpc_costs, block_rate = result.rates, scenario.rpc_costs, result.blocks_per_second
    call_rate = rates["prepares"] + rates["fetches"] + rates["watches"]
    host_bytes = result.planning_bytes + (scenario.prefetch_bytes or get_default_budget(host_count))
    host_bytes += result.connections_per_host * rpc_costs.host_connection_bytes
    worker_bytes = result.max_stored_bytes + host_count * rpc_costs.worker_connection_bytes
    return [
        *(host_count, worker_count),
        f"{block_rate * scenario.block_profile.row_count * pipelines.SEQUENCE_LENGTH / 1e9:.3g}",
        f"{block_rate / worker_count / single_worker_rate:.0%}",
        *(round(call_rate / host_count), result.connections_per_host),
        f"{rates['host_seconds']:.2f}",
        round(host_bytes / 2**20),
        *(round(call_rate / worker_count), host_count),
        f"{rates['front_seconds'] / worker_count:.2f}",
        round(worker_bytes / 2**20),
    ]


def _print_costs(profiles: dict[str, costs.BlockProfile], rpc_costs: costs.RpcCosts) -> None:
    _print_header("Block of 2 MiB", "Rows", "Compute, ms", "Front process, ms", "Decompression, ms")
    for name, profile in profiles.items():
        durations = (profile.compute_seconds, profile.front_seconds, profile.decompress_seconds)
        _print_row(name, profile.row_count, *(f"{seconds * 1e3:.1f}" for seconds in durations))
    _print_header("CPU", "Per call, µs", "Per block, µs", "Per row, µs")
    for name, cost in {
        "Prepare, worker": rpc_costs.worker_prepare,
        "Fetch, worker": rpc_costs.worker_fetch,
        "Prepare, host": costs.CallCost(rpc_costs.host_prepare_seconds),
        "Fetch, host": rpc_costs.host_fetch,
        "A second of pings, worker": costs.CallCost(rpc_costs.worker_ping_load),
        "A second of pings, host": costs.CallCost(rpc_costs.host_ping_load),
    }.items():
        durations = (cost.per_call, cost.per_block, cost.per_row)
        _print_row(name, *(f"{seconds * 1e6:.1f}" for seconds in durations))


def _print_header(*names: str) -> None:
    print()
    _print_row(*names)
    _print_row(*["---"] * len(names))


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    """Runs the parts that the command line names."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    add, parts = parser.add_argument, ("simulated", "real", "waits")
    add("parts", nargs="*", metavar="part", help=f"of {', '.join(parts)} (default: the first)")
    add("--workers", type=int, nargs="+", default=[8, 32, 256], metavar="N", help="pool sizes")
    add("--block-ms", type=int, nargs="+", default=[], metavar="MS", help="more compute times")
    add("--prefetch-mib", type=int, help="default: the Loader's", metavar="N")
    arguments = parser.parse_args()
    for part in set(arguments.parts) - set(parts):
        parser.error(f"no part is named {part!r}; choose from {', '.join(parts)}")
    values = [*arguments.workers, *arguments.block_ms, arguments.prefetch_mib]
    if any(value is not None and value <= 0 for value in values):
        parser.error("--workers, --block-ms and --prefetch-mib must be above 0")
    benchmark = Benchmark(arguments)
    for part in arguments.parts or parts[:1]:
        getattr(benchmark, f"run_{part}")()


if __name__ == "__main__":
    main()
