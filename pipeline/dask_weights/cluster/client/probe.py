"""Reaching the scheduler and every worker, and learning what each can hold."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from time import monotonic
from typing import Any, NamedTuple

from dask_weights import __version__
from dask_weights.cluster.client.connection import ask, background, unreachable
from dask_weights.cluster.scheduler.model_registry import install
from dask_weights.cluster.worker.handshake import introduce
from dask_weights.config import WeightLoadingConfig
from dask_weights.errors import ClusterError
from dask_weights.planning.placement import Node
from dask_weights.storage.secrets import redact

_INSTALL = f"Install dask-weights {__version__} on the scheduler and on every worker."
_PULSE_SECONDS = 1.0


class Survey(NamedTuple):
    nodes: list[Node]
    silent: list[str]  # workers that did not answer, each with the reason

    @property
    def notes(self) -> list[str]:
        return [f"Left out, as they do not answer: {', '.join(self.silent)}."] if self.silent else []


def frozen_after(loading: WeightLoadingConfig) -> float:
    """Seconds of silence after which a worker counts as frozen; early enough to act within `timeout`."""
    return max(1.5, min(loading.tuning.frozen_after, loading.patience / 2))


async def survey(client: Any, loading: WeightLoadingConfig) -> Survey:
    """Install our plugins where they are missing, and check every node's version."""
    workers, _ = await _install(client, loading)
    return await _visit_all(client, loading, workers)


async def dashboard_link(client: Any, loading: WeightLoadingConfig) -> str | None:
    _, prefix = await _install(client, loading)
    if prefix is None:
        return None
    # Dask's link knows of proxies, if they are configured, but not of the prefix.
    root = str(client.dashboard_link).removesuffix("/status")
    return f"{root.removesuffix(prefix)}{prefix}/weights"


async def _install(client: Any, loading: WeightLoadingConfig) -> tuple[dict[str, float], str | None]:
    if client.status != "running":
        raise ClusterError("The Dask client is closed, or has lost its scheduler.")
    try:
        installing = client.run_on_scheduler(install, loading.tuning.history)
        version, *found = await asyncio.wait_for(
            installing, max(loading.patience, loading.tuning.frozen_after)
        )
    except OSError as error:
        raise unreachable(client.scheduler.address, error) from None
    except (ImportError, AttributeError, TypeError) as error:
        raise ClusterError(f"The scheduler cannot run dask-weights: {error}. {_INSTALL}") from None
    if version != __version__:
        raise ClusterError(f"The scheduler has dask-weights {version}. {_INSTALL}")
    return found[0], found[1]


async def survey_again(client: Any, loading: WeightLoadingConfig, skip: Collection[str]) -> Survey:
    workers = await ask(client.scheduler, "workers", loading.patience)
    return await _visit_all(client, loading, [address for address in workers if address not in skip])


async def _visit_all(client: Any, loading: WeightLoadingConfig, addresses: Collection[str]) -> Survey:
    # Silent ones too: after a stall of the scheduler's own, every worker looks so for a moment.
    found = await asyncio.gather(*[visit(client, address, loading) for address in addresses])
    silent = [f"{at} ({why})" for at, why in zip(addresses, found, strict=True) if isinstance(why, str)]
    return Survey([node for node in found if isinstance(node, Node)], sorted(silent))


async def visit(client: Any, address: str, loading: WeightLoadingConfig) -> Node | str:
    """What a worker can hold, or else why it gave no answer."""
    gpus = loading.device != "cpu"
    asking = background(client.run(introduce, __version__, gpus, workers=[address], on_error="return"))
    try:
        # A first visit imports the package and may load a GPU driver. It is waited for while its heart beats.
        deadline = monotonic() + loading.patience
        while not (await asyncio.wait([asking], timeout=_PULSE_SECONDS))[0]:
            silence = (await ask(client.scheduler, "workers", loading.patience)).get(address)
            if silence is None:
                return "it left or paused"
            if silence > frozen_after(loading):
                return f"silent for {silence:.0f} s"
            if monotonic() > deadline:
                return f"busy for {loading.patience:g} s"
        answer = asking.result()[address]
    except (OSError, ImportError, AttributeError) as error:
        answer = error
    finally:
        asking.cancel()
    if isinstance(answer, OSError):
        return redact(f"{type(answer).__name__}: {answer}")
    if isinstance(answer, BaseException):
        raise ClusterError(f"Worker {address} cannot run dask-weights: {answer}. {_INSTALL}")
    version, node = answer
    if version != __version__:
        raise ClusterError(f"Worker {address} has dask-weights {version}. {_INSTALL}")
    return node  # type: ignore[no-any-return]
