"""The lightning indexer on Hopper."""

from tilewright.ops.indexer.cuda.prolog import indexer_prolog, pack
from tilewright.ops.indexer.cuda.topk import indexer_topk

__all__ = ["indexer_prolog", "indexer_topk", "pack"]
