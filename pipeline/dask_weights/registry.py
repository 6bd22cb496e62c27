"""The public home of `registered`, with which an author tries a plugin without installing it."""

from dask_weights.plugins import registered

__all__ = ["registered"]
