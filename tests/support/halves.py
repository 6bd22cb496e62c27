"""What `tp=2` must give for the small Llama, worked out without the planner."""

import numpy as np


def half_of(tensors, rank):
    def half(name, array):
        if array.ndim == 1:
            return array
        return np.split(array, 2, axis=int("o_proj" in name or "down_proj" in name))[rank]

    return {name: half(name, array) for name, array in tensors.items()}
