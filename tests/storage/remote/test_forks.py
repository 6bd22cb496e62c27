import multiprocessing

import pytest

from tests.support.reading import DATA, fetch


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("place", ["http", "s3", "gcs", "azure"], indirect=True)
def test_a_process_forked_after_a_read_reads_through_fsspec(place):
    def read():
        storage = place.connect()
        assert fetch(storage, storage.stat("data")) == DATA
        return storage.client

    def child():
        assert read() == "fsspec"

    client = read()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0
    assert read() == client
