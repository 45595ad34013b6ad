"""The lightning indexer in vectorised PyTorch, for any device. It syncs to read the indices."""
