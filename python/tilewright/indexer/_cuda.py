"""The lightning indexer on Hopper."""

from tilewright.indexer._cuda_prolog import indexer_prolog, pack
from tilewright.indexer._cuda_topk import indexer_topk

__all__ = ["indexer_prolog", "indexer_topk", "pack"]
