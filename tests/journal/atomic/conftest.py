import pytest

from tests.journal.atomic.jobs import STOCK
from tests.journal.shop import SHOP


@pytest.fixture
def shop(make_shop):
    return make_shop(SHOP + STOCK, counters=["stock.*.n"])
