"""A faster encoder for SentencePiece unigram and BPE models, with exactly the library's ids.

`AdaptiveEncoder` is the only entry point. It imports Numba only after a job has proved large.
"""

from feedline.backends.tokenization.sentencepiece.adaptive_encoder import AdaptiveEncoder

__all__ = ["AdaptiveEncoder"]
