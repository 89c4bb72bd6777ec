"""One interface for SentencePiece and Hugging Face tokenizers, with each library's own ids."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Literal

import numpy as np

from feedline.backends.tokenization.sentencepiece import AdaptiveEncoder
from feedline.backends.tokenization.tokenizer_files import ReadFile, find_tokenizer
from feedline.common.hashing import digest_bytes
from feedline.protocol.columns import Array, Ragged
from feedline.protocol.errors import PipelineError
from feedline.storage import object_store

Role = Literal["bos", "eos"]

# Few enough that the library's results are still in the CPU's cache when they are concatenated.
_TEXTS_PER_CALL = 64
_CONVENTIONAL_TOKENS = {
    "bos": ("<s>", "<bos>", "<|begin_of_text|>"),
    "eos": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
}


@dataclass(frozen=True)
class Tokenizer(ABC):
    """A tokenizer that holds its file's `content`, so that every compute process runs the same."""

    library: ClassVar[str]  # The name of the distribution that implements it.
    content: bytes = field(repr=False)

    @property
    def digest(self) -> str:
        """The digest of the file's content."""
        return digest_bytes(self.content)

    def __getstate__(self) -> dict[str, Any]:
        return {"content": self.content}  # Without the loaded model.

    @abstractmethod
    def encode(self, texts: list[str], special_tokens: bool) -> list[Array]:
        """Returns the ids of each of `texts`, with the library's special ids if `special_tokens`.

        Raises:
            ValueError, TypeError or RuntimeError: The library rejects a text.
        """

    def encode_column(
        self, texts: list[str], before: Sequence[int] = (), after: Sequence[int] = ()
    ) -> Ragged:
        """Returns the int32 ids of each of `texts`, between the ids `before` and `after`.

        It adds no other special ids, and raises what `encode` raises.
        """
        parts = []
        for start in range(0, len(texts) or 1, _TEXTS_PER_CALL):
            rows = self.encode(texts[start : start + _TEXTS_PER_CALL], special_tokens=False)
            parts.append(_add_special_ids(rows, before, after))
        return Ragged.concatenate(parts)

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """Returns the text of `ids`."""

    @abstractmethod
    def find_special_id(self, role: Role, read_sibling: ReadFile) -> int | None:
        """Returns the id of a special token, or None if the tokenizer's files do not name one.

        Args:
            role: "bos" or "eos".
            read_sibling: Reads a file from the tokenizer's directory.

        Raises:
            PipelineError: A configuration file cannot be read, or is not a JSON object.
        """

    def find_added_ids(self) -> tuple[list[int], list[int]]:
        """Returns the special ids that the library itself adds before and after a text."""
        text_ids, all_ids = (self.encode(["a"], special)[0].tolist() for special in (False, True))
        count = len(text_ids)
        start = next(
            index for index in range(len(all_ids) + 1) if all_ids[index:][:count] == text_ids
        )
        return all_ids[:start], all_ids[start + count :]


def _add_special_ids(rows: list[Array], before: Sequence[int], after: Sequence[int]) -> Ragged:
    prefix, suffix = ([np.array(ids, np.int32)] if ids else [] for ids in (before, after))
    parts = Ragged.from_rows([part for row in rows for part in (*prefix, row, *suffix)], np.int32)
    return Ragged(parts.offsets[:: len(prefix) + 1 + len(suffix)], parts.values)


