"""Finds where in a model the penalties act. `search` is the entry point."""
