"""DeepSeek's lightning indexer: the int8 prolog, and the top-k that reads its cache."""
