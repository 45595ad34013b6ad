"""The sizes and the options of a model that a real vLLM soon starts on a GPU."""

SIZES = {"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 4096}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
OPTIONS = {
    "skip_tokenizer_init": True,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.02,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 1000,
    "cudagraph_capture_sizes": [1, 32, 1000],  # vLLM's kernels for blocks are compiled for each
}
