"""A small decoder for packed rows."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


class Transformer(nn.Module):
    """Maps `tokens`, with their `positions` and `segments`, to next-token logits."""

    vocabulary_size: int = 1024
    max_length: int = 128
    width: int = 64
    layer_count: int = 2

    @nn.compact
    def __call__(self, tokens, positions, segments):
        # Documents that share a row must not attend to each other.
        mask = nn.make_attention_mask(segments, segments, jnp.equal)
        mask = nn.combine_masks(mask, nn.make_causal_mask(tokens))
        x = nn.Embed(self.vocabulary_size, self.width)(tokens)
        x += nn.Embed(self.max_length, self.width)(positions)
        for _ in range(self.layer_count):
            x += nn.MultiHeadAttention(num_heads=2)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary_size)(nn.LayerNorm()(x))


def initialize_params():
    """Returns the initial parameters of a `Transformer`, from a fixed seed."""
    row = jnp.zeros((1, 1), jnp.int32)
    return Transformer().init(jax.random.key(0), row, row, row)


def compute_summed_loss(params, batch):
    """Returns the summed loss of `params` on the unmasked targets of `batch`, and their count."""
    logits = Transformer().apply(
        params, batch["inputs"], batch["inputs_position"], batch["inputs_segmentation"]
    )
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    loss_mask = batch["targets_segmentation"] != 0  # False on padding, whether tokens or rows.
    return (losses * loss_mask).sum(), loss_mask.sum()
