import pytest
from langgraph.checkpoint.memory import InMemorySaver

from tests.attempts.effects.hosts import Outside


@pytest.fixture
def outside():
    return Outside()


@pytest.fixture
def saver():
    return InMemorySaver()
