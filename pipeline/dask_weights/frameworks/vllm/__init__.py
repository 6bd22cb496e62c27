"""The plugin that gives vLLM the load format `dask_weights`. Every process of vLLM calls `register`."""

from __future__ import annotations

import functools
from typing import Any

from dask_weights.frameworks.engines.versions import LOAD_FORMAT, VLLM


def register() -> None:
    """It must not get in the way of those who use another load format, whatever their vLLM."""
    from vllm.engine.arg_utils import EngineArgs

    create_engine_config = EngineArgs.create_engine_config

    @functools.wraps(create_engine_config)
    def with_our_model(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        if str(arguments.load_format).lower() == LOAD_FORMAT:
            VLLM.require()
            _resolve_model(arguments)
        return create_engine_config(arguments, *args, **kwargs)

    EngineArgs.create_engine_config = with_our_model
    if VLLM.problem is None:
        from vllm.entrypoints.common import startup
        from vllm.model_executor.model_loader import register_model_loader

        from dask_weights.frameworks.vllm.loader import VllmLoader

        register_model_loader(LOAD_FORMAT)(VllmLoader)
        # vLLM logs its arguments, and ours may hold credentials.
        startup._SENSITIVE_ARG_FIELDS |= {"model_loader_extra_config"}


def _resolve_model(arguments: Any) -> None:
    """Before vLLM looks at the model, since it would hand a URL to another loader."""
    from dask_weights.frameworks.engines.folder import engine_model
    from dask_weights.frameworks.engines.settings import EngineSettings

    settings = EngineSettings.of(arguments.model_loader_extra_config)
    model = engine_model(str(arguments.model), arguments.revision, settings)
    if arguments.tokenizer == arguments.model:
        arguments.tokenizer = None
    arguments.model, arguments.model_loader_extra_config = model.folder, model.settings.extra_config()
    arguments.served_model_name = arguments.served_model_name or model.name
