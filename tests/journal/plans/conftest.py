import pytest

from tests.journal.plans.desk import Desk
from tests.journal.shop import SHOP


@pytest.fixture
def make_desk(make_shop, url):
    """On SQLite its keys are never given out again, as on PostgreSQL."""

    def make(script="", **options):
        script = SHOP + script
        if "sqlite" in url:
            script = script.replace("SERIAL", "integer primary key autoincrement")
        return Desk(make_shop(script, **options))

    return make


@pytest.fixture
def desk(make_desk):
    return make_desk()
