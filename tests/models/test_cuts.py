import numpy as np
import pytest
from hypothesis import given, strategies as st

import dask_weights as dw
from dask_weights.testing import take

blocks = st.lists(
    st.tuples(st.sampled_from([1, 2, 3, 4, 6, 8, 12]), st.integers(1, 3), st.booleans()),
    min_size=1,
    max_size=3,
)


def by_numpy(array, dim, blocks, groups, index, ways):
    """The part by np.split alone; ValueError where NumPy finds no equal division."""
    each = np.split(array, groups, dim)
    if groups % ways == 0:
        return np.split(array, ways, dim)[index]
    owners = np.split(np.arange(ways), groups)
    group = next(g for g, ranks in enumerate(owners) if index in ranks)
    sharers, place = len(owners[group]), index - owners[group][0]
    edges = np.cumsum([units * width for units, width, _ in blocks])[:-1]
    kept = []
    for block, (count, _, repeat) in zip(np.split(each[group], edges, dim), blocks, strict=True):
        units, numbers = np.split(block, count, dim), np.arange(count)
        if repeat and sharers > count and sharers % count == 0:
            numbers = np.repeat(numbers, sharers // count)
        kept += [units[n] for n in np.split(numbers, sharers)[place]]
    return np.concatenate(kept, dim)


@given(blocks, st.integers(1, 4), st.lists(st.integers(1, 3), max_size=2), st.data())
def test_any_cut_equals_numpys_or_is_refused_where_numpy_cannot_split(blocks, groups, others, data):
    dim = data.draw(st.integers(0, len(others)))
    cut = dw.Cut(dim, tuple(dw.Block(n * width, n, "units", repeat) for n, width, repeat in blocks), groups)
    shape = (*others[:dim], cut.features, *others[dim:])
    array = np.arange(np.prod(shape)).reshape(shape)
    role = dw.Role("w", "int64", shape, cut=cut)
    for ways in range(1, 13):
        for index in range(ways):
            try:
                expected = by_numpy(array, dim, blocks, groups, index, ways)
            except ValueError:
                with pytest.raises(dw.PlanError, match=f"Cannot cut w {ways} ways"):
                    role.slice(0, index, ways)
                break
            np.testing.assert_array_equal(take(array, role.slice(0, index, ways)), expected, strict=True)


@given(st.integers(1, 300), st.integers(1, 9), st.sampled_from([None, 1, 7, 64]))
def test_vocabulary_parts_join_to_the_vocabulary_and_then_zeros(vocab, ways, pad_to):
    array = np.arange(1, 2 * vocab + 1).reshape(vocab, 2)
    role = dw.Role(
        "w", "int64", array.shape, cut=dw.Cut(0, (dw.Block(vocab, vocab, "tokens"),), vocabulary=True)
    )
    parts = [take(array, role.slice(0, index, ways, pad_to=pad_to)) for index in range(ways)]
    joined = np.concatenate(parts)
    np.testing.assert_array_equal(joined[:vocab], array)
    assert not joined[vocab:].any()
    if pad_to:
        assert len(joined) == next(n for n in range(vocab, 10**4) if n % pad_to == 0 and n % ways == 0)
        assert len({len(part) for part in parts}) == 1
    else:
        assert (len(joined), len(parts[0])) == (vocab, np.ceil(vocab / ways))
