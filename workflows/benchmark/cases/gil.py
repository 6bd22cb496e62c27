"""The time for which a worker holds the GIL, which caps one process however many cores it has."""

import functools
import statistics

from workflows.benchmark import gil_clock
from workflows.benchmark.outcome import Figure, Outcome
from workflows.benchmark.page_cache import make_warm


def gil(bench):
    """Time that a worker holds the GIL, whole model, warm store"""
    store = bench.model.store
    return _held(bench, store, functools.partial(make_warm, store), bench.repeats, at_most=20)


def gil_tls(bench):
    """Time that a worker holds the GIL, whole model, S3 over TLS"""
    store = bench.model.store
    prepare = functools.partial(bench.warm_on_s3, store)
    return _held(bench, bench.on_s3(store), prepare, bench.few_repeats, storage_options=bench.s3_tls.options)


def _held(bench, source, prepare, repeats, at_most=None, **options):
    client = bench.cluster(1, environment=gil_clock.build(bench.scratch()))
    (worker,) = client.nthreads()

    def milliseconds_per_gb():
        prepare()
        bench.settle()
        before = client.run(gil_clock.read)[worker]
        with bench.load(client, source, **options) as model:
            after = client.run(gil_clock.read)[worker]
            bench.check(model)
        return [1e12 * (b - a) / bench.model.llama.nbytes for a, b in zip(before, after, strict=True)]

    milliseconds_per_gb()  # a worker's first load imports modules
    held, cpu = zip(*(milliseconds_per_gb() for _ in range(repeats)), strict=True)
    detail = f"{min(held):.0f} to {max(held):.0f}; {statistics.median(cpu):.0f} of it on a core"
    return Outcome([Figure("per GB loaded", statistics.median(held), "ms", at_most=at_most, detail=detail)])
