import pytest

from tests.support.browser import chromium
from tests.support.outages import MortalServer
from tests.support.servers import PUPPET


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    from tests.page.visiting import visit  # It needs Playwright, without which only these tests are skipped.

    with visit(browser, server) as page:
        yield page


@pytest.fixture(scope="module")
def shared_mortal(tmp_path_factory):
    with MortalServer(tmp_path_factory.mktemp("state"), "tabletop", PUPPET) as server:
        yield server


@pytest.fixture
def mortal(shared_mortal):
    yield shared_mortal
    shared_mortal.close_sessions()
