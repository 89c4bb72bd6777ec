"""The methods of Pipeline that work on text and token sequences."""

import os
from collections.abc import Iterable, Mapping
from typing import Literal, Self

from feedline.common.validation import (
    validate_choice,
    validate_field_name,
    validate_field_names,
    validate_integer,
    validate_number,
    validate_optional_count,
)
from feedline.core.interfaces import Operator
from feedline.operators import pack, sequences, targets, tokenize
from feedline.operators.length_policy import LENGTH_POLICIES, LengthPolicy
from feedline.operators.pack_documents import PackDocuments


class TextMethods:
    """A base of Pipeline, whose docstring describes the results and errors of these methods."""

    def _append_operator(self, operator: Operator) -> Self:
        raise NotImplementedError

    def tokenize(
        self,
        key: str,
        tokenizer: str | os.PathLike[str],
        *,
        into: str | None = None,
        bos: bool | int = False,
        eos: bool | int = False,
        special_tokens: bool = True,
        completion: str | None = None,
        separately: bool = False,
    ) -> Self:
        """Encodes the text in a field as int32 token ids, which are exactly the library's own.

        Args:
            key: The field that holds the text, or the prompt if there is a `completion`.
            tokenizer: A SentencePiece model, a tokenizer.json or a directory that holds one, as a
                path or URL, or a name on the Hugging Face hub.
            into: The field that gets the ids. By default they replace the text.
            bos: Whether each text must start with the BOS token, once. An integer is that token's
                id.
            eos: The same for the EOS token at the end.
            special_tokens: Whether the tokenizer adds the special tokens that it is configured to
                add.
            completion: The field whose text follows the prompt. Rows then get a `loss_mask`, which
                is False on the tokens that lie wholly within the prompt. If rows already have a
                `loss_mask`, the new one is named `{into}_loss_mask`.
            separately: Whether to encode the prompt and the completion apart, instead of as one
                text.
        """
        for name, value in (("bos", bos), ("eos", eos)):
            if not isinstance(value, bool):
                validate_integer(f"{name}, if not True or False,", value, 0)
        for name, field in (("key", key), ("into", into or ""), ("completion", completion or "")):
            validate_field_name(name, field)
        if not isinstance(tokenizer, str | os.PathLike):
            raise TypeError(
                f"tokenizer must be a path or a hub name, not a {type(tokenizer).__name__}. "
                "Save it to a file, or call it in a map."
            )
        if separately and completion is None:
            raise ValueError(
                "separately=True needs completion=, the field that follows the prompt."
            )
        path = os.fspath(tokenizer)
        operator = tokenize.Tokenize(
            key,
            into or key,
            path,
            bos,
            eos,
            special_tokens,
            completion=completion,
            separately=bool(separately),
        )
        return self._append_operator(operator)

    def pack(
        self,
        key: str | Iterable[str],
        length: int | Mapping[str, int],
        *,
        split: bool = True,
        in_order: bool = False,
        max_segments: int | None = None,
        too_long: LengthPolicy = "error",
        companions: str | Iterable[str] = (),
        pad_id: int = 0,
    ) -> Self:
        """Fills rows of tokens: `key`, `key_segmentation` and `key_position`, all int32.

        Loss masks and `companions` are packed alongside and padded with 0. Other fields are
        dropped.

        Args:
            key: The field that holds the tokens. With `split=False` there may be several, which are
                packed in order, so that a document has the same row and segment under all of them.
            length: The number of tokens in a row, or that number for each key.
            split: Whether a document is split where a row is full, each part being its own segment.
                Otherwise documents stay whole, and the next three arguments apply.
            in_order: Whether documents go into the one open row, instead of the row that fits best.
            max_segments: The maximum number of documents in a row.
            too_long: What happens to a longer sequence: an "error", or a counted "drop" or
                "truncate". Truncation keeps the special tokens that `tokenize` appended.
            companions: Other fields that have a value for each token.
            pad_id: The token that fills the end of a row.
        """
        keys, companions = (
            validate_field_names("key", key),
            validate_field_names("companions", companions),
        )
        length_by_key = length if isinstance(length, Mapping) else dict.fromkeys(keys, length)
        if not keys or set(length_by_key) != set(keys) or set(keys) & set(companions):
            raise ValueError(
                f"pack needs one length for each of the keys {list(keys)}, and companions that are "
                f"not keys, but has the length {length} and the companions {list(companions)}."
            )
        lengths = tuple((name, validate_integer("length", length_by_key[name], 1)) for name in keys)
        pad_id, segment_limit = (
            validate_integer("pad_id", pad_id),
            validate_optional_count("max_segments", max_segments),
        )
        if not -(1 << 31) <= pad_id < 1 << 31:
            raise ValueError(f"pad_id is {pad_id}, which int32 tokens cannot hold.")
        validate_choice("too_long", too_long, LENGTH_POLICIES)
        if not split:
            in_order = bool(in_order) or len(keys) > 1
            return self._append_operator(
                PackDocuments(lengths, in_order, too_long, segment_limit, pad_id, companions)
            )
        if len(keys) > 1 or in_order or segment_limit or too_long != "error":
            raise ValueError("Several keys, in_order, max_segments and too_long need split=False.")
        return self._append_operator(pack.Pack(*lengths[0], pad_id, companions))

    def next_token(self, key: str, *, loss_mask: str | Literal[False] | None = None) -> Self:
        """Turns packed tokens into `inputs` and `targets`, with `_segmentation` and `_position`.

        A segment's last token has no target, so `targets_segmentation` is 0 there. It is also 0
        where the loss mask is 0 for the target. A mask of floats also gives `targets_weights`.

        Args:
            key: The packed field.
            loss_mask: The field that holds the mask, or False to apply none. By default it is the
                mask of `key`, and reading raises PipelineError if `tokenize` made one that was
                dropped.
        """
        return self._append_operator(
            targets.NextToken(validate_field_name("key", key), *_resolve_mask(loss_mask))
        )

    def mlperf_targets(
        self,
        key: str,
        *,
        eos_id: int | None = None,
        loss_mask: str | Literal[False] | None = None,
    ) -> Self:
        """Like `next_token`, but by MLPerf's rule, for losses that are comparable with its own.

        Targets run across segments. Both segmentations are 0 where the target is EOS or padding.

        Args:
            key: The packed field.
            eos_id: The last target of each row. By default it is the EOS of the tokenizer that made
                `key`, which must have one, and 1 for pre-tokenized data.
            loss_mask: As for `next_token`.
        """
        validate_field_name("key", key)
        eos_id = None if eos_id is None else validate_integer("eos_id", eos_id, 0)
        return self._append_operator(targets.MlperfTargets(key, *_resolve_mask(loss_mask), eos_id))

    def concat_documents(self, key: str, count: int, *, per_block: bool = False) -> Self:
        """Joins the sequences of consecutive rows, and their loss masks. Drops other fields.

        Args:
            key: The field that holds the sequences.
            count: The number of rows that become one.
            per_block: Whether each block may end with a shorter run of rows.
        """
        count = validate_integer("count", count, 1)
        return self._append_operator(
            sequences.ConcatDocuments(per_block, validate_field_name("key", key), count)
        )

    def split(self, key: str, length: int) -> Self:
        """Splits each sequence in field `key` into rows of `length` items, and a remainder.

        Its loss mask is split with it. Other fields are dropped.
        """
        validate_field_name("key", key)
        return self._append_operator(sequences.Split(key, validate_integer("length", length, 1)))

    def pad(
        self, key: str, length: int, *, pad_id: float = 0, too_long: LengthPolicy = "error"
    ) -> Self:
        """Pads each sequence and its loss mask, and adds its original length as `key_length`.

        Args:
            key: The field that holds the sequences.
            length: The length after padding.
            pad_id: The value to pad with. The mask is padded with 0.
            too_long: What happens to a longer sequence: an "error", or a counted "drop" or
                "truncate". Truncation keeps the special tokens that `tokenize` appended.
        """
        validate_choice("too_long", too_long, LENGTH_POLICIES)
        validate_field_name("key", key)
        validate_number("pad_id", pad_id)
        return self._append_operator(
            sequences.Pad(key, validate_integer("length", length, 1), pad_id, too_long)
        )


def _resolve_mask(loss_mask: str | Literal[False] | None) -> tuple[str | None, bool]:
    """Returns the name of the mask, if one is given, and whether to apply a mask at all."""
    if loss_mask is None or loss_mask is False:
        return None, loss_mask is None
    return validate_field_name("loss_mask, if not False,", loss_mask), True
