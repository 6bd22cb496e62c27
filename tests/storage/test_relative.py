import pytest

from dask_weights.storage.base import Location
from dask_weights.storage.relative import above, relative_url, resolved

COMMIT = "0" * 40


def at(url):
    return Location(url, url)


@pytest.mark.parametrize(
    ("store", "relative", "base"),
    [
        ("/no/such/run/v2", "../v1", "/no/such/run/v1"),
        ("/no-such-v2", "../no-such-v1", "/no-such-v1"),
        ("s3://bucket/v2", "../v1", "s3://bucket/v1"),
        ("s3://bucket/a/b/v2", "../../c/v 1", "s3://bucket/a/c/v 1"),
        ("https://host.invalid/a%20b/v2?key=1/2", "../v 1#", "https://host.invalid/a%20b/v%201%23?key=1/2"),
        (f"hf://org/name@{COMMIT}/v2", "../v1", f"hf://org/name@{COMMIT}/v1"),
        ("hf://buckets/org/name/v2", "../v1", "hf://buckets/org/name/v1"),
        ("memory://v2", "../v1", "memory://v1"),
        ("zip://run/v2::s3://bucket/all.zip", "../v1", "zip://run/v1::s3://bucket/all.zip"),
        ("simplecache::s3://bucket/v2", "../v1", "simplecache::s3://bucket/v1"),
    ],
)
def test_a_base_is_named_and_found_again(store, relative, base):
    assert relative_url(at(base), at(store)) == relative
    assert resolved(at(store), relative).url == base


@pytest.mark.parametrize(
    ("store", "top"),
    [
        ("s3://bucket/v2", "s3://bucket"),
        ("https://host.invalid/v2?key=1", "https://host.invalid?key=1"),
        (f"hf://org/name@{COMMIT}/v2", f"hf://org/name@{COMMIT}"),
        ("hf://buckets/org/name/v2", "hf://buckets/org/name"),
    ],
)
def test_no_base_lies_in_another_bucket_host_or_repository(store, top):
    root, names = above(at(store), 1)
    assert (root.url, names) == (top, ["v2"])
    assert above(at(store), 2) is None
    assert resolved(at(store), "../../../other/v1").url == store.replace("v2", "other/v1")


@pytest.mark.parametrize(
    "base", ["s3://other/v1", "gs://bucket/v1", "/bucket/v1", "s3://bucket", "s3://bucket/v2/in"]
)
def test_some_stores_have_no_relative_url(base):
    assert relative_url(at(base), at("s3://bucket/v2")) is None
