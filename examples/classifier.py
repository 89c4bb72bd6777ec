"""Trains an image classifier, and evaluates it on each image once, on any number of hosts."""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.experimental.multihost_utils import process_allgather

import hosts
from feedline.client import Loader

OPTIMIZER = optax.adam(3e-3)


class Network(nn.Module):
    """A small convolutional network that maps uint8 images to the logits of ten classes."""

    @nn.compact
    def __call__(self, images):
        x = images / 127.5 - 1  # Sent as uint8, a quarter of the size of float32.
        for features in (16, 32):
            x = nn.relu(nn.Conv(features, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def initialize_model():
    """Returns the initial parameters and optimizer state."""
    params = Network().init(jax.random.key(0), jnp.zeros((1, 16, 16, 3)))
    return params, OPTIMIZER.init(params)


@jax.jit
def train_step(params, optimizer_state, batch):
    """Returns `params` and `optimizer_state` after one update on `batch`, and the loss."""

    def compute_mean_loss(params):
        logits = Network().apply(params, batch["image"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        # Any batch has padding rows if the number of devices does not divide its size.
        return losses.mean(where=batch["valid"])

    loss, gradients = jax.value_and_grad(compute_mean_loss)(params)
    updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state, loss


@jax.jit
def is_correct(params, batch):
    """Returns, for each row of `batch`, whether the model with `params` predicts its label."""
    return Network().apply(params, batch["image"]).argmax(-1) == batch["label"]


def evaluate(params, loader):
    """Returns the indices in `loader` that `params` classifies correctly, and incorrectly."""
    correct, incorrect = [], []
    for batch in loader:  # It ends on the same step on every host.
        columns = batch["index"], batch["valid"], is_correct(params, batch)
        index, valid, matches = process_allgather(columns, tiled=True)
        correct += index[valid & matches].tolist()
        incorrect += index[valid & ~matches].tolist()
    return correct, incorrect


def main(flags):
    batch_sharding, replicated = hosts.initialize_distributed()
    params, optimizer_state = jax.jit(initialize_model, out_shardings=replicated)()
    options = {"workers": flags.workers, "batch_size": 64, "sharding": batch_sharding}
    with Loader("digits_train", args={"epochs": flags.epochs}, **options) as loader:
        for batch in loader:
            params, optimizer_state, loss = train_step(params, optimizer_state, batch)
            hosts.log_metrics(step=loader.step, loss=float(loss))
    with Loader("digits_eval", **options) as loader:
        correct, incorrect = evaluate(params, loader)
    hosts.log_metrics(right=correct, wrong=incorrect)
    image_count = len(correct) + len(incorrect)
    hosts.log_metrics(images=image_count, accuracy=len(correct) / image_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="+", default="localhost:7070")
    parser.add_argument("--epochs", type=int, default=10)
    main(parser.parse_args())
