import hashlib
import json
import struct

import pytest
from huggingface_hub import constants, hf_hub_download

import dask_weights as dw
from dask_weights.progress import TaskContext
from dask_weights.storage.remote.hub import Repository
from tests.support.reading import DATA, fetch, retries, storage_at

OLD, NEW = "a" * 40, "b" * 40
TOKEN = "token-for-the-test"


@pytest.fixture
def hub(web, tmp_path, monkeypatch):
    """A hub made of files, with org/name at commit OLD, and an empty local cache."""

    def publish(commit, data):
        (folder := web.folder / "org/name/resolve" / commit / "sub").mkdir(parents=True)
        (folder / "data").write_bytes(data)
        files = [{"rfilename": "sub/data", "lfs": {"sha256": hashlib.sha256(data).hexdigest()}}]
        (api := web.folder / "api/models/org/name/revision").mkdir(parents=True, exist_ok=True)
        for revision in ("main", commit):
            (api / revision).write_text(json.dumps({"sha": commit, "siblings": files}))

    def cache(commit):
        (folder := tmp_path / "models--org--name/snapshots" / commit / "sub").mkdir(parents=True)
        (folder / "data").write_bytes(DATA)
        (tmp_path / "models--org--name/refs").mkdir()
        (tmp_path / "models--org--name/refs/main").write_text(commit)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    web.publish, web.cache, web.options = publish, cache, {"endpoint": web.url, "token": TOKEN}
    publish(OLD, DATA)
    return web


def test_urls_name_a_repository_a_revision_and_a_folder():
    assert Repository.parse("hf://gpt2") == ("model", "gpt2", "main", "")
    assert Repository.parse("hf://o/n/a/b") == ("model", "o/n", "main", "a/b")
    assert Repository.parse("hf://o/n@refs/pr/7/a") == ("model", "o/n", "refs/pr/7", "a")
    assert Repository.parse("hf://datasets/o/n@my%2Fbranch") == ("dataset", "o/n", "my/branch", "")


def test_a_revision_is_pinned_when_planning(hub, fast):
    storage = storage_at("hf://org/name/sub", hub.options, fast=fast)
    obj = storage.stat("data")
    hub.publish(NEW, DATA[::-1])
    assert storage.location.label == f"hf://org/name@{OLD}/sub"
    assert (fetch(storage, obj), storage.listdir()) == (DATA, ["data"])
    assert storage.content_hash("data") == f"sha256:{hashlib.sha256(DATA).hexdigest()}"
    assert storage_at("hf://org/name", hub.options, fast=fast).read("sub/data", len(DATA)) == DATA[::-1]


def test_a_signed_target_is_used_until_it_expires_and_gets_no_token(hub, fast):
    storage, context = storage_at("hf://org/name/sub", hub.options, fast=fast), TaskContext()
    hub.proxy.reset(redirect_to=hub.other.url)
    hub.proxy.script("redirect", forever=True)
    obj = storage.stat("data")
    assert fetch(storage, obj, 1, 9) == DATA[1:9]
    assert len(hub.proxy.requests) == 1
    hub.other.script("403")
    assert fetch(storage, obj, 1, 9, context) == DATA[1:9]
    assert retries(context) == {"expired": 1}
    assert [request.headers["authorization"] for request in hub.proxy.requests] == [f"Bearer {TOKEN}"] * 2
    assert TOKEN not in repr(hub.other.requests)


def test_a_cached_file_serves_only_its_own_commit(hub, fast):
    storage = storage_at("hf://org/name/sub", hub.options, fast=fast)
    obj = storage.stat("data")
    hub.cache(OLD)
    hub.proxy.reset()
    assert (storage.is_local("data"), fetch(storage, obj), hub.proxy.requests) == (True, DATA, [])
    hub.publish(NEW, DATA[::-1])
    assert storage_at("hf://org/name/sub", hub.options, fast=fast).read("data", len(DATA)) == DATA[::-1]


@pytest.mark.parametrize("why", ["offline mode", "unreachable"])
def test_the_cache_serves_without_the_hub(hub, monkeypatch, why):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", why == "offline mode")
    hub.proxy.script("reset", forever=True)
    with pytest.raises(dw.StorageError, match="offline mode" if why == "offline mode" else "hf://org/name"):
        storage_at("hf://org/name", hub.options, retries=1)
    hub.cache(OLD)
    storage = storage_at("hf://org/name/sub", hub.options)
    assert (storage.listdir(), fetch(storage, storage.stat("data"))) == (["data"], DATA)
    with pytest.raises(dw.NotFoundError):
        storage.stat("config.json")


def test_missing_and_gated_repositories_are_explained(hub):
    with pytest.raises(dw.NotFoundError, match="no repository org/name with a revision 'v9'"):
        storage_at("hf://org/name@v9", hub.options)
    hub.proxy.script("401", match="resolve")
    with pytest.raises(dw.StorageError, match=r"401.*gated.*HF_TOKEN"):
        storage_at("hf://org/name", hub.options).stat("sub/data")


@pytest.mark.hub
def test_the_real_hub_is_read_by_ranges_and_from_its_own_cache(tmp_path, monkeypatch, fast):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    storage = storage_at("hf://openai-community/gpt2", fast=fast)
    obj = storage.stat("model.safetensors")
    (length,) = struct.unpack("<Q", fetch(storage, obj, 0, 8))
    assert json.loads(fetch(storage, obj, 8, 8 + length))["wte.weight"]["shape"] == [50257, 768]
    assert not storage.is_local("config.json")
    hf_hub_download("openai-community/gpt2", "config.json", cache_dir=tmp_path)
    assert storage.is_local("config.json")
