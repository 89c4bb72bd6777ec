"""Many feeds on many workers: on real processes, and in the simulation of benchmarks/scale."""

import sys

import pytest

from feedline.client import Loader
from harness import ROOT

sys.path.append(str(ROOT))

from benchmarks.scale import costs, real, setup
from benchmarks.scale.costs import BlockProfile, CallCost, RpcCosts
from benchmarks.scale.model import Scenario
from benchmarks.scale.simulation import simulate_scenario


@pytest.mark.parametrize("gzip", [False, True])
def test_a_pool_larger_than_a_window_is_fully_utilized(corpus, workers, gzip):
    with Loader("text", args={"directory": str(corpus)}, workers=workers, batch_size=8) as loader:
        profile = BlockProfile(
            loader._plan, 64, 4096, compute_seconds=2, front_seconds=0, decompress_seconds=0.2
        )
    fetch_cost = CallCost(3e-4, 2e-5, 2e-6)
    rpc_costs = RpcCosts(CallCost(3e-4, 1e-6), fetch_cost, 0, 0, 0, fetch_cost, 0, 0)
    options = {"blocks_per_file": 24, "file_count": 1024, "process_count": 2}
    scenario = Scenario(16, 96, gzip, profile, rpc_costs, **options)
    # The host's code takes no time, so that the result does not depend on this machine.
    result = simulate_scenario(scenario, 3 * 24 * 96, host_slowdown=0)
    block_seconds = profile.compute_seconds + (profile.decompress_seconds if gzip else 0)
    assert result.blocks_per_second > 0.85 * 96 * 2 / block_seconds


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_64_feeds_on_8_workers(corpus, texts, tmp_path, suffix):
    pattern = setup.write_shards(tmp_path, texts, suffix, 64, 20 * 8000)
    args = {"pattern": pattern, "tokenizer": str(corpus / "spiece.model"), "block_bytes": 8000}
    with setup.start_workers(real.WORKER_COUNT) as workers:
        result = real.read_epoch(workers, args)
    assert result.is_correct
    assert result.partition.block_count > 1000
    assert 1 <= result.computations_per_block < 1.05


@pytest.mark.slow
def test_costs_are_measured(corpus, texts, tmp_path):
    pattern = setup.write_shards(tmp_path, texts, "jsonl", 1, 8 << 20)
    profiles, rpc_costs = costs.measure_costs(pattern, {"small": str(corpus / "spiece.model")})
    assert profiles["small"].row_count > 100
    assert profiles["small"].row_bytes == pytest.approx(2 * 2048, rel=0.1)
    assert rpc_costs.worker_fetch.per_call > 0
