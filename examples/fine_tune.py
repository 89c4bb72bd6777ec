"""Fine-tunes the model of language_model.py to write docstrings, in buckets of similar length."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import hosts
from feedline.client import Loader
from transformer import Transformer, initialize_params

OPTIMIZER = optax.adamw(1e-3)


def compute_mean_loss(params, batch):
    """Returns the mean loss of `params` on the answer tokens of `batch`, and their count."""
    inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
    loss_mask = batch["loss_mask"][:, 1:]  # False on prompts and on all padding.
    positions = jnp.arange(inputs.shape[1])
    logits = Transformer().apply(params, inputs, positions, jnp.ones_like(inputs))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses.mean(where=loss_mask), loss_mask.sum()


@jax.jit
def train_step(params, optimizer_state, batch):
    """Returns the updated `params` and `optimizer_state`, and the loss and count of `batch`."""
    compute_gradients = jax.value_and_grad(compute_mean_loss, has_aux=True)
    (loss, target_count), gradients = compute_gradients(params, batch)
    updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state, params)
    return optax.apply_updates(params, updates), optimizer_state, loss, target_count


def load_pretrained_params(directory, sharding):
    """Returns the parameters of the latest checkpoint in `directory`, with `sharding`."""
    template = {"params": jax.jit(initialize_params, out_shardings=sharding)()}
    restore_args = ocp.checkpoint_utils.construct_restore_args(template)
    model_args = ocp.args.PyTreeRestore(template, restore_args=restore_args, partial_restore=True)
    with ocp.CheckpointManager(directory.absolute()) as checkpoint_manager:
        restored = checkpoint_manager.restore(None, args=ocp.args.Composite(model=model_args))
    return restored.model["params"]


def main(flags):
    batch_sharding, replicated = hosts.initialize_distributed()
    params = load_pretrained_params(flags.checkpoints, replicated)
    optimizer_state = jax.jit(OPTIMIZER.init, out_shardings=replicated)(params)
    options = {
        "args": {"epochs": flags.epochs},
        "workers": flags.workers,
        "sharding": batch_sharding,
    }
    with Loader("docstrings", batch_size=None, **options) as loader:
        # Every shape is known in advance, so no step has to wait for the compiler.
        for spec in loader.element_spec:
            train_step.lower(params, optimizer_state, spec).compile()
        for batch in loader:
            params, optimizer_state, loss, target_count = train_step(params, optimizer_state, batch)
            shape = batch["tokens"].shape
            hosts.log_metrics(
                step=loader.step, shape=shape, targets=int(target_count), loss=float(loss)
            )
        hosts.log_metrics(dropped=loader.stats().dropped)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="+", default="localhost:7070")
    parser.add_argument("--checkpoints", type=Path, default="checkpoints")
    parser.add_argument("--epochs", type=int, default=3)
    main(parser.parse_args())
