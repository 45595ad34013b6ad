"""The lightning indexer of DeepSeek-V3.2 and GLM-5: its prolog, its scores and its selection."""
