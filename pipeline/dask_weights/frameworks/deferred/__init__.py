"""Torch tensors without values, which show what parts of a checkpoint an engine's own code takes."""
