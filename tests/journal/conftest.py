import pytest

from tests.journal.shop import SHOP, Shop


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    """An empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/shop.db"
    return request.getfixturevalue("postgres").replace("postgresql:", "postgresql+psycopg:")


@pytest.fixture
def make_shop(url):
    """Make a database with a journal from a script, or from one for each kind of database."""
    shops = []

    def make(script=SHOP, *, sqlite="", postgres="", **options):
        shops.append(Shop(url, script + (sqlite if "sqlite" in url else postgres), **options))
        return shops[-1]

    yield make
    for shop in shops:
        shop.engine.dispose()


@pytest.fixture
def shop(make_shop):
    return make_shop()
