import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import basic_indices

import dask_weights as dw
from tests.support.checkpoints import save
from tests.support.files import assert_same, flip, force_grids, random_bits
from tests.support.servers import shared_s3

TENSORS = {
    "cube": random_bits((7, 9, 10), ml_dtypes.bfloat16),
    "matrix": random_bits((64, 48), "float32"),
    "flags": random_bits((11,), "bool"),
    "scalar": np.array(2.5),
    "empty": np.zeros((3, 0), np.int8),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("lazy")
    with pytest.MonkeyPatch.context() as patch:
        force_grids(patch, {"cube": [(2, 4, 3)], "matrix": [(16, 16)], "empty": [(1, 1)]}, 4096)
        dw.convert(save(root / "plain", TENSORS), root / "store")
    return root


@pytest.mark.parametrize("form", ["plain", "store"])
@pytest.mark.parametrize("name", TENSORS)
@given(data=st.data())
def test_indexing_is_numpys(root, form, name, data):
    index = data.draw(basic_indices(TENSORS[name].shape, allow_newaxis=True))
    found, expected = dw.open(root / form)[name][index], TENSORS[name][index]
    assert type(found) is type(expected) and found.flags.c_contiguous
    assert_same({name: found}, {name: expected})


@pytest.mark.parametrize(
    ("index", "chunks"),
    [
        (np.s_[:, 16:32], 4),
        (np.s_[np.int64(-1)], 3),
        (np.s_[15:17, 15:17], 4),
        (np.s_[::-48, ::40], 4),
        (np.s_[-100:100:63, None, 0], 2),
        (np.s_[5:5], 0),
    ],
)
def test_only_the_chunks_that_an_index_touches_are_read(root, index, chunks):
    checkpoint = dw.open(root / "store")
    assert_same({"": checkpoint["matrix"][index]}, {"": TENSORS["matrix"][index]})
    assert checkpoint.stats.bytes_transferred == checkpoint.stats.bytes_verified == chunks * 16 * 16 * 4


@pytest.mark.parametrize(
    ("index", "kind", "message"),
    [
        (64, IndexError, "out of bounds"),
        ((0, 0, 0), IndexError, "too many"),
        ((..., ...), IndexError, "single ellipsis"),
        (np.s_[::0], ValueError, "zero"),
        (np.s_[:1.5], TypeError, "integers"),
        ([0, 1], IndexError, "with a list"),
        (np.ones(64, bool), IndexError, "with a ndarray"),
        (True, IndexError, "with a bool"),
        (1.0, IndexError, "with a float"),
    ],
)
def test_other_indices_are_refused_by_name(root, index, kind, message):
    with pytest.raises(kind, match=f"Cannot index matrix.*{message}"):
        dw.open(root / "plain")["matrix"][index]


@pytest.mark.parametrize("form", ["plain", "store"])
def test_a_dask_array_outlives_the_checkpoint_and_computes_on_workers(root, form, client):
    with dw.open(root / form) as checkpoint:
        arrays = {name: tensor.to_dask() for name, tensor in checkpoint.items()}
    assert arrays["cube"].chunks == (
        ((2, 2, 2, 1), (4, 4, 1), (3, 3, 3, 1)) if form == "store" else ((7,), (9,), (10,))
    )
    assert_same(client.gather(dict(zip(arrays, client.compute(list(arrays.values())), strict=True))), TENSORS)
    assert_same(
        {"": arrays["matrix"][::-5, 7].compute(scheduler="threads")}, {"": TENSORS["matrix"][::-5, 7]}
    )


def test_workers_read_a_private_bucket_and_nothing_shown_holds_its_keys(root, client):
    server = shared_s3()
    checkpoint = dw.open(server.upload(root / "store", "weights/lazy"), storage_options=server.options)
    array = checkpoint["matrix"].to_dask()
    assert_same({"": client.compute(array).result()}, {"": TENSORS["matrix"]})
    shown = repr(
        [checkpoint, checkpoint.describe(), checkpoint["matrix"], array, dict(array.__dask_graph__())]
    )
    assert "matrix" in shown and server.secret not in shown and server.key not in shown


def test_a_dask_array_is_verified_and_never_served_from_an_earlier_one(tmp_path, client):
    def array(value):
        return dw.open(save(tmp_path / "plain", {"w": np.full(4, value)}))["w"].to_dask()

    held = client.compute(array(1))
    assert held.result().tolist() == [1] * 4
    assert client.compute(array(2)).result().tolist() == [2] * 4

    dw.convert(tmp_path / "plain", tmp_path / "store")
    flip(tmp_path / "store/w/c.0", 0)
    with pytest.raises(dw.IntegrityError, match="'w'"):
        client.compute(dw.open(tmp_path / "store", retries=0)["w"].to_dask()).result()


def test_a_pickled_tensor_carries_no_other(root):
    packed = pickle.dumps(dw.open(root / "store", mirrors=[root / "store"])["matrix"])
    assert b"cube" not in packed
    assert_same({"": np.asarray(pickle.loads(packed))}, {"": TENSORS["matrix"]})
