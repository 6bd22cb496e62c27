"""Quantised weights: the schemes that plugins describe, and the tensors that go with a packed weight."""
