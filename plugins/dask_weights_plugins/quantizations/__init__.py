"""Quantisation schemes: how packed weights and their scales follow a cut."""
