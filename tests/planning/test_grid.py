import math

import pytest
from hypothesis import given, strategies as st

from dask_weights import plugins
from dask_weights.dtypes import ITEMSIZE
from dask_weights.models.casts import target_dtypes
from dask_weights.planning.grid import choose_grids
from dask_weights.testing import checkpoint_of
from tests.support.checkpoints import llama
from tests.support.planning import gpt2_shapes, llama_shapes, planned, shaped

MiB = 1 << 20
# Each with its valid tp up to 8, and the least mean size of a chunk.
MODELS = {
    "gpt2": (gpt2_shapes(2, 768, 12, 50257, 1024), [1, 2, 3, 4, 6], MiB * 2 // 5),
    "smollm2-135m": (llama_shapes(2, 576, 9, 3, 1536, 49152, tied=True), [1, 3], MiB // 2),
    "llama-3.2-1b": (llama_shapes(2, 2048, 32, 8, 8192, 128256, tied=True), [1, 2, 4, 8], MiB * 3 // 4),
    "llama-70b": (llama_shapes(2, 8192, 64, 8, 28672, 128256), [1, 2, 4, 8], MiB * 3 // 4),
    "prime-width": (llama_shapes(2, 4096, 32, 8, 8 * 1009, 32003), [1, 2, 4, 8], MiB // 4),
    "tiny": (llama(), [1, 2, 4], 512),
    "tiny-101": (llama(vocab=101), [1, 2, 4], 256),
    "tiny-gpt2": (gpt2_shapes(vocab=101), [1, 2, 4], 256),
}


def grids_of(tensors, config, tp_plan=None):
    checkpoint = checkpoint_of(tensors, config)
    return choose_grids(
        checkpoint, target_dtypes(checkpoint, None, plugins.precisions), plugins.catalog(), tp_plan
    )


def bytes_read(piece, chunk):
    """Whole chunks, edge padding included, for each part."""
    touched = sum(
        math.prod(
            (stop - 1) // step - start // step + 1 for (start, stop), step in zip(box, chunk, strict=True)
        )
        for box, _ in piece.parts
    )
    return touched * math.prod(chunk) * ITEMSIZE[piece.dtype]


@pytest.mark.parametrize("name", MODELS)
def test_every_valid_tp_reads_little_more_than_it_keeps_from_large_chunks(name):
    (tensors, config), sizes, least = MODELS[name]
    grids = grids_of(tensors, config)
    for tp in sizes:
        for slices in planned(tensors, config, tp=tp).slices:
            for piece in slices:
                assert bytes_read(piece, grids[piece.name].chunk_shape) <= 1.05 * piece.nbytes, (
                    tp,
                    piece.name,
                )
    whole = planned(tensors, config).slices[0]
    chunk_bytes = [math.prod(grids[piece.name].chunk_shape) * ITEMSIZE[piece.dtype] for piece in whole]
    assert max(chunk_bytes) <= MiB
    assert (
        whole.nbytes / sum(piece.nbytes / size for piece, size in zip(whole, chunk_bytes, strict=True))
        >= least
    )


@given(st.integers(8, 300_000))
def test_any_vocabulary_stays_within_the_bound(vocab):
    tensors, config = llama_shapes(1, 768, 24, 24, 96, vocab, tied=True)
    chunk = grids_of(tensors, config)["model.embed_tokens.weight"].chunk_shape
    for tp in (1, 2, 3, 4, 6, 8):
        for slices in planned(tensors, config, tp=tp).slices:
            piece = slices["model.embed_tokens.weight"]
            assert bytes_read(piece, chunk) <= 1.05 * piece.nbytes


@given(st.lists(st.sampled_from([0, 1, 3, 101, 1024, 4099, 1_000_003]), max_size=3))
def test_any_shape_of_an_unknown_family_gets_a_grid_with_little_padding(shape):
    tensors = shaped({"w": tuple(shape)})
    grid = grids_of(tensors, {})["w"]
    assert len(grid.chunk_shape) == len(shape)
    assert 1 <= math.prod(grid.chunk_shape) <= MiB // 2
    if all(shape):
        piece = planned(tensors, {}).slices[0][0]
        assert bytes_read(piece, grid.chunk_shape) <= 1.02 * piece.nbytes
        assert math.prod(grid.chunk_shape) >= min(math.prod(shape), MiB // 16)


def test_a_chunk_holds_one_expert_and_follows_a_tp_plan():
    grid = grids_of(shaped({"h.0.w": (4, 64, 32)}), {}, {"h.*.w": "packed_colwise"})["h.0.w"]
    assert grid == ((1, 4, 32), 1, 0)
