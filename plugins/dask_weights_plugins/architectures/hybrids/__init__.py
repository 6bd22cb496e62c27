"""Decoders that mix tokens by a recurrence or a convolution, in some or all layers."""
