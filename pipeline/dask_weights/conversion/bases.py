"""The base of a new patch store: how it is named, what it lends, and whether it is still there."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from dask_weights.checkpoint import limits
from dask_weights.checkpoint.folder import read_range
from dask_weights.checkpoint.index import DIGEST_BYTES, BaseRef
from dask_weights.checkpoint.side_files import CONFIG
from dask_weights.checkpoint.store.manifest import SideFile
from dask_weights.checkpoint.store.paths import MANIFEST, PRUNING
from dask_weights.conversion.outputs import Output
from dask_weights.conversion.sources import StoredSource
from dask_weights.conversion.store_plan import EarlierStore, StorePlan
from dask_weights.errors import CheckpointError, ConfigError, NotFoundError
from dask_weights.progress import TaskContext
from dask_weights.storage.relative import levels_up, relative_url, resolved
from dask_weights.storage.sources import connect


@dataclass(frozen=True, repr=False)
class Base:
    source: StoredSource
    chain: tuple[BaseRef, ...]  # as the new store names them: this one, and then its own bases
    borrowed: Mapping[str, int]

    @classmethod
    def of(cls, earlier: EarlierStore, plan: StorePlan, target: Output) -> Base:
        store = earlier.checkpoint
        if store.format != "store":
            raise ConfigError(
                f"The base {store.location.label} is {store.format}, and patches need a store's digests. "
                "Convert it, and give that store as base."
            )
        chain = []
        for base in (None, *store.bases):
            location = store.location if base is None else resolved(store.location, base.url)
            if (url := relative_url(location, target.location)) is None:
                raise ConfigError(
                    f"Cannot write patches of {location.label} to {target.label}. A version names its base "
                    "by a relative URL, so both must be in one bucket or filesystem, and neither inside the "
                    "other. Write it beside its base, or write a whole store with like= in place of base=."
                )
            limits.checked_path("/".join(url.split("/")[levels_up(url) :]), target.label)
            chain.append(BaseRef(url, store.fingerprint if base is None else base.fingerprint))
        # The config is small, and people and `config=` look for it in the folder.
        borrowed = {
            name: store.borrowed.get(name, -1) + 1
            for name, data in sorted(plan.side_files.items())
            if name != CONFIG and store.side_digests.get(name) == SideFile.of(data)
        }
        return cls(StoredSource.of(store, earlier.loading), tuple(chain), borrowed)

    def only(self, names: Collection[str]) -> Base:
        return replace(self, source=self.source.only(self.source.checkpoint.tensors.keys() & names))

    def check(self, target: Output) -> None:
        """The base must be where a reader of the target will look. `prune` marks what it will delete."""
        url, fingerprint = self.chain[0]
        storage = connect(resolved(target.location, url), target.policy)
        problem = "is not there"
        with suppress(NotFoundError):
            size = (manifest := storage.stat(MANIFEST)).size or 0
            found = read_range(storage, manifest, max(0, size - DIGEST_BYTES), size, TaskContext())
            problem = "" if found.hex() == fingerprint else "is now another store"
        with suppress(NotFoundError):
            storage.stat(PRUNING)
            problem = "is being pruned"
        if problem:
            raise CheckpointError(
                f"The base of {target.label}, {storage.location.label}, {problem}. Delete the unfinished "
                "store, and write it against a version that is kept, or without a base."
            )
