"""The operator that encodes text as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from feedline.backends.tokenization import tokenizer
from feedline.core.interfaces import BlockContext, Operator, Requirements, Scope
from feedline.core.table import Column, RowError, Table, format_value
from feedline.operators.lineage import Lineage, SequenceOperator
from feedline.operators.loss_masks import LOSS_MASK, get_qualified_name
from feedline.protocol.columns import Array, Ragged, compute_offsets, expand_ranges
from feedline.protocol.errors import PipelineError
from feedline.storage import object_store


@dataclass(frozen=True)
class Tokenize(SequenceOperator):
    """Encodes the text in field `key` into field `into`. With `completion`, adds a loss mask."""

    name = "tokenize"
    stored_names = ("key", "into", "before", "after", "completion")
    key: str
    into: str
    # The fingerprint has the tokenizer's contents instead of its path.
    path: str = field(compare=False)
    bos: bool | int = field(compare=False)
    eos: bool | int = field(compare=False)
    special_tokens: bool = field(compare=False)
    model: tokenizer.Tokenizer | None = field(default=None, compare=False)
    # Set by `open`: the ids before and after each text, including those that the library adds.
    prefix_ids: tuple[int, ...] = ()
    suffix_ids: tuple[int, ...] = ()
    completion: str | None = None  # A field whose text follows that of `key`.
    # The first later operator whose order depends on this has it in its fingerprint.
    separately: bool = field(default=False, compare=False)

    def open(self) -> Self:
        model, read_sibling_file = tokenizer.load_tokenizer(self.path)
        prefix_ids, suffix_ids = model.find_added_ids() if self.special_tokens else ([], [])

        def resolve_id(role: tokenizer.Role, argument: bool | int) -> int:
            token_id = (
                model.find_special_id(role, read_sibling_file) if argument is True else argument
            )
            if token_id is None:
                raise PipelineError(
                    f"Tokenizer {object_store.redact_url(self.path)!r} does not say which token "
                    f"is its {role.upper()}. Give the id itself, as in {role}=1."
                )
            return token_id

        if self.bos is not False and [bos_id := resolve_id("bos", self.bos)] != prefix_ids[:1]:
            prefix_ids.insert(0, bos_id)
        if self.eos is not False and [eos_id := resolve_id("eos", self.eos)] != suffix_ids[-1:]:
            suffix_ids.append(eos_id)
        return replace(
            self, model=model, prefix_ids=tuple(prefix_ids), suffix_ids=tuple(suffix_ids)
        )

    @property
    def _text_keys(self) -> list[str]:
        return [self.key] if self.completion is None else [self.key, self.completion]

    @property
    def is_joint(self) -> bool:
        """Whether a prompt and its completion are tokenized as one text."""
        return self.completion is not None and not self.separately

    @property
    def cache_revision(self) -> int:
        return super().cache_revision + 2 * self.is_joint

    def get_fingerprint_suffix(self, downstream: Sequence[Operator]) -> str:
        # A user's filter may depend on the token counts.
        has_filter = any(
            operator.list_functions() and operator.scope > Scope.ONE_TO_ONE
            for operator in downstream
        )
        return "+joint" if self.is_joint and has_filter else ""

    def find_eos_id(self) -> int | None:
        """Returns the id that ends each text, or else the tokenizer's EOS, if it has one."""
        if self.eos is not False:
            return self.suffix_ids[-1]
        model, read_sibling_file = tokenizer.load_tokenizer(self.path)
        return model.find_special_id("eos", read_sibling_file)

    def _choose_mask_name(self, lineage: Lineage) -> str:
        other_names = [name for key, name in lineage.mask_names.items() if key != self.into]
        is_taken = LOSS_MASK in other_names or (
            LOSS_MASK in lineage.selected_names and LOSS_MASK not in lineage.mask_names.values()
        )
        return get_qualified_name(self.into) if is_taken else LOSS_MASK

    def update_lineage(self, lineage: Lineage) -> None:
        lineage.tokenizers[self.into] = (self,)
        if self.completion is None:
            lineage.mask_names.pop(self.into, None)
            lineage.masked_keys.discard(self.into)
        else:
            lineage.mask_names[self.into] = self._choose_mask_name(lineage)
            lineage.masked_keys.add(self.into)
            lineage.has_joint_completion |= self.is_joint

    def apply(self, table: Table, context: BlockContext) -> Table:
        fields = table.get_fields(*self._text_keys)
        texts = _read_texts(fields, self.key)
        if self.completion is None:
            fields[self.into] = self._encode_texts(
                texts, self.key, self.prefix_ids, self.suffix_ids
            )
            return table.with_data(fields)
        prompts = self._encode_texts(texts, self.key, self.prefix_ids, ())
        completions = _read_texts(fields, self.completion)
        if self.separately:
            completion_tokens = self._encode_texts(
                completions, self.completion, (), self.suffix_ids
            )
            mask = _build_mask(prompts.lengths, completion_tokens.lengths)
            values = np.empty(len(mask), np.int32)
            values[~mask], values[mask] = prompts.values, completion_tokens.values
            tokens = Ragged(prompts.offsets + completion_tokens.offsets, values)
        else:
            texts = list(map(str.__add__, texts, completions, strict=True))
            tokens = self._encode_texts(texts, self.completion, self.prefix_ids, self.suffix_ids)
            assert self.model is not None
            counts = _count_prompt_tokens(self.model, prompts, tokens, len(self.suffix_ids))
            mask = _build_mask(counts, tokens.lengths - counts)
        name = self._choose_mask_name(self.lineage)
        if name in fields and name != self.lineage.mask_names.get(self.into):
            name = get_qualified_name(self.into)
            if name in fields:
                raise RowError(0, f"rows already have a field {name!r}. Rename it with rekey")
        return table.with_data({**fields, self.into: tokens, name: Ragged(tokens.offsets, mask)})

    def _encode_texts(
        self, texts: list[str], name: str, prefix_ids: tuple[int, ...], suffix_ids: tuple[int, ...]
    ) -> Ragged:
        assert self.model is not None
        try:
            return self.model.encode_column(texts, prefix_ids, suffix_ids)
        except ValueError, TypeError, RuntimeError:
            # Invalid Unicode is the usual cause, and the libraries do not report the row.
            for row, value in enumerate(texts):
                _decode_text(value.encode(errors="surrogatepass"), row, name)
            raise

    def get_requirements(self, downstream: Requirements) -> Requirements:
        if downstream.fields is None:
            return downstream
        outputs = {self.into}
        if self.completion is not None:
            outputs |= {self._choose_mask_name(self.lineage), get_qualified_name(self.into)}
        fields, optional = (
            downstream.fields - outputs | {*self._text_keys},
            downstream.optional_fields - outputs,
        )
        return replace(downstream, fields=fields, optional_fields=optional)

    def get_arguments(self) -> dict[str, Any]:
        return {
            **super().get_arguments(),
            "tokenizer": self.model.digest if self.model else self.path,
        }

    def describe(self) -> str:
        return (
            f"{self.name}({self.key!r}, {object_store.redact_url(self.path)!r}, into={self.into!r})"
        )

    def list_libraries(self) -> list[str]:
        return [self.model.library] if self.model else []


