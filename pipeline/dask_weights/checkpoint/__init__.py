"""Checkpoints of every format as one chunk index."""
