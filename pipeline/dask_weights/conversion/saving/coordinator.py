"""What only rank 0 does in a save: it reads the earlier version, plans, claims the folder and finishes."""

from __future__ import annotations

import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dask_weights import plugins
from dask_weights.boxes import Shape
from dask_weights.checkpoint import limits
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.checkpoint.side_files import CONFIG
from dask_weights.checkpoint.store.paths import CLAIM
from dask_weights.config import WeightLoadingConfig
from dask_weights.conversion.options import options_for
from dask_weights.conversion.outputs import Output, locate_output
from dask_weights.conversion.saving.exchange import SavedSource
from dask_weights.conversion.saving.local_state import Inventory, LocalState
from dask_weights.conversion.saving.schedule import Round, schedule
from dask_weights.conversion.saving.whole_model import EVERY_RANK, WholeModel
from dask_weights.conversion.store import claims
from dask_weights.conversion.store.objects import items_of
from dask_weights.conversion.store.store_plan import EarlierStore, given_config, plan_store
from dask_weights.conversion.store.writer import StoreJob, begin_store, finish_store
from dask_weights.errors import ConfigError, NotFoundError, PlanError, SourceChangedError, WeightsError
from dask_weights.storage.base import Location
from dask_weights.text import counted

logger = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class SaveRequest:
    """The arguments of a save, checked. `earlier` is `base=` if `is_base`, and else `like=`."""

    loading: WeightLoadingConfig
    writing: WeightLoadingConfig
    earlier: Any = None
    is_base: bool = False
    fingerprint: str | None = None  # that the base must have
    config: Any = None
    side_files: Any = None
    compress: bool = False
    tp_plan: Mapping[str, str] | None = None
    family: str | None = None
    strict: bool = True


class Orders(NamedTuple):
    """What one rank is to do."""

    used: list[str]  # of its own tensors
    rounds: list[Round]
    checkpoint: Checkpoint
    job: StoreJob
    nbytes: int  # of the whole model


class Coordinator:
    """Its methods are the steps of a save in order. Each takes the ranks' reports and answers every rank."""

    def __init__(self, request: SaveRequest) -> None:
        self._request = request
        self._options_for = partial(options_for, request.loading, request.writing)
        self._job: StoreJob | None = None

    def open(self, destinations: Sequence[str]) -> list[dict[str, Shape]]:
        """Gives the earlier version's names and shapes."""
        for rank, destination in enumerate(destinations):
            if destination != destinations[0]:
                raise ConfigError(
                    f"Rank 0 saves to {destinations[0]}, but rank {rank} to {destination}. The ranks write "
                    "one store together, so give them the same destination."
                )
        request = self._request
        self._target, file = locate_output(request.writing)
        claims.check_destination(self._target, file)
        self._earlier = None
        if request.earlier is not None:
            self._earlier = EarlierStore.open(self._options_for(request.earlier))
            if request.fingerprint not in (None, self._earlier.checkpoint.fingerprint):
                raise SourceChangedError(
                    f"{self._earlier.checkpoint.location.label} is no longer the store that the result in "
                    "base= wrote. Pass its URL to build on what is there now, or leave base out."
                )
        tensors = self._earlier.checkpoint.tensors if self._earlier else {}
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        return [self._shapes] * len(destinations)

    def merge(self, state: LocalState, inventories: Sequence[Inventory]) -> list[list[str]]:
        """Gives the names of the tensors whose digests each rank is to report."""
        config = state.config if self._request.config is None else self._request.config
        self._config = None if config is None else given_config(config, self._options_for)
        self._files = state.side_files | _given_files(self._request.side_files)
        self._settings = self._config or (self._earlier.checkpoint.config if self._earlier else {})
        self._model = WholeModel(inventories, self._settings, self._shapes)
        return self._model.to_digest()

    def begin(self, digests: Sequence[Mapping[str, bytes]]) -> list[Orders]:
        request, model, earlier = self._request, self._model, self._earlier
        used = model.settle(digests)
        for warning in model.untied:
            logger.warning(warning)
        checkpoint = Checkpoint(Location("", claims.SAVED), "mapping", model.tensors, (), notes=model.notes)
        if request.strict and self._settings:
            _check_whole(replace(checkpoint, config=self._settings), request.family)
        if request.strict and request.is_base and (lacking := self._shapes.keys() - model.tensors.keys()):
            raise PlanError(
                f"This is not a whole model: it lacks {counted(len(lacking), 'tensor')} of its base, such as "
                f"{min(lacking)!r}, and has names such as {min(model.tensors)!r}. Pass every tensor, the "
                "frozen ones too, under the base's names. To drop those tensors, pass strict=False."
            )
        source = SavedSource(checkpoint, self._files)
        dtype, base = request.loading.dtype, earlier if request.is_base else None
        plan = plan_store(
            source, dtype, self._config, earlier, request.tp_plan, request.family, request.compress
        )
        self._plan, self._items = plan, list(items_of(plan.entries))
        rounds = schedule(self._items, model.covers, len(digests))
        self._job = job = begin_store(source, plan, self._target, request.loading, base=base)
        nbytes = sum(item.nbytes for item in self._items)
        return [
            Orders(names, own, *_part_of(checkpoint, job, own), nbytes)
            for names, own in zip(used, rounds, strict=True)
        ]

    def finish(self, reports: Sequence[Mapping[int, Any]]) -> list[dict[str, Any]]:
        """Gives the fields of the result."""
        assert self._job is not None
        written = {number: result for report in reports for number, result in report.items()}
        plan, items = self._plan, self._items
        job, self._job = self._job, None  # a manifest that seems to have failed may yet land
        outcome = finish_store(plan, job, items, [written[number] for number in range(len(items))])
        fields = {
            "source": claims.SAVED,
            "destination": self._target.label,
            "source_format": "mapping",
            "tensors": len(plan.entries),
            **outcome._asdict(),
            "side_files": tuple(sorted(plan.side_files)),
            "notes": (*plan.notes, *job.notes),
        }
        return [fields] * len(reports)

    def abandon(self, reports: Sequence[None]) -> Sequence[None]:
        """No rank writes any more, so the folder can be emptied for another try."""
        if self._job is not None:
            with suppress(WeightsError):
                # The folder was empty when it was claimed, and no other writer has this claim.
                claims.check_held(self._target, self._job.claim)
                _remove(self._target, "", [*(name for name in self._target.names() if name != CLAIM), CLAIM])
        return reports


