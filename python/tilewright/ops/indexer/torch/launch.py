"""The lightning indexer in vectorised PyTorch, for any device. It syncs to read the indices."""

from tilewright._runtime.backend import Launch
from tilewright.ops.indexer.calls import Prolog, TopK
from tilewright.ops.indexer.torch import prolog, topk


def indexer_prolog(call: Prolog) -> Launch[Prolog]:
    return prolog.run


def indexer_topk(call: TopK) -> Launch[TopK]:
    return topk.run
