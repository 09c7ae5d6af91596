"""Whatever is written, applying a plan leaves the rows that committing its attempt would have."""

import random

import pytest

from tests.journal.plans.desk import THREAD, Desk, statuses
from tests.journal.test_any_writes import schema, stored_form, write_at_random


def test_applying_a_plan_leaves_the_same_rows_as_committing_its_attempt(make_shop, url):
    check_seeds(make_shop(schema(url)), range(12))


@pytest.mark.slow
def test_the_same_holds_for_more_seeds(make_shop, url):
    check_seeds(make_shop(schema(url)), range(100, 160))


def check_seeds(shop, seeds):
    changed = 0
    for seed in seeds:
        write_at_random(shop, random.Random(-seed))  # so that each seed starts somewhere new
        before = stored_form(shop)

        def write(seed):
            write_at_random(shop, random.Random(seed))

        plain = Desk(shop)
        plain.graph(plain.worker(write), dry_run=False)
        (task,) = plain.start(seed)["tasks"]
        committed = stored_form(shop)
        shop.journal.undo(task["idempotency_key"])

        desk = Desk(shop)
        graph = desk.graph(desk.worker(write))
        desk.start(seed)
        graph.invoke(None, THREAD)
        assert stored_form(shop) == before, seed
        assert statuses(desk.approve(seed)) == ["done"] and len(desk.runs) == 1, seed
        assert stored_form(shop) == committed, seed
        changed += committed != before
    assert changed > len(seeds) / 3
