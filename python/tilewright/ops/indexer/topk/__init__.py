"""The top-k, which scores the indexer's cache and selects each query's best keys."""
