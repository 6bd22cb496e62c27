"""Versions of a model that differ as training steps do, and folders of them."""

import numpy as np

import dask_weights as dw
from dask_weights.transfer.patches import parts


def stepped(tensors, seed, share=0.01):
    """A copy in which that share of the elements, and at least one of each tensor, has another low bit."""
    random, changed = np.random.default_rng(seed), {}
    for name, tensor in tensors.items():
        changed[name] = tensor.copy()
        if tensor.size:
            positions = random.choice(tensor.size, max(1, int(tensor.size * share)), replace=False)
            low = changed[name].reshape(-1).view(np.uint8).reshape(tensor.size, -1)[:, 0]
            low[positions] ^= 1 if tensor.dtype == bool else 1 + seed % 7
    return changed


def publish(folder, tensors, steps, **options):
    """`v0` is a plain store, and each later one holds patches of the one before. Gives their tensors."""
    versions = [tensors]
    dw.convert(tensors, folder / "v0", **options)
    for step in range(1, steps + 1):
        versions.append(stepped(versions[-1], step))
        dw.convert(versions[-1], folder / f"v{step}", base=folder / f"v{step - 1}")
    return versions


def forget_parts():
    """Make this process one that has never verified a part of a chunk."""
    parts._parts.clear()


def packs(store):
    """The files that hold a patch store's patches."""
    return sorted((store / "dask-weights.patches").glob("*"))


def patch_bytes(*stores):
    return sum(path.stat().st_size for store in stores for path in packs(store))