class _SentencePiece(Tokenizer):
    library = "sentencepiece"

    @cached_property
    def model(self) -> Any:
        return _load_sentencepiece(self.content)[0]

    @cached_property
    def adaptive_encoder(self) -> AdaptiveEncoder:
        return _load_sentencepiece(self.content)[1]

    def encode(self, texts: list[str], special_tokens: bool) -> list[Array]:
        return self.model.encode_as_numpy(texts)

    def encode_column(
        self, texts: list[str], before: Sequence[int] = (), after: Sequence[int] = ()
    ) -> Ragged:
        if (ids := self.adaptive_encoder.encode(texts, before, after)) is None:
            return super().encode_column(texts, before, after)
        return ids

    def decode(self, ids: list[int]) -> str:
        return self.model.decode(ids)

    def find_special_id(self, role: Role, read_sibling: ReadFile) -> int | None:
        if (token := _find_configured_token(role, read_sibling)) is not None:
            token_id = self.model.piece_to_id(token)
            if self.model.id_to_piece(token_id) == token:
                return token_id
            # Tokens that were added after training are not pieces of the model.
            config = _read_config(read_sibling, "tokenizer_config.json")
            entries = (config.get("added_tokens_decoder") or {}).items()
            ids = (int(key) for key, entry in entries if entry.get("content") == token)
            return next(ids, None) or _read_config(read_sibling, "added_tokens.json").get(token)
        token_id = self.model.bos_id() if role == "bos" else self.model.eos_id()
        return token_id if token_id >= 0 else _find_configured_id(role, read_sibling)


@lru_cache(maxsize=4)
def _load_sentencepiece(content: bytes) -> tuple[Any, AdaptiveEncoder]:
    """Cached, so that pipelines with one model share its memory and its count of encoded text."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=content, num_threads=1)
    return model, AdaptiveEncoder(content, model)


class _HuggingFace(Tokenizer):
    library = "tokenizers"

    @cached_property
    def model(self) -> Any:
        import tokenizers

        # A compute process has one core, and the library would start a thread for each.
        if os.environ.get("RAYON_NUM_THREADS") == "1":
            tokenizers.set_max_threads(1)
        tokenizer = tokenizers.Tokenizer.from_str(self.content.decode("utf-8-sig"))
        # Files often carry the settings of their last use, which would truncate documents silently.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()

    def encode(self, texts: list[str], special_tokens: bool) -> list[Array]:
        encodings = self.model.encode_batch(texts, add_special_tokens=special_tokens)
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        return self.model.decode(ids, skip_special_tokens=False)

    def find_special_id(self, role: Role, read_sibling: ReadFile) -> int | None:
        if (token := _find_configured_token(role, read_sibling)) is not None:
            return self.model.token_to_id(token)
        if (token_id := _find_configured_id(role, read_sibling)) is not None:
            return token_id
        candidates = [
            added_id
            for added_id, added_token in self.model.added_tokens.items()
            if added_token.content in _CONVENTIONAL_TOKENS[role]
        ]
        return candidates[0] if len(candidates) == 1 else None


def _read_config(read_sibling: ReadFile, file_name: str) -> dict[str, Any]:
    try:
        config = json.loads(read_sibling(file_name) or "{}")
    except ValueError as error:
        raise PipelineError(f"The {file_name} beside the tokenizer is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise PipelineError(f"The {file_name} beside the tokenizer is not a JSON object.")
    return config


def _find_configured_token(role: Role, read_sibling: ReadFile) -> str | None:
    for file_name in ("tokenizer_config.json", "special_tokens_map.json"):
        if token := _read_config(read_sibling, file_name).get(f"{role}_token"):
            return token["content"] if isinstance(token, dict) else token
    return None


def _find_configured_id(role: Role, read_sibling: ReadFile) -> int | None:
    token_id = _read_config(read_sibling, "config.json").get(f"{role}_token_id")
    if isinstance(token_id, list) and len(token_id) == 1:
        (token_id,) = token_id
    return token_id if isinstance(token_id, int) else None


def load_tokenizer(name: str) -> tuple[Tokenizer, ReadFile]:
    """Returns the tokenizer at the path, URL or hub name `name`, and a reader of its directory.

    Raises:
        PipelineError: The tokenizer does not exist, or its file is invalid.
    """
    file_name, content, read_sibling = find_tokenizer(name)
    tokenizer = (_HuggingFace if file_name.lower().endswith(".json") else _SentencePiece)(content)
    try:
        tokenizer.encode(["a"], True)
    except (ValueError, RuntimeError, OSError) as error:
        raise PipelineError(
            f"Tokenizer {object_store.redact_url(name)!r} is neither a SentencePiece model nor a "
            f"Hugging Face tokenizer named *.json: {error}"
        ) from error
    return tokenizer, read_sibling
