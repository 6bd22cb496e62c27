from html.parser import HTMLParser

import pytest
from hypothesis import given, strategies as st

from dask_weights.text import byte_size, duration, html_table, printable
from tests.support.telemetry import AWKWARD


def test_ordinary_names_are_left_alone():
    assert printable("modèle.层.0 [x]") == "modèle.层.0 [x]"


def test_what_a_terminal_would_act_on_is_spelled_out():
    assert printable("a\x1b[31m\n\x9b\u202eb\ud800") == r"a\x1b[31m\n\x9b\u202eb\ud800"


@given(st.text() | st.just(AWKWARD))
def test_a_table_holds_any_name_as_text(name):
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = text.append
    parser.feed(html_table([name], [[name]]))
    assert tags == ["table", "thead", "tr", "th", "tbody", "tr", "td"]
    assert "".join(text) == printable(name) * 2
    assert "".join(text).isprintable()


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [(0, "0 B"), (999, "999 B"), (1536, "1.50 KiB"), (1023 * 2**10, "1.00 MiB"), (2**52, "4096 TiB")],
)
def test_sizes(nbytes, text):
    assert byte_size(nbytes) == text


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.0123, "12 ms"), (0.9999, "1.0 s"), (59.99, "1 min 0 s"), (7300, "2 h 1 min")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text
