import threading

import pytest

import dask_weights as dw
from dask_weights.transfer.ledger import Ledger

SLICES = dw.Slices([dw.TensorSlice.of_box("w", "float32", (4, 5))])
FIRST, SECOND = {0: [(0, 15)]}, {1: [(0, 5)]}


def test_work_done_twice_does_not_stand_in_for_work_left_out():
    ledger = Ledger()
    for expected in ({0}, set()):
        with ledger.claim(FIRST) as numbers:
            assert numbers == expected
    with pytest.raises(dw.IntegrityError, match="Rank 3 holds 15 of the 20 elements of 'w'"):
        ledger.check(3, SLICES)
    with ledger.claim(FIRST | SECOND) as numbers:
        assert numbers == {1}
    ledger.check(3, SLICES)


def test_a_second_writer_waits_and_takes_over_what_the_first_failed_at():
    ledger, taken = Ledger(), []

    def second():
        with ledger.claim(FIRST) as numbers:
            taken.append(set(numbers))

    thread = threading.Thread(target=second)
    with pytest.raises(OSError), ledger.claim(FIRST):
        thread.start()
        thread.join(0.1)
        assert not taken
        raise OSError
    thread.join()
    assert taken == [{0}]
