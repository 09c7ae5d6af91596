"""What judging rules adds to a diff, and to a transaction on the journal."""

import json
import sys
from functools import partial
from statistics import median

from benchmarks.airline import airline_rules, final_state
from benchmarks.common import DATA, header, read_data, row, seconds
from benchmarks.journal import (
    DurablePostgres,
    assert_all_done,
    installed,
    refund,
    refund_current,
    refund_task,
    shop,
)
from copilot_tools import task_workers, verify_state
from copilot_tools.verify import Allow, Ask, AtMost, Forbid, Number

SHOP_RULES = [
    Allow("orders.*.status", to="refunded"),
    Allow("orders.*.views"),
    Allow("refunds.*", ops="insert", to={"amount": Number(above=0)}),
    Forbid("orders", ops="delete"),
    AtMost(50, "refunds.*"),
    Ask("refunds.*", to={"amount": Number(above=500)}),
]


def compare(name, with_rules, without, calls=1):
    """The median ratio of 41 alternating turns. Each function gives the seconds that it took."""
    times = [(with_rules(), without()) for _ in range(41)]
    bare = median(other for _, other in times) / calls
    row(name, f"{bare * 1e3:.2f}", f"{median(own / other for own, other in times):.2f}x")


def diffs():
    start, runs = read_data(DATA / "tau_airline")
    run = max(runs, key=lambda run: len(json.dumps(run["actual_records"])))
    final, expected = (json.loads(json.dumps(final_state(start, run))) for _ in range(2))
    rules, verify = airline_rules(start), partial(verify_state, start=start, final=final)

    def timed(**options):
        return partial(seconds, partial(verify, **options))

    compare(
        "The airline's diff: rules in place of `expected`",
        timed(rules=rules),
        timed(expected=expected),
    )
    for name, value in {"changes": run["actual_records"], "expected": expected}.items():
        goal = {name: value}
        compare(f"The same, with rules beside `{name}`", timed(rules=rules, **goal), timed(**goal))


def transactions(name, server):
    def turn(engine, journal, rules):
        with journal.scope(f"turn {next(turns)}", rules=rules):
            return seconds(lambda: [refund(engine, order) for order in range(1, 51)])

    turns = iter(range(1000))
    with shop(server, 1000) as (engine, _):
        both = (partial(turn, engine, installed(engine), rules) for rules in (SHOP_RULES, []))
        compare(f"A bare transaction on {name}", *both, calls=50)


def tasks(name, server):
    def turn(engine, journal, rules):
        job = [refund_task(next(orders)) for _ in range(10)]
        graph = task_workers(
            partial(refund_current, engine), world=journal, rules=rules, repeatable=True
        )
        return seconds(lambda: assert_all_done(graph.invoke({"tasks": job})))

    orders = iter(range(1, 1000))
    with shop(server, 1000) as (engine, _):
        both = (partial(turn, engine, installed(engine), rules) for rules in (SHOP_RULES, []))
        compare(f"A checked task on {name}", *both, calls=10)


def main():
    header("Work", "Without rules, ms", "With rules")
    if DATA.is_dir():
        diffs()
    else:
        print("Skipped the airline database: set COPILOT_TOOLS_TEST_DATA.", file=sys.stderr)
    with DurablePostgres() as server:
        for measure in (transactions, tasks):
            measure("SQLite", None)
            measure("PostgreSQL", server)


if __name__ == "__main__":
    main()
