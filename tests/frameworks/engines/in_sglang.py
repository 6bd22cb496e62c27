"""What test_sglang.py runs in SGLang's environment."""

import importlib
import json
from pathlib import Path
from tempfile import mkdtemp

import torch

from workflows.benchmark.digests import digests
from workflows.testbed import plain_sglang

plain_sglang.install(models=["llama", "deepseek_v2"])
Engine = importlib.import_module("sglang.srt.entrypoints.engine").Engine
Loader = importlib.import_module("sglang.srt.model_loader.loader").DefaultModelLoader


def note_parameters(folder):
    """After every load, by any loader, each rank writes the digests of its parameters there."""
    postprocess = Loader.postprocess_weights

    def noting(model, device):
        postprocess(model, device)
        Path(folder, str(torch.distributed.get_rank())).write_text(
            json.dumps(digests({name: each.flatten() for name, each in model.named_parameters()}))
        )
        torch.distributed.barrier()  # SGLang answers as soon as its first rank is done

    Loader.postprocess_weights = staticmethod(noting)


def run(prompt, updates, **options):
    """After the start and after each update: each rank's parameters, the tokens, and SGLang's message."""
    folder = mkdtemp(dir=".")
    note_parameters(folder)
    engine = Engine(log_level="info", **plain_sglang.ENGINE, **options)

    def state(message=None):
        sampling = {"temperature": 0, "max_new_tokens": 8}
        tokens = prompt and engine.generate(input_ids=prompt, sampling_params=sampling)["output_ids"]
        parameters = [json.loads(path.read_text()) for path in sorted(Path(folder).iterdir())]
        return {"parameters": parameters, "tokens": tokens, "message": message}

    return [state(), *(state(engine.update_weights_from_disk(*update)[1]) for update in updates)]
