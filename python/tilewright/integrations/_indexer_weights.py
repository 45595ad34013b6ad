"""An indexer's weights as vLLM and SGLang both hold them, for our prolog to read in place."""

from typing import Any

import torch
from torch import Tensor

from tilewright import IndexerWeights


@torch.no_grad()
def read_in_place(indexer: Any, wq_b_scales: Tensor, backend: str) -> IndexerWeights:
    """The result follows their reloading. The norm's weight and bias move into one tensor."""
    norm, of_x = indexer.k_norm, indexer.wk_weights_proj.weight
    norm.weight.data, norm.bias.data = torch.stack([norm.weight.data, norm.bias.data])
    of_keys, of_heads = of_x.tensor_split([indexer.head_dim])
    return IndexerWeights.pack(
        *(indexer.wq_b.weight.T, wq_b_scales.T, of_keys.T, of_heads.T),
        *(norm.weight, norm.bias, None, None),
        copy=False,
        backend=backend,
    )
