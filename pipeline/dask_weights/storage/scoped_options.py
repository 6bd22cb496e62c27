"""Storage options, with the places that they were given for. Credentials go nowhere else."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dask_weights.config import WeightLoadingConfig
from dask_weights.storage.sources import MIRROR_OPTIONS, same_service, scheme_of


@dataclass(frozen=True, repr=False)
class ScopedOptions:
    given: tuple[tuple[str, Mapping[str, Any]], ...] = ()  # (URL, options), the latest first

    def with_those_of(self, loading: WeightLoadingConfig) -> ScopedOptions:
        shared = dict(loading.storage_options or {})
        by_mirror = shared.pop(MIRROR_OPTIONS, None) or {}
        new = [(str(loading.source), shared), *((str(url), options) for url, options in by_mirror.items())]
        # A model may be reloaded for ever, so an entry replaces an equal one for the same service.
        kept = [
            (url, options)
            for url, options in self.given
            if not any(options == theirs and same_service(url, other) for other, theirs in new)
        ]
        return ScopedOptions((*new, *kept))

    def applied_to(self, loading: WeightLoadingConfig) -> WeightLoadingConfig:
        """`loading` with the options that are its source's and each of its mirrors' to have."""
        by_mirror = {str(url): self._options_for(str(url)) for url in loading.mirrors}
        options = self._options_for(str(loading.source)) or self._unclaimed()
        return replace(
            loading, storage_options={**options, **({MIRROR_OPTIONS: by_mirror} if by_mirror else {})}
        )

    def _options_for(self, url: str) -> Mapping[str, Any]:
        """Two buckets may be on different servers, so the same bucket decides, and then the latest."""
        found = [(other, options) for other, options in self.given if same_service(other, url)]
        return max(found, key=lambda entry: entry[0].split("/")[:3] == url.split("/")[:3])[1] if found else {}

    def _unclaimed(self) -> Mapping[str, Any]:
        """Options that came with local paths alone, which have no use for them, were meant for this."""
        remote = [options for url, options in self.given if scheme_of(url) not in ("", "file", "local")]
        return next((options for _, options in self.given if options and options not in remote), {})
