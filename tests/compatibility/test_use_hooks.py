"""A plugin written against the release, with all four hooks and every word for rules."""

import json
import sys

import numpy as np
import pytest

import dask_weights as dw
from dask_weights import testing

WIDTH = dw.Units("features", "width")
LAYER = {
    "up": dw.column(WIDTH),
    "down": dw.row(WIDTH),
    "gain": dw.along(0, WIDTH),
    "shift": dw.AFTER_REDUCE,
    "experts.<expert>": dw.expert(2, dw.column(WIDTH)),
    "stack": dw.stacked(2, dw.along(1, WIDTH)),
    "norm": lambda config: norm_rule(config),
}
SHAPES = {"embed.weight": (6, 4), "head.weight": (6, 4), "token_bias": (6,), "h.0.norm": (4,)}
SHAPES |= {"h.0.up.codes": (4, 4), "h.0.down.weight": (4, 8), "h.0.gain": (8,), "h.0.shift": (4,)}
SHAPES |= {"h.0.experts.0.weight": (8, 4), "h.0.experts.1.weight": (8, 4), "h.0.stack": (2, 8)}
TENSORS = {name: np.arange(np.prod(shape), dtype="f4").reshape(shape) for name, shape in SHAPES.items()}
CONFIG = {"model_type": "toy", "layers": 1, "quantization_config": {"quant_method": "pairs"}}


def norm_rule(config: dw.Settings) -> dw.Rule:
    return dw.uncut("its norm spans the ranks") if config.get("wide_norm") else dw.WHOLE


def backwards(roles, layout, options):
    """Tensor parallelism, with the parts dealt out from the last rank."""
    dw.check_cuts(roles, layout, options["pad_vocab_to"])
    [held] = dw.split_stages(roles, layout, options["stages"])
    for role in held:
        ways = dw.expert_ways(layout.tp, layout.ep) if role.experts else layout.tp
        for rank in range(layout.tp):
            yield role.slice(rank, ways - 1 - rank if options["reverse"] else rank, ways)


def read_pairs(config, tensors):
    if "codes" not in tensors:
        return None
    rows, inputs = tensors["codes"].shape
    return dw.PackedWeight(
        2 * rows, inputs, {"codes": dw.Packing(0, 2, 1, "a pair")}, {"codes": dw.Packing(1)}
    )


def open_raw(folder: dw.Folder):
    shapes = folder.read_json("shapes.json", 1 << 20)
    if shapes is None:
        return None
    assert isinstance(folder.storage, dw.Storage) and folder.file is None
    assert folder.existing(["shapes.json", "absent"]) == ["shapes.json"] and "shapes.json" in folder.names
    assert folder.read("shapes.json", 1 << 20) == folder.storage.read("shapes.json", 1 << 20)
    objects = folder.each(folder.stat, list(shapes))
    assert isinstance(objects[0], dw.StoredObject) and folder.read_range(objects[0], 0, 4) == bytes(4)
    tensors = {}
    for number, (name, shape) in enumerate(shapes.items()):
        chunks = np.zeros((1,) * len(shape), dw.CHUNK)
        chunks["object"], chunks["length"] = number, objects[number].size
        tensors[name] = dw.StoredTensor(
            name, "float32", tuple(shape), chunk_shape=tuple(shape), chunks=chunks
        )
    return dw.Checkpoint(folder.location, "raw", tensors, objects)


@dw.hookimpl
def weights_strategies():
    options = [dw.STAGES, dw.PAD_VOCAB, dw.Option("reverse", "true or false", bool, default=True)]
    return [dw.Strategy("backwards", ["tp"], backwards, options, False, "From the last rank")]


@dw.hookimpl
def weights_architectures():
    ends = {"first": {"embed": dw.EMBEDDING}, "last": {"head": dw.HEAD, "token_bias": dw.vocabulary(0)}}
    return [dw.Architecture("toy", [dw.Stack("h", "layers", LAYER)], defaults={"width": 8}, **ends)]


@dw.hookimpl
def weights_quantizations():
    return [dw.Quantization("pairs", ["pairs"], read_pairs)]


@dw.hookimpl
def weights_formats():
    return [dw.Format("raw", open_raw)]


@pytest.fixture(autouse=True)
def plugin():
    with dw.registry.registered(sys.modules[__name__]):
        yield


def test_all_four_hooks_serve_one_load(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "shapes.json").write_text(json.dumps(SHAPES))
    for name, array in TENSORS.items():
        array.tofile(tmp_path / name)
    shard = dw.load_rank(tmp_path, 0, strategy="backwards", tp=2, device="cpu")
    for name, array in TENSORS.items():
        dim = 1 if name in ("h.0.down.weight", "h.0.stack") else 0
        expected = array if name in ("h.0.norm", "h.0.shift") else np.split(array, 2, dim)[1]
        np.testing.assert_array_equal(shard[name], expected, name)
        np.testing.assert_array_equal(testing.take(array, shard.slices[name]), expected, name)
    assert shard.slices["h.0.shift"].add_after_reduce


def test_the_checks_for_authors():
    assert testing.check_strategy("backwards", {"reverse": False}, [dw.Layout(tp=2)]) == [dw.Layout(tp=2)]
    assert testing.check_architecture("toy", TENSORS, CONFIG) == [1, 2, 4]
    with pytest.raises(dw.PluginError, match="its norm spans the ranks"):
        testing.check_architecture("toy", TENSORS, CONFIG | {"wide_norm": True})
    assert testing.checkpoint_of(TENSORS, CONFIG).nbytes == sum(array.nbytes for array in TENSORS.values())
    assert testing.sample_roles()[0].needed_by == (0, 3)


def test_a_role_made_by_hand_is_cut():
    role = dw.Role("w", "float32", (8, 4), cut=dw.Cut(0, (dw.Block(8, 2, "heads"),)))
    assert role.slice(1, 1, 2) == dw.TensorSlice.of_box("w", "float32", (8, 4), ((4, 8), (0, 4)), rank=1)
