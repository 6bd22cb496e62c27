import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import dask_weights as dw
from dask_weights.conversion import sources
from tests.support.checkpoints import llama
from tests.support.files import assert_same, contents, flip, loaded, opened
from tests.support.servers import shared_s3

TENSORS, CONFIG = llama(layers=1)


@pytest.fixture
def store(tmp_path):
    dw.convert(TENSORS, tmp_path / "store", config={**CONFIG, "dtype": "float32"})
    return tmp_path / "store"


@pytest.mark.parametrize("size", ["5GB", "20kB"])
def test_transformers_opens_what_a_trainer_published(tmp_path, size):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**{**CONFIG, "tie_word_embeddings": True})).eval()
    dw.convert(model.state_dict(), tmp_path / "store", config=model.config)
    dw.export(tmp_path / "store", tmp_path / "out", max_shard_size=size)
    again, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    tokens = torch.tensor([[1, 5, 9]])
    assert torch.equal(again(tokens).logits, model(tokens).logits)


def test_files_stay_within_the_size_unless_one_tensor_is_larger(store, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PIECE_BYTES", 100)
    result = dw.export(store, tmp_path / "out", max_shard_size=10_000)
    files = {path.name: load_file(path) for path in (tmp_path / "out").glob("*.safetensors")}
    assert all(len(file) == 1 or sum(v.nbytes for v in file.values()) <= 10_000 for file in files.values())
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert_same({name: files[file][name] for name, file in index["weight_map"].items()}, TENSORS)
    assert index["metadata"]["total_size"] == result.nbytes
    assert sorted(result.to_dict()["files"]) == list(contents(tmp_path / "out"))


def test_one_named_file_with_a_cast_and_aligned_tensors(tmp_path):
    dw.convert({"odd": np.ones(3, "uint8"), "w": np.array([0.5], "float32")}, tmp_path / "store")
    dw.export(tmp_path / "store", tmp_path / "one.safetensors", dtype="float64", max_shard_size=1)
    assert_same(load_file(tmp_path / "one.safetensors"), {"odd": np.ones(3, "uint8"), "w": np.array([0.5])})
    assert opened(tmp_path / "one.safetensors").tensors["w"].offset % 8 == 0
    with pytest.raises(dw.CheckpointError, match="exists already"):
        dw.export(tmp_path / "store", tmp_path / "one.safetensors")


def test_what_all_files_say_of_the_model_is_kept_and_lent_to_a_later_version(tmp_path):
    for name in "12":
        metadata = {"format": "mlx", "licence": "größe", "part": name}
        save_file({name: np.ones(1)}, tmp_path / f"model-{name}-of-2.safetensors", metadata)
    dw.convert(tmp_path, tmp_path / "first")
    dw.convert({"w": np.ones(1)}, tmp_path / "next", like=tmp_path / "first")
    dw.export(tmp_path / "next", tmp_path / "out")
    with safe_open(tmp_path / "out/model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt", "licence": "größe"}


def test_the_config_follows_a_cast_on_the_way_to_a_bucket(store, tmp_path):
    shared_s3().bucket("weights")
    url, options = f"s3://weights/export-{tmp_path.name}", shared_s3().options
    dw.export(store, url, dtype="float64", destination_options=options)
    assert opened(url, storage_options=options).config["dtype"] == "float64"
    assert_same(loaded(url, storage_options=options), {n: v.astype("float64") for n, v in TENSORS.items()})


@pytest.mark.parametrize("path", ["lm_head.weight/c.0.0", "config.json"])
def test_damage_stops_an_export_and_nothing_is_left(store, tmp_path, path):
    flip(store / path, 9)
    with pytest.raises(dw.IntegrityError, match=path):
        dw.export(store, tmp_path / "out", max_shard_size=10_000, retries=0)
    assert contents(tmp_path / "out") == {}


def test_an_export_under_way_or_killed_is_not_taken_for_whole(store, tmp_path):
    seen = []

    def look(done, total):
        for attempt in (opened, lambda folder: dw.export(store, folder)):
            with pytest.raises(dw.CheckpointError, match="unfinished export"):
                attempt(tmp_path / "out")
        seen.append(done)

    assert dw.export(store, tmp_path / "out", progress=look).nbytes == seen[-1]
    with pytest.raises(dw.CheckpointError, match="not empty"):
        dw.export(store, tmp_path / "out")


@pytest.mark.parametrize(("name", "dtype"), [("__metadata__", "int8"), ("w", "complex128")])
def test_what_safetensors_cannot_hold_is_named(tmp_path, name, dtype):
    dw.convert({name: np.ones(1, dtype)}, tmp_path / "store")
    with pytest.raises(dw.CheckpointError, match=f"cannot hold the {dtype} tensor '{name}'"):
        dw.export(tmp_path / "store", tmp_path / "out")
