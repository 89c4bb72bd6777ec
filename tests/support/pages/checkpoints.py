import sys
from pathlib import Path

import jax.numpy as jnp
import orbax.checkpoint as ocp

from feedline.client import Loader

directory = Path("checkpoints").absolute()
model, steps, save_every = {"steps": jnp.zeros(())}, 4, 2

# An earlier run, so that the page restores as well as saves.
earlier_loader = Loader("train", workers=sys.argv[2], batch_size=256)
with earlier_loader, ocp.CheckpointManager(directory) as manager:
    earlier_loader.skip(2)
    save_args = (
        ocp.args.StandardSave({"steps": jnp.full((), 2.0)}),
        ocp.args.JsonSave(earlier_loader.get_state()),
    )
    manager.save(2, args=ocp.args.Composite(model=save_args[0], data=save_args[1]))


def train_step(model, batch):
    assert 2 <= model["steps"] < steps
    return {"steps": model["steps"] + batch["valid"].all()}
