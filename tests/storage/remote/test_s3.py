import pytest

import dask_weights as dw
from dask_weights.storage.base import AbsentOrDeniedError, StoredObject
from tests.support.reading import canned_server, everything_in, fetch, storage_at
from tests.support.servers import shared_s3


def options_for(endpoint, **more):
    keys = {"key": "first-key", "secret": "first-secret", "client_kwargs": {"region_name": "us-east-1"}}
    return {**keys, "endpoint_url": endpoint, **more}


def refusal(status, code, **headers):
    return status, headers, f"<Error><Code>{code}</Code><Message>first-secret</Message></Error>".encode()


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_only_the_fast_path_sends_its_own_requests(place, fast):
    place.connect().stat("data")
    (request,) = place.proxy.requests
    assert (request.headers["user-agent"] == "dask-weights") == fast


def test_wrong_keys_are_not_taken_for_absence(fast):
    storage = storage_at("s3://weights/m", shared_s3().options | {"secret": "mistyped-secret"}, fast=fast)
    for attempt in (storage.listdir, lambda: storage.stat("x")):
        with pytest.raises(dw.StorageError, match="403 SignatureDoesNotMatch") as caught:
            attempt()
        assert not isinstance(caught.value, dw.NotFoundError)
        assert shared_s3().key not in everything_in(caught.value)


def test_without_list_permission_a_403_may_mean_absent(fast):
    with canned_server(lambda *_: refusal(403, "AccessDenied")) as url:
        storage = storage_at("s3://bucket/m", options_for(url), fast=fast)
        assert storage.listdir() is None
        with pytest.raises(AbsentOrDeniedError):
            storage.stat("config.json")
        with pytest.raises(dw.StorageError) as caught:
            fetch(storage, StoredObject("weights", 9))
        assert not isinstance(caught.value, dw.NotFoundError)
        assert "first-secret" not in everything_in(caught.value)


def test_a_bucket_in_another_region_is_found(fast):
    def answer(path, headers):
        if "/eu-west-3/s3/" in headers["Authorization"]:
            return 200, {}, f"{headers['x-amz-request-payer']} {headers['x-amz-security-token']}".encode()
        return refusal(301, "PermanentRedirect", **{"x-amz-bucket-region": "eu-west-3"})

    with canned_server(answer) as url:
        options = options_for(url, requester_pays=True, token="session")
        assert storage_at("s3://bucket/m", options, fast=fast).read("x", 99) == b"requester session"


def test_expired_credentials_are_looked_up_again(fast, tmp_path, monkeypatch):
    def renew(key):
        (tmp_path / "keys").write_text(
            f"[test]\naws_access_key_id={key}\naws_secret_access_key=unimportant\n"
        )

    def answer(path, headers):
        renew("RENEWED")
        return (200, {}, b"ok") if "RENEWED" in headers["Authorization"] else refusal(400, "ExpiredToken")

    renew("OUTDATED")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    with canned_server(answer) as url:
        options = options_for(url, key=None, secret=None, profile="test")
        assert storage_at("s3://bucket/m", options, fast=fast).read("x", 9) == b"ok"


def test_a_public_bucket_is_read_unsigned(fast):
    with canned_server(lambda path, headers: (200, {}, f"{path} {headers['Authorization']}".encode())) as url:
        storage = storage_at("s3://bucket", options_for(url, anon=True), fast=fast)
        assert storage.read("x", 99) == b"/bucket/x None"


def test_settings_that_only_botocore_knows_turn_the_fast_path_off():
    def echo(path, headers):
        return 200, {}, f"{path} {headers['x-amz-expected-bucket-owner']}".encode()

    with canned_server(echo) as url, canned_server(echo) as proxy:
        owned = options_for(url, s3_additional_kwargs={"ExpectedBucketOwner": "7"})
        assert storage_at("s3://bucket", owned).read("x", 99) == b"/bucket/x 7"
        proxied = options_for(url, config_kwargs={"proxies": {"http": proxy}})
        assert storage_at("s3://bucket", proxied).read("x", 99) == f"{url}/bucket/x None".encode()
