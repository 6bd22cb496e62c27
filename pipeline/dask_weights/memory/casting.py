"""Copying between host arrays, with the casts that torch would make."""

from __future__ import annotations

import numpy as np

_INTEGERS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def copy_values(target: np.ndarray, values: np.ndarray) -> None:
    """Fill `target` from `values`, which has its shape."""
    if target.dtype == values.dtype:
        # NumPy moves whole rows only of the types that it knows; bfloat16 goes element by element.
        plain = _INTEGERS.get(values.itemsize, values.dtype)
        np.copyto(target.view(plain), values.view(plain))
        return
    with np.errstate(all="ignore"):
        if values.dtype.kind == "f" and values.itemsize == 8 and target.itemsize == 2:
            values = values.astype(np.float32)  # torch rounds twice
        np.copyto(target, values, casting="unsafe")
