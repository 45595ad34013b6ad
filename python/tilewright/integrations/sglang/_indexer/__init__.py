"""The indexer that selects keys for the sparse attention of DeepSeek-V3.2 and GLM-5."""
