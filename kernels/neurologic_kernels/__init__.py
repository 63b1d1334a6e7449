"""Tensor ops for constrained decoding. Each runs as a Triton kernel, as a native one or as its torch reference.

Every op takes ``backend``: "auto" (Triton for CUDA tensors, native for CPU tensors), "triton", "native" or "torch".
"""

from .attention import Context, forked_attention
from .backend import BackendError
from .embedding import soft_embedding
from .scan import Scan, vocab_scan
from .select import grouped_topk
from .trie import AT_END, NEVER, TokenText, Trie, TrieMatch, ban_mask, trie_match

__all__ = [
    "AT_END",
    "NEVER",
    "BackendError",
    "Context",
    "Scan",
    "TokenText",
    "Trie",
    "TrieMatch",
    "ban_mask",
    "forked_attention",
    "grouped_topk",
    "soft_embedding",
    "trie_match",
    "vocab_scan",
]
