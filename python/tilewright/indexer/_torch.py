"""The lightning indexer in vectorised PyTorch, for any device. It syncs to read the indices."""

from tilewright._runtime.backend import Launch
from tilewright.indexer import _torch_prolog, _torch_topk
from tilewright.indexer._calls import Prolog, TopK


def indexer_prolog(call: Prolog) -> Launch[Prolog]:
    return _torch_prolog.run


def indexer_topk(call: TopK) -> Launch[TopK]:
    return _torch_topk.run
