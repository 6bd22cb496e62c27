"""Us against the peers and the floor: from the page cache, from the disk and from S3."""

import functools

from workflows.benchmark import lineup
from workflows.benchmark.bench import OURS
from workflows.benchmark.outcome import Figure, Outcome
from workflows.benchmark.page_cache import make_cold, make_warm, read_through, warm_afresh
from workflows.benchmark.race import fastest, race, ratio

UNCONVERTED = f"{OURS}, unconverted"
# Differences below this are within the spread of one loader's own runs.
LEVEL = 0.95


def warm_store(bench):
    """Store, page cache warm, tp=2"""
    entrants = local_race(bench, 2, {OURS: bench.model.store})
    return Outcome([against_peers(entrants, 1.3), _as_installed(entrants), _floor(entrants, 1.4)], entrants)


def warm_safetensors(bench):
    """Unconverted safetensors, warm, tp=2"""
    entrants = local_race(bench, 2, {OURS: bench.model.safetensors}, forms=["safetensors"])
    return Outcome([against_peers(entrants, 1.4), _as_installed(entrants), _floor(entrants)], entrants)


def cold_whole(bench):
    """Cold disk, whole model"""
    return _cold(bench, 1, LEVEL)


def cold_tp2(bench):
    """Cold disk, tp=2"""
    return _cold(bench, 2, 1.3)


def s3_whole(bench):
    """S3, whole model"""
    return _s3(bench, 1)


def s3_tp2(bench):
    """S3, tp=2"""
    return _s3(bench, 2)


def one_thread(bench):
    """Workers of one thread against four, tp=2"""
    clients = {threads: bench.cluster(2, threads) for threads in (1, 4)}
    store = bench.model.store
    sources = {
        "warm": {"source": store, "before": functools.partial(make_warm, store)},
        "S3": {"source": bench.on_s3(store), "storage_options": bench.s3.options},
    }
    outcome = Outcome()
    for label, options in sources.items():
        pair = [bench.ours(clients[n], name=f"{label}, threads={n}", tp=2, **options) for n in (4, 1)]
        outcome.entrants += race(pair, bench.repeats if label == "warm" else bench.few_repeats)
        outcome.figures.append(
            Figure(f"{label}: speed with one thread over four", ratio(*pair), at_least=LEVEL)
        )
    return outcome


def local_race(bench, world, sources, cold=False, forms=("safetensors", "store", "dcp")):
    seen = set()

    def prepare(folder):
        (make_cold if cold else make_warm if folder in seen else warm_afresh)(folder)
        seen.add(folder)

    client = bench.cluster(world)
    ours = [
        bench.ours(client, folder, name, functools.partial(prepare, folder), tp=world)
        for name, folder in sources.items()
    ]
    settings = [s for s in lineup.local_settings(world, cold, bench.device) if s.form in forms]
    others = lineup.peers(bench, settings, world, prepare) + lineup.floors(bench, world, prepare)
    return race(ours + others, bench.few_repeats if cold else bench.repeats)


def against_peers(entrants, at_least=None, name=OURS):
    peer, label = fastest(entrants, role="peer"), "speed over the fastest peer's"
    absent = {e.name for e in entrants if e.role == "peer" and not fastest(entrants, name=e.name)}
    detail = (peer.name if peer else "no peer ran") + (
        f"; without {'; '.join(sorted(absent))}" if absent else ""
    )
    value = ratio(peer, fastest(entrants, name=name))
    return Figure(label if name == OURS else f"unconverted: {label}", value, at_least=at_least, detail=detail)


def _cold(bench, world, at_least):
    sources = {OURS: bench.model.store, UNCONVERTED: bench.model.safetensors}
    return _both_forms(local_race(bench, world, sources, cold=True), at_least)


def _s3(bench, world):
    client, sources = bench.cluster(world), {OURS: bench.model.store, UNCONVERTED: bench.model.safetensors}
    ours = [
        bench.ours(client, bench.on_s3(folder), name, tp=world, storage_options=bench.s3.options)
        for name, folder in sources.items()
    ]
    peers = lineup.peers(bench, lineup.s3_settings(world), world, endpoint=bench.s3.endpoint)
    entrants = ours + peers + lineup.floors(bench, world)

    def with_warm_server(run):
        """A kernel that reclaims idle pages would favour the objects that most loaders read."""
        read_through(bench.s3.data)
        return run()

    for entrant in entrants:
        entrant.run = functools.partial(with_warm_server, entrant.run)
    return _both_forms(race(entrants, bench.few_repeats), 1.6)


def _both_forms(entrants, at_least):
    figures = [against_peers(entrants, at_least), against_peers(entrants, name=UNCONVERTED), _floor(entrants)]
    return Outcome(figures, entrants)


def _as_installed(entrants):
    value = ratio(fastest(entrants, name=lineup.AS_INSTALLED), fastest(entrants, name=OURS))
    return Figure("speed over safetensors' as installed", value)


def _floor(entrants, at_most=None):
    value = ratio(fastest(entrants, name=OURS), fastest(entrants, role="floor"))
    return Figure("time over the floor's", value, at_most=at_most)
