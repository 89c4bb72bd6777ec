"""Trains a language model on a mixture. Run it again, on any number of hosts, and it resumes."""

import argparse
import hashlib
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.experimental.multihost_utils import process_allgather

import hosts
from feedline.client import Loader
from transformer import compute_summed_loss, initialize_params

OPTIMIZER = optax.adamw(optax.warmup_constant_schedule(0, 3e-3, warmup_steps=10))


def initialize_model():
    """Returns the initial parameters and optimizer state, as one tree."""
    params = initialize_params()
    return {"params": params, "optimizer": OPTIMIZER.init(params)}


@jax.jit
def train_step(model, micro_batches):
    """Returns `model` after one update on all of `micro_batches`, and the mean loss."""

    def accumulate_gradients(totals, batch):
        result = jax.value_and_grad(compute_summed_loss, has_aux=True)(model["params"], batch)
        return optax.tree.add(totals, result), None

    # Micro-batches differ in their number of targets, so sum first and divide once.
    zeros = (0.0, 0), optax.tree.zeros_like(model["params"])
    stacked = jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *micro_batches)
    ((loss, target_count), gradients), _ = jax.lax.scan(accumulate_gradients, zeros, stacked)
    gradients = optax.tree.scale(1 / target_count, gradients)
    updates, optimizer_state = OPTIMIZER.update(gradients, model["optimizer"], model["params"])
    params = optax.apply_updates(model["params"], updates)
    return {"params": params, "optimizer": optimizer_state}, loss / target_count


def evaluate(params, loader):
    """Returns the mean loss of `params` per target, over one epoch of `loader`."""
    loader.reset()
    totals = [jax.device_get(jax.jit(compute_summed_loss)(params, batch)) for batch in loader]
    loss, target_count = np.sum(totals, axis=0)
    return loss / target_count


def hash_batches(micro_batches):
    """Returns a digest of `micro_batches` across all hosts. It is only used to compare runs."""
    gathered = process_allgather(micro_batches, tiled=True)
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *gathered)
    return hashlib.sha256(b"".join(map(bytes, jax.tree.leaves(joined)))).hexdigest()[:16]


def main(flags):
    batch_sharding, replicated = hosts.initialize_distributed()
    model = jax.jit(initialize_model, out_shardings=replicated)()
    options = {
        "workers": flags.workers,
        "batch_size": flags.micro_batch_size,
        "sharding": batch_sharding,
    }
    with (
        # These rows are so small that by default the whole run would be prefetched at once.
        Loader("text_train", prefetch_bytes=1 << 14, **options) as train_loader,
        Loader("text_eval", **options) as eval_loader,
        ocp.CheckpointManager(flags.checkpoints.absolute()) as checkpoint_manager,
    ):
        if restored_step := checkpoint_manager.latest_step() or 0:
            restore_args = ocp.args.Composite(
                model=ocp.args.StandardRestore(model), data=ocp.args.JsonRestore()
            )
            restored = checkpoint_manager.restore(restored_step, args=restore_args)
            model = restored.model
            train_loader.set_state(restored.data)
        train_loader.check_hosts_agree()

        for step in range(restored_step + 1, flags.steps + 1):
            micro_batches = [next(train_loader) for _ in range(flags.micro_batches)]
            model, loss = train_step(model, micro_batches)
            data, failovers = hash_batches(micro_batches), train_loader.stats().failovers
            hosts.log_metrics(step=step, loss=float(loss), data=data, workers_lost=failovers)
            if step % flags.every == 0 or step == flags.steps:
                save_args = ocp.args.Composite(
                    model=ocp.args.StandardSave(model),
                    data=ocp.args.JsonSave(train_loader.get_state()),
                )
                checkpoint_manager.save(step, args=save_args)
                hosts.log_metrics(step=step, eval_loss=evaluate(model["params"], eval_loader))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="+", default="localhost:7070")
    parser.add_argument("--checkpoints", type=Path, default="checkpoints")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--every", type=int, default=50, help="steps between evaluations and saves")
    parser.add_argument("--micro-batch-size", type=int, default=16)
    parser.add_argument("--micro-batches", type=int, default=2, help="how many make one step")
    main(parser.parse_args())
