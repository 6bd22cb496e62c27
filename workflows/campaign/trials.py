"""Drawing a trial: what is loaded, from where, what goes wrong, and whether the load must finish."""

import random
from dataclasses import dataclass

LAYOUTS = [(2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 3), (2, 2, 1), (2, 1, 2), (1, 2, 2), (4, 1, 1), (1, 1, 1)]
ANY, REMOTE = ("local", "http", "s3"), ("http", "s3")
ALL_FORMATS, VERSIONED = ("store", "safetensors", "zarr"), ("store", "safetensors")


@dataclass(frozen=True)
class Fault:
    name: str
    weight: int
    recoverable: bool  # otherwise a WeightsError is as good as the right bytes
    sources: tuple = REMOTE
    formats: tuple = ALL_FORMATS


# A fault is drawn only where the product promises to notice it: a flipped bit needs a store's digests,
# and the chunks of someone else's zarr store have no version to compare.
FAULTS = [
    Fault("failing_requests", 5, True),
    Fault("stalled_request", 1, True),
    Fault("flipped_bits", 3, True, formats=("store",)),
    Fault("redirects", 1, True, sources=("http",)),
    Fault("lasting_refusal", 2, False),
    Fault("lasting_damage", 1, False, formats=("store",)),
    Fault("lasting_stall", 1, False),
    Fault("slow_mirror", 1, True),
    Fault("source_outage", 2, True),
    Fault("corrupt_mirror", 1, True, formats=("store",)),
    Fault("other_mirror", 1, True, sources=ANY, formats=VERSIONED),
    Fault("replaced_checkpoint", 3, False, sources=("local", "http"), formats=VERSIONED),
    Fault("killed_worker", 4, True, sources=ANY),
    Fault("restarted_worker", 2, True, sources=ANY),
    Fault("two_killed_workers", 1, True, sources=ANY),
    Fault("frozen_worker", 2, True, sources=ANY),
    Fault("retired_worker", 1, True, sources=ANY),
    Fault("killed_without_spare", 1, False, sources=ANY),
    Fault("interruption", 3, False, sources=ANY),
]


@dataclass(frozen=True)
class Trial:
    number: int
    fault: Fault
    source: str
    format: str
    layout: tuple  # tp, pp, dp
    dtype: str | None
    share: bool | None
    fast_paths: bool
    reload: bool  # the fault meets a reload of the other version, not a first load
    noise: bool  # on top of the fault, 5% of requests fail
    moment: float  # how far into the load the fault comes, from 0 to 1
    seed: int

    @property
    def ranks(self):
        return self.layout[0] * self.layout[1] * self.layout[2]

    def __str__(self):
        kind, layout = "reload" if self.reload else "load", "tp={} pp={} dp={}".format(*self.layout)
        return f"#{self.number} {self.fault.name}: {kind} of {self.format} from {self.source}, {layout}"


def draw(seed, number, sources=ANY):
    """Depends on nothing but the arguments, so one trial can be run again by itself."""
    dice = random.Random(f"{seed}/{number}")
    [fault] = dice.choices(FAULTS, [fault.weight for fault in FAULTS])
    return Trial(
        number,
        fault,
        source=dice.choice([source for source in fault.sources if source in sources]),
        format=dice.choice(fault.formats),
        layout=dice.choice(LAYOUTS),
        dtype=dice.choice([None, None, "float16"]),
        share=dice.choice([None, None, True, False]),
        fast_paths=dice.random() < 0.8,
        reload=dice.random() < 0.2,
        noise=dice.random() < 0.3,
        moment=dice.random(),
        seed=dice.getrandbits(32),
    )
