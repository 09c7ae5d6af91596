import pytest
from sqlalchemy import make_url

from tests.conftest import unavailable
from tests.journal.shop import BEHIND_A_PROXY, SHOP, Shop
from tests.servers import PgBouncer


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    """An empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/shop.db"
    url = request.getfixturevalue("postgres").replace("postgresql:", "postgresql+psycopg:")
    if request.param == "postgres":
        return url
    port = request.getfixturevalue("proxy_port")
    return f"{make_url(url).set(port=port)}?application_name={BEHIND_A_PROXY}"


@pytest.fixture
def proxy_port(postgres_server):
    if not PgBouncer.program():
        unavailable("PgBouncer is not installed")
    with PgBouncer(postgres_server) as proxy:
        yield proxy.port


@pytest.fixture(params=[True, False], ids=["atomic", "undone"])
def atomic(request):
    """Each way in which workers make an attempt."""
    return request.param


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
