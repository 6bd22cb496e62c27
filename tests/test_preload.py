"""Dask's profiler samples every thread's frame while our readers start. `preload` makes that safe."""

import gc
import subprocess
import sys
import threading
import weakref

from dask_weights import preload

SCRIPT = """
import gc, sys, threading, time
from dask_weights import preload

preload.dask_setup()

def start_threads():
    while True:
        threading.Thread(target=int).start()

def sample():  # a new frame each time, for which the interpreter makes an object
    return sys._current_frames()

threading.Thread(target=start_threads, daemon=True).start()
gc.callbacks.append(lambda *_: time.sleep(0.0005))  # Dask has a callback too, in which threads may switch
gc.set_threshold(1)
kept = [(sample(), [[] for _ in range(turn % 3)]) for turn in range(200)]
assert all(threading.get_ident() in frames for frames, _ in kept) and gc.isenabled()
gc.disable()
sample()
assert not gc.isenabled()
"""


def test_a_collection_during_a_sample_does_not_freeze_the_process():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=60)


def test_a_sample_keeps_no_local_variable_alive(monkeypatch):
    monkeypatch.setattr(sys, "_current_frames", sys._current_frames)  # to undo what follows
    preload.dask_setup()

    def sampled():
        local = threading.Event()
        assert sys._current_frames()
        return weakref.ref(local)

    gc.disable()
    try:
        assert sampled()() is None
    finally:
        gc.enable()
