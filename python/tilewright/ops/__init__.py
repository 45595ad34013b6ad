"""One package for each family of ops, with a folder or a module for each back end."""
