"""The tokenizers that the cases use, each through its library's fastest call, on one thread."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import corpus
from benchmarks.case import DATA_DIRECTORY

Encoder = Callable[[list[str]], list[np.ndarray]]


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer file in a Hugging Face repository, and its end-of-sequence id."""

    repository: str
    filename: str
    eos: int

    @property
    def is_sentencepiece(self) -> bool:
        return self.filename.endswith(".model")

    def download(self) -> str:
        """Returns the local path of the tokenizer file, which is downloaded unless cached."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.repository, self.filename)
        if isinstance(cached, str):
            return cached
        return hf_hub_download(self.repository, self.filename)


class _LlamaLikeVocabulary(Vocabulary):
    """A SentencePiece BPE with Llama 2's size and settings, trained on a quarter of the corpus."""

    def download(self) -> str:
        return str(
            corpus.ensure_directory(DATA_DIRECTORY / self.repository, self._train_model)
            / self.filename
        )

    def _train_model(self, directory: Path) -> None:
        import sentencepiece

        documents = corpus.read_documents(
            corpus.list_text_files(corpus.fetch_debian_docs(DATA_DIRECTORY / "debian"))
        )
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for text in documents[::4] for line in text.splitlines()),
            model_prefix=(directory / self.filename).with_suffix(""),
            model_type="bpe",
            vocab_size=32000,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            minloglevel=2,
        )


T5 = Vocabulary("google-t5/t5-small", "spiece.model", eos=1)
GPT2 = Vocabulary("openai-community/gpt2", "tokenizer.json", eos=50256)
LLAMA = _LlamaLikeVocabulary("like-llama", "bpe.model", eos=2)
VOCABULARIES = {"t5": T5, "gpt2": GPT2, "llama": LLAMA}


@functools.cache
def load_encoder(vocabulary: Vocabulary) -> Encoder:
    """Returns a function that encodes documents with `vocabulary`: an id array each, no EOS."""
    if vocabulary.is_sentencepiece:
        import sentencepiece

        processor = sentencepiece.SentencePieceProcessor(vocabulary.download(), num_threads=1)
        return processor.encode_as_numpy

    import tokenizers

    tokenizers.set_max_threads(1)
    compiled = tokenizers.Tokenizer.from_file(vocabulary.download()).compile()
    return lambda texts: [np.from_dlpack(ids.ids_dlpack) for ids in compiled.encode_batch(texts)]