def _remove(target: Output, folder: str, names: Sequence[str]) -> None:
    for path in [folder + name for name in names]:
        if path.endswith("/"):
            with suppress(NotFoundError):
                _remove(target, path, target.storage.listdir(path[:-1]) or ())
            target.remove_folder(path[:-1])
        else:
            target.remove(path)


def _part_of(checkpoint: Checkpoint, job: StoreJob, rounds: Sequence[Round]) -> tuple[Checkpoint, StoreJob]:
    """Only what one rank needs to be sent."""
    names = {assembly.item.entry.name for step in rounds for assembly in step.writes}
    tensors = {name: checkpoint.tensors[name] for name in names}
    return replace(checkpoint, tensors=tensors), replace(job, base=job.base and job.base.only(names))


def _check_whole(checkpoint: Checkpoint, family: str | None) -> None:
    """Plain tensors do not say that they are slices, or one stage. The config may."""
    description = plugins.catalog().describe(checkpoint, family=family)
    signs, experts = list(description.lacks), defaultdict(set)
    for role in description.roles.values():
        if role.expert is not None:
            experts[role.layer, role.experts].add(role.expert)
    signs += [
        f"The config gives {count} experts, but layer {layer} has {len(found)}."
        for (layer, count), found in experts.items()
        if len(found) < count
    ]
    if signs:
        raise PlanError(
            f"This is not a whole model. {signs[0]}\n{EVERY_RANK}, and its slices as DTensors. To save these "
            "tensors as they are, pass strict=False."
        )


def _given_files(given: Any) -> dict[str, bytes]:
    """`side_files=`: a mapping of names to contents, or something like a tokenizer that can save itself."""
    if hasattr(given, "save_pretrained") and not hasattr(given, "state_dict"):
        with tempfile.TemporaryDirectory() as folder:
            given.save_pretrained(folder)
            paths = [path for path in Path(folder).rglob("*") if path.is_file()]
            given = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    if not isinstance(given or {}, Mapping):
        raise ConfigError(
            "side_files must be a tokenizer, a processor, or a mapping of file names to their contents. "
            "To take them from a checkpoint, pass it as like=."
        )
    files = {}
    for name, content in (given or {}).items():
        if name == CONFIG:
            raise ConfigError(f"Pass {CONFIG} as config=, not among the side_files.")
        if not isinstance(name, str) or not limits.is_side_path(name):
            raise ConfigError(f"{limits.brief(name)} cannot be the name of a side file.")
        if not isinstance(content, str | bytes):
            raise ConfigError(f"The side file {name!r} must be text or bytes, not {type(content).__name__}.")
        files[name] = content.encode() if isinstance(content, str) else content
        limits.check_count(len(files[name]), limits.SIDE_FILE_BYTES, "bytes", f"The side file {name!r}")
    return files
