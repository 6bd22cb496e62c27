import itertools
import json
import os
import shutil
import threading
import uuid

import numpy as np
import pytest
import zarr
from click.testing import CliRunner

import dask_weights as dw
from dask_weights.cli import weights
from dask_weights.conversion import outputs
from dask_weights.conversion.versions import pruning
from tests.support.files import assert_same, contents, flip, loaded, random_bits
from tests.support.servers import shared_s3

CONFIG = {"model_type": "unknown"}


def version(step):
    tensors = {"a": random_bits((64, 64), "uint16").copy(), "b": random_bits(4096, "uint8", 1).copy()}
    tensors["a"][0, 0] = tensors["b"][0] = step
    return tensors


def publish(root, step, base=None, name="step-{}", **options):
    options |= {} if base is None else {"base": f"{root}/step-{base}"}
    return dw.convert(version(step), f"{root}/{name.format(step)}", config=CONFIG, **options)


CHAINS = [(1, None), (2, 1), (8, None), (9, 8), (10, 9)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("versions")
    for step, base in CHAINS:
        publish(root, step, base, compress=step == 8)
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def names(root):
    return set(os.listdir(root))


def test_the_newest_stay_with_all_that_they_need(root):
    before = contents(root)
    planned = dw.prune(root, keep=1, dry_run=True)
    assert contents(root) == before
    result = dw.prune(root, keep=1)
    assert result.to_dict() == planned.to_dict() | {"dry_run": False}
    assert (result.kept, result.deleted) == (("step-10",), ("step-1", "step-2"))
    assert result.needed == {"step-8": "step-10", "step-9": "step-10"}
    assert names(root) == {"step-8", "step-9", "step-10"}
    assert contents(root) == {
        path: data for path, data in before.items() if path.split("/")[0] in names(root)
    }
    assert 12288 < result.freed_bytes < 13000
    assert dw.prune(root, keep=1).deleted == dw.prune(root, keep=99).deleted == ()


def test_on_s3():
    url, options = (
        f"{shared_s3().bucket('weights')}/{uuid.uuid4().hex}",
        {"storage_options": shared_s3().options},
    )
    for step, base in CHAINS[:4]:
        publish(url, step, base, **options)
    result = dw.prune(url, keep=1, **options)
    shared_s3().filesystem.invalidate_cache()
    files = [path for path, size in shared_s3().filesystem.du(url, total=False).items() if size]
    assert {path.split("/")[2] for path in files} == {"step-8", "step-9"}
    assert (result.deleted, result.notes) == (("step-1", "step-2"), ())
    assert_same(loaded(f"{url}/step-9", **options), version(9))


def test_the_command_says_what_goes_and_why_the_rest_stays(root):
    arguments = ["prune", str(root), "--keep", "1"]
    lines = [
        line.split() for line in CliRunner().invoke(weights, [*arguments, "--dry-run"]).stdout.splitlines()
    ]
    assert ["step-1", "would", "delete"] in lines and ["step-8", "kept", "for", "step-10"] in lines
    assert json.loads(CliRunner().invoke(weights, [*arguments, "--json"]).stdout)["deleted"] == [
        "step-1",
        "step-2",
    ]
    assert CliRunner().invoke(weights, ["prune", str(root), "--keep", "0"]).exit_code == 2


def test_nothing_but_the_files_of_old_stores_is_deleted(root, tmp_path):
    foreign = ["notes.txt", "step-0/model.safetensors", "step-1/optimizer.pt", "step-1/a/plot.png"]
    for path in foreign:
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).write_text("mine")
    shutil.move(root / "step-1/b", tmp_path / "elsewhere")
    (root / "step-1/b").symlink_to(tmp_path / "elsewhere")
    result = dw.prune(root, keep=3)
    assert [
        path for path in contents(root) if not path.startswith(("step-8", "step-9", "step-10"))
    ] == sorted(foreign)
    assert names(tmp_path / "elsewhere") == {"c.0", "zarr.json"}
    assert "step-1 also held files" in result.notes[0]


def test_names_that_tell_no_order_are_not_ordered(root):
    unordered = ("at-12e4567", "at-98e7654", "best")
    for name in unordered:
        publish(root, 0, name=name)
    publish(root, 3, base=10)
    result = dw.prune(root, keep=1)
    assert (result.kept, result.deleted) == ((*unordered, "step-3", "step-10"), ("step-1", "step-2"))
    assert "4 series" in result.notes[0]


