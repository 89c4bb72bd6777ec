"""Trains a PyTorch model on the batches of tf_workers.py. It imports neither TensorFlow nor JAX."""

import argparse
import itertools
import json

import torch

from feedline.client import Loader


def to_tensors(batch):
    """Returns the arrays of `batch` as tensors that share their memory."""
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def main(flags):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.EmbeddingBag(256, 32, padding_idx=0), torch.nn.Linear(32, 2)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    # Under torch.distributed, add feed=(rank, world_size), and each rank gets its slice.
    options = {"workers": flags.workers, "batch_size": 64}

    with Loader("snippets", args={"split": "train"}, **options) as loader:
        for batch in map(to_tensors, itertools.islice(loader, flags.steps)):
            loss = torch.nn.functional.cross_entropy(model(batch["input_ids"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(json.dumps({"step": loader.step, "loss": loss.item()}))

    with Loader("snippets", args={"split": "eval"}, **options) as loader, torch.no_grad():
        is_correct = [
            (model(batch["input_ids"]).argmax(-1) == batch["label"])[batch["valid"]]
            for batch in map(to_tensors, loader)
        ]
    is_correct = torch.cat(is_correct)
    print(json.dumps({"texts": len(is_correct), "accuracy": is_correct.float().mean().item()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="+", default="localhost:7071")
    parser.add_argument("--steps", type=int, default=200)
    main(parser.parse_args())
