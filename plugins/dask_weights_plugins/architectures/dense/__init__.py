"""Decoders with attention and one MLP in each layer."""