@pytest.mark.parametrize("user", ["latest", "eval/run/step-3", "step-10/ema"])
def test_a_link_or_a_store_further_down_keeps_what_it_needs(root, user):
    if user == "latest":
        (root / user).symlink_to("step-2")
    else:
        publish(root, 3, base=2, name=user)
    result = dw.prune(root, keep=3)
    assert (result.deleted, result.needed) == ((), {"step-1": user, "step-2": user})


def test_the_base_of_a_store_that_is_being_written_stays(root):
    seen = []
    publish(root, 11, base=2, progress=lambda done, total: seen.append(dw.prune(root, keep=1)))
    assert (seen[0].unfinished, seen[0].deleted) == (("step-11",), ())
    assert seen[0].needed["step-2"] == "step-11"
    assert_same(loaded(root / "step-11"), version(11))


def test_a_writer_that_begins_before_the_mark_keeps_its_base(root, monkeypatch):
    mark, first = pruning._mark, threading.Lock()

    def late_mark(*args):
        with first:
            if not (root / "step-11").exists():
                publish(root, 11, base=2)
        mark(*args)

    monkeypatch.setattr(pruning, "_mark", late_mark)
    assert dw.prune(root, keep=3).deleted == ()
    assert not list(root.glob("*/dask-weights.pruning"))
    assert_same(loaded(root / "step-11"), version(11))


def test_a_writer_that_begins_after_the_mark_is_refused(root, monkeypatch):
    delete = pruning._delete

    def late_delete(target, path):
        with pytest.raises(dw.WeightsError, match="prun"):
            publish(root, 11, base=path.removeprefix("step-"), name=f"after-{path}")
        return delete(target, path)

    monkeypatch.setattr(pruning, "_delete", late_delete)
    assert dw.prune(root, keep=3).deleted == ("step-1", "step-2")
    assert not list(root.glob("after-*/dask-weights.manifest"))


def test_wherever_it_is_interrupted_nothing_opens_with_missing_data_and_it_can_go_on(original, tmp_path):
    remove = outputs.Output.remove
    for count in itertools.count():
        root, calls = shutil.copytree(original, tmp_path / str(count)), iter(range(count))
        (root / "step-1/dask-weights.claim").unlink()  # as in a copy

        def interrupted(target, path, calls=calls):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            remove(target, path)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(outputs.Output, "remove", interrupted)
            try:
                dw.prune(root, keep=3)
                break
            except KeyboardInterrupt:
                pass
        for step in (1, 2):
            store = root / f"step-{step}"
            if (store / "dask-weights.manifest").exists():
                assert_same(loaded(store), version(step))
            elif store.exists():
                with pytest.raises(dw.CheckpointError, match="prune"):
                    loaded(store)
                with pytest.raises(dw.CheckpointError, match="prune"):
                    publish(root, step)
        for document in root.glob("step-1/*/zarr.json"):
            assert np.array_equal(
                zarr.open_array(document.parent, mode="r"), version(1)[document.parent.name]
            )
        dw.prune(root, keep=3)
        assert names(root) == {"step-8", "step-9", "step-10"}
    assert count > 12


@pytest.mark.parametrize("file", ["step-10/dask-weights.manifest", "step-11/dask-weights.claim"])
def test_nothing_goes_while_the_needs_of_one_store_are_unknown(root, file):
    publish(root, 11, base=2)
    (root / "step-11/dask-weights.manifest").unlink()
    flip(root / file, 0)
    before = contents(root)
    with pytest.raises(dw.CheckpointError, match=f"Cannot tell which versions {file[:7]} needs"):
        dw.prune(root, keep=1)
    assert contents(root) == before


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("", {"keep": 0}, "at least 1"),
        ("", {"keep": True}, "at least 1"),
        ("", {"keep": 1, "dry_run": "false"}, "dry_run must be true or false"),
        ("", {"keep": 1, "dryrun": True}, "takes no 'dryrun'"),
        ("step-1", {"keep": 1}, "is itself a store"),
        ("step-1/config.json", {"keep": 1}, "names a file"),
        ("absent", {"keep": 1}, "does not exist"),
    ],
)
def test_mistakes_are_named(root, path, options, message):
    with pytest.raises(dw.WeightsError, match=message):
        dw.prune(root / path, **options)
    assert len(names(root)) == 5
