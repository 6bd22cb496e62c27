"""The `dask-weights` command, which is also `dask weights`."""

from __future__ import annotations

import click

from dask_weights import __version__
from dask_weights.cli import cache, checkpoints, clusters, loading, operating, plugins, versions, vllm


@click.group("weights", context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dask-weights")
def weights() -> None:
    """Put exactly each rank's slices of a model on its device.

    A SOURCE is a folder, a .safetensors file, an index file or a zarr store: a path, an fsspec URL such
    as s3://bucket/model.zarr, or hf://org/name[@revision].
    """


for _command in (
    loading.load,
    loading.plan,
    checkpoints.convert,
    checkpoints.inspect,
    checkpoints.verify,
    checkpoints.export,
    versions.diff,
    versions.prune,
    clusters.ls,
    operating.health,
    operating.reload,
    operating.repair,
    operating.scale,
    clusters.unload,
    clusters.stats,
    cache.cache,
    plugins.plugins,
    vllm.vllm,
):
    weights.add_command(_command)


def main() -> None:
    weights(prog_name="dask-weights")
