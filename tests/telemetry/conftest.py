import pytest

from tests.support.telemetry import chromium, tab


# Not for the whole session: Playwright keeps an event loop running in this thread until it stops.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with tab(browser) as page:
        yield page
