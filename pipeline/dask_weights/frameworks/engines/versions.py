"""The releases of each engine that its plugin is tested with. The plugins lean on more than public names."""

from __future__ import annotations

from importlib import metadata
from typing import NamedTuple

from dask_weights.errors import ConfigError

LOAD_FORMAT = "dask_weights"


class Engine(NamedTuple):
    title: str
    package: str  # and our extra, which pyproject.toml holds to the same series
    series: str

    @property
    def problem(self) -> str | None:
        fix = f"Install one with `pip install '{self.package}=={self.series}.*'`"
        try:
            version = metadata.version(self.package)
        except metadata.PackageNotFoundError:
            return f"dask-weights needs {self.title} {self.series} for this, and there is none. {fix}."
        if version.split(".")[:2] == self.series.split("."):
            return None
        return (
            f"dask-weights supports {self.title} {self.series}, and this is {version}. {fix}, "
            "or use another load format."
        )

    def require(self) -> None:
        if problem := self.problem:
            raise ConfigError(problem)


VLLM = Engine("vLLM", "vllm", "0.35")
SGLANG = Engine("SGLang", "sglang", "1.0")
