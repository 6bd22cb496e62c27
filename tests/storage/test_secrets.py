import logging
import pickle

import pytest

import dask_weights as dw
from dask_weights.storage.secrets import redact, remember_all
from tests.support.reading import everything_in, storage_at


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://me:p@ss@host/a?X-Amz-Signature=1&b=2: no", "at https://host/a: no"),
        ("url='http://h/a?sig=1', then", "url='http://h/a', then"),
        ("GET /a?x=1&X-Amz-Security-Token=abc HTTP", "GET /a?x=1&X-Amz-Security-Token=*** HTTP"),
        ("Authorization: Bearer abc.def.ghi", "Authorization: Bearer ***"),
        ("bad hf_" + "x" * 34, "bad ***"),
        ("hf://gpt2@main, abfs://box@me.dfs.net/a", "hf://gpt2@main, abfs://box@me.dfs.net/a"),
        ("hf://me:pass@org/name, ftp://token@host", "hf://org/name, ftp://host"),
        ("hf://org/name@main and /a/what?.json", "hf://org/name@main and /a/what?.json"),
    ],
)
def test_credentials_are_known_by_their_form(text, shown):
    assert redact(text) == shown


def test_credentials_in_options_are_hidden_wherever_they_turn_up():
    options = {"client_kwargs": {"aws_secret_access_key": "wJalrXUtn", "region_name": "eu-west-3"}}
    remember_all("ftp://me:hunter%32x@host", options)
    assert redact("wJalrXUtn in eu-west-3, hunter2x") == "*** in eu-west-3, ***"
    remember_all("az://box", {"connection_string": "AccountName=me;AccountKey=c2VjcmV0==;EndpointSuffix=x"})
    assert redact("bad key c2VjcmV0==") == "bad key ***"


@pytest.mark.parametrize("fault", ["403", "503", "reset", "redirect"])
def test_a_failure_shows_no_credential(web, fast, fault, caplog):
    caplog.set_level(logging.DEBUG)
    web.proxy.reset(redirect_to=web.other.url)
    web.proxy.script(fault, forever=True)
    web.other.script("reset", forever=True)
    url = web.url.replace("//", "//me:PRIVATE1@") + "?anything=PRIVATE2"
    storage = storage_at(url, {"headers": {"X-Custom": "PRIVATE3"}}, fast=fast, retries=1)
    with pytest.raises(dw.StorageError, match=f"{web.url}/data") as caught:
        storage.stat("data")
    shown = (
        everything_in(caught.value) + repr(pickle.dumps(caught.value)) + repr(storage.location) + caplog.text
    )
    assert "PRIVATE" not in shown
    assert "proxy-signature" not in shown


def test_a_header_that_cannot_be_sent_is_not_quoted(web, fast):
    with pytest.raises(dw.ConfigError, match="X-Custom") as caught:
        storage_at(web.url, {"headers": {"X-Custom": "PRIVATE4\n"}}, fast=fast)
    assert "PRIVATE" not in everything_in(caught.value)
