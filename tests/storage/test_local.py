import errno
import fcntl
import mmap
import os

import numpy as np
import psutil
import pytest
from hypothesis import given, strategies as st

import dask_weights as dw
from dask_weights.progress import TaskContext
from dask_weights.storage import columns, direct, local
from dask_weights.storage.mounts import DISKS, filesystem_type
from dask_weights.storage.versions import same_version
from tests.support.reading import DATA, MiB, fetch, retries, storage_at


@pytest.fixture
def file(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    storage = storage_at(tmp_path)
    return tmp_path / "data", storage, storage.stat("data")


@pytest.fixture(scope="module")
def unchanging(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    (folder / "data").write_bytes(DATA)
    return storage_at(folder)


def rewrite(path):
    """In place, and with the old modification time, as `rsync --inplace -t` would."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.write(DATA[::-1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [rewrite, lambda path: os.truncate(path, MiB + 5)])
def test_a_file_that_changes_in_mid_range_is_noticed_and_closed(file, change):
    path, storage, obj = file
    view = memoryview(bytearray(MiB))
    with pytest.raises(dw.SourceChangedError), storage.open_range(obj, 0, 2 * MiB, TaskContext()) as body:
        body.readinto(view)
        change(path)
        body.readinto(view)
    assert str(path) not in [opened.path for opened in psutil.Process().open_files()]


def test_another_host_compares_only_size_and_time():
    assert same_version("9-100@a@1-5", "9-100@b@2-6")
    assert not same_version("9-100@a@1-5", "9-100@a@2-5")
    assert not same_version("9-100@a@1-5", "9-101@b@1-5")


def test_a_named_pipe_is_refused_without_hanging(file):
    path, storage, obj = file
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(dw.StorageError, match="not a regular file"):
        fetch(storage, obj)


def test_a_passing_io_error_is_retried(file, monkeypatch):
    _, storage, obj = file
    failures, preadv, context = [errno.ESTALE] * 2, os.preadv, TaskContext()

    def flaky(*arguments):
        if failures:
            raise OSError(failures.pop(), "stale")
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", flaky)
    assert fetch(storage, obj, 0, 100, context) == DATA[:100]
    assert retries(context) == {"connection": 1}


def test_only_ranges_outside_the_page_cache_count_as_cold(file):
    with file[0].open("rb") as opened:
        fd, device = opened.fileno(), file[0].stat().st_dev
        if filesystem_type(device) not in DISKS:
            pytest.skip("the temporary folder is not on a local disk")
        assert not direct.is_cold(fd, device, 0, len(DATA))
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        assert not direct.is_cold(fd, 0, 0, len(DATA)), "an unknown filesystem is never read directly"
        # A very fast disk may answer a probe at once.
        assert any(direct.is_cold(fd, device, 0, len(DATA)) for _ in range(5))


@given(st.integers(0, MiB) | st.just(4096), st.lists(st.integers(1, 9000) | st.just(MiB // 2), max_size=4))
def test_direct_reads_give_the_same_bytes(unchanging, start, sizes):
    memory, at = memoryview(mmap.mmap(-1, len(DATA))), start
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "is_cold", lambda *_: True)
        patch.setattr(direct, "BUFFER_BYTES", 64 << 10)
        with unchanging.open_range(unchanging.stat("data"), start, len(DATA), TaskContext()) as body:
            for size in [*sizes, len(DATA) - start - sum(sizes)]:
                body.readinto(memory[at : at + size])
                at += size
    assert bytes(memory[start:]) == DATA[start:]
    assert (direct._buffers._lent, direct._buffers._free) == (0, [])


def test_a_refused_direct_read_falls_back(file, monkeypatch):
    preadv = os.preadv

    def refusing(fd, *arguments):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(fd, *arguments)

    monkeypatch.setattr(local, "is_cold", lambda *_: True)
    monkeypatch.setattr(os, "preadv", refusing)
    assert fetch(file[1], file[2]) == DATA


@given(st.integers(0, 9000), st.integers(1, 600), st.integers(0, 600), st.integers(1, 2500), st.booleans())
def test_gathering_equals_slicing(unchanging, start, run, gap, rows, mapped):
    into, context = memoryview(bytearray(rows * run)), TaskContext()
    with pytest.MonkeyPatch.context() as patch:
        if not mapped:
            patch.setattr(columns, "_libc", lambda: None)
        unchanging.gather(unchanging.stat("data"), start, run, run + gap, into, context)
    expected = np.frombuffer(DATA, "u1", rows * (run + gap), start).reshape(rows, -1)[:, :run]
    assert bytes(into) == expected.tobytes()
    assert context.drain()["source_bytes"] == rows * run


def test_truncation_under_a_gather_is_an_error_and_no_crash(file, monkeypatch):
    path, storage, obj = file

    def truncating(*arguments):
        os.truncate(path, 10_000)
        return columns.copy_mapped(*arguments)

    monkeypatch.setattr(local, "copy_mapped", truncating)
    monkeypatch.setattr(local, "filesystem_type", lambda _: "ext4")
    with pytest.raises(dw.SourceChangedError):
        storage.gather(obj, 0, 1024, 4096, memoryview(bytearray(512 * 1024)), TaskContext())
    assert str(path) not in {region.path for region in psutil.Process().memory_maps()}