def _build_mask(prompt_lengths: Array, completion_lengths: Array) -> Array:
    runs = np.stack([prompt_lengths, completion_lengths], axis=1).ravel()
    return np.repeat(np.tile([False, True], len(prompt_lengths)), runs)


def _count_prompt_tokens(
    model: tokenizer.Tokenizer, prompts: Ragged, tokens: Ragged, suffix_length: int
) -> Array:
    """Returns how many leading ids of each row of `tokens` lie wholly within its prompt.

    `prompts` holds the ids of the prompts alone. The last `suffix_length` ids of each row of
    `tokens` are special. The `tokenizers` library gives no character offsets to use instead.
    """
    limits = tokens.lengths - suffix_length
    counts = np.minimum(prompts.lengths, limits)
    offsets = compute_offsets(counts)
    prompt_ids, joint_ids = (
        column.values[expand_ranges(column.offsets[:-1], counts)] for column in (prompts, tokens)
    )
    differences = np.append(np.flatnonzero(prompt_ids != joint_ids), offsets[-1])
    counts = np.minimum(counts, differences[differences.searchsorted(offsets[:-1])] - offsets[:-1])
    # The completion can change how the end of the prompt is split: "\n\n" may become "\n", "\n".
    decode = lru_cache(maxsize=None)(lambda ids: model.decode(list(ids)))
    for row in np.flatnonzero(counts < prompts.lengths).tolist():
        start, count = int(tokens.offsets[row]), int(counts[row])
        context = max(count - 1, 0)  # Decoders strip the first token's leading space.
        ids = prompts.values[prompts.offsets[row] + context : prompts.offsets[row + 1]]
        remainder = decode(tuple(ids.tolist()))
        for stop in range(count + 1, int(limits[row]) + 1):
            text = decode(tuple(tokens.values[start + context : start + stop].tolist()))
            if remainder.startswith(text):
                counts[row] = stop
            # An incomplete UTF-8 sequence decodes to replacement characters.
            if text == remainder or not remainder.startswith(text.rstrip("\ufffd")):
                break
    return counts


def _read_texts(fields: dict[str, Column], name: str) -> list[str]:
    texts = fields[name]
    if not isinstance(texts, list):
        raise RowError(0, f"field {name!r} does not hold text")
    if {*map(type, texts)} != {str}:
        return [_decode_text(value, row, name) for row, value in enumerate(texts)]
    return texts


def _decode_text(value: Any, row: int, name: str) -> str:
    if isinstance(value, str):
        return str(value)
    if not isinstance(value, bytes):
        raise RowError(
            row,
            f"field {name!r} is {format_value(value)}, not text. Drop such rows first, with filter",
        )
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise RowError(row, f"field {name!r} is not valid Unicode: {error}") from None
