"""The commands of `python -m tilewright`. Each returns its exit status."""
