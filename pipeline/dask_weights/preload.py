"""For `dask worker --preload dask_weights.preload`, to keep Dask's profiler on under Python 3.11.

It is a way round a deadlock (CPython's gh-106883) that the profiler and our readers meet. Nothing in the
package imports it, as it patches the interpreter: that is for a process's owner to choose.

`sys._current_frames` holds the lock on the list of threads while it makes objects. If that starts a garbage
collection, another thread may take the GIL, start a thread, and wait for that lock for ever.
"""

from __future__ import annotations

import gc
import inspect
import operator
import sys
from typing import Any


def dask_setup(server: object = None) -> None:
    """Have no collection start inside `sys._current_frames`. From Python 3.12 on, none does."""
    if sys.version_info >= (3, 12) or not inspect.isbuiltin(sys._current_frames):
        return
    steps = (gc.isenabled, gc.disable, sys._current_frames)

    def current_frames() -> Any:
        # No bytecode runs between the steps, so no other sampler can turn collection on in between.
        results: list[Any] = list(map(operator.call, steps))  # type: ignore[arg-type]
        if results[0]:
            gc.enable()
        return results.pop()  # this frame is among them, and holding them would keep them all in a cycle

    sys._current_frames = current_frames
