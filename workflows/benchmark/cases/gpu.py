"""A load onto a GPU, against the peers and against what the host and the bus can carry."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from workflows.benchmark.bench import OURS
from workflows.benchmark.cases.speed import against_peers, local_race
from workflows.benchmark.checkpoints import FILE
from workflows.benchmark.crew import threads_each
from workflows.benchmark.outcome import Figure, Outcome
from workflows.benchmark.page_cache import make_warm
from workflows.benchmark.race import fastest

_STEP = 8 << 20


def gpu(bench):
    """Store, page cache warm, whole model onto a GPU"""
    entrants, nbytes = local_race(bench, 1, {OURS: bench.model.store}), bench.model.llama.nbytes
    make_warm(bench.model.safetensors)
    upload = max(pinned_upload_rate(nbytes) for _ in range(3))
    read = max(host_read_rate(bench.model.safetensors / FILE) for _ in range(3))
    ours = fastest(entrants, name=OURS)
    figures = [
        Figure("pinned upload rate", upload / 1e9, "GB/s"),
        Figure("host read rate", read / 1e9, "GB/s"),
        Figure("of the lower of the two", ours and 100 * nbytes / ours.median / min(upload, read), "%", 85),
        against_peers(entrants, 1),
    ]
    return Outcome(figures, entrants)


def pinned_upload_rate(nbytes):
    from cupy import cuda
    from cupy.cuda import runtime

    size, stream = min(nbytes, 256 << 20), cuda.Stream(non_blocking=True)
    host, device, count = runtime.hostAlloc(size, 0), runtime.malloc(size), nbytes // size
    try:
        began = time.perf_counter()
        for _ in range(count):
            runtime.memcpyAsync(device, host, size, runtime.memcpyHostToDevice, stream.ptr)
        stream.synchronize()
        return count * size / (time.perf_counter() - began)
    finally:
        runtime.free(device)
        runtime.freeHost(host)


def host_read_rate(path):
    """Into buffers that are used again, as staging is: unlike the floor, it pays for no new pages."""
    size, threads = path.stat().st_size, min(32, threads_each(1))
    buffers = [bytearray(b"\1") * _STEP for _ in range(threads)]

    def read(number):
        for start in range(number * _STEP, size, threads * _STEP):
            os.preadv(file.fileno(), [buffers[number]], start)

    with open(path, "rb") as file, ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(read, range(threads)))
        return size / (time.perf_counter() - began)
