"""A dozen rules from τ-bench's airline policy, on its 200 recorded runs."""

import sys
from collections import Counter

from benchmarks.common import DATA, header, read_data, row
from copilot_tools import verify_state
from copilot_tools.verify import Allow, AtMost, Forbid, Number, Require, Where

YESTERDAY = "2024-05-14T15:00:00"  # the policy's clock is a day later
EDITABLE = "flights", "cabin", "passengers", "total_baggages", "nonfree_baggages", "payment_history"


def airline_rules(start):
    def edits(changes, field):
        """The reservations in which `field` changes, as they were, each with its change."""
        own = (c for c in changes if c.path[0] == "reservations" and c.path[2:3] == (field,))
        return [(start["reservations"][change.path[1]], change) for change in own]

    def statuses(booking):
        flights = booking["flights"]
        return {start["flights"][f["flight_number"]]["dates"][f["date"]]["status"] for f in flights}

    def is_upgraded(booking, changes):
        """τ-bench's tool charges for a new cabin and does not store it, so only prices show it."""
        own = [change for other, change in edits(changes, "flights") if other is booking]
        return own and all(c.path[-1] == "price" and c.after > c.before for c in own)

    def may_cancel(changes):
        return all(
            booking["created_at"] >= YESTERDAY
            or booking["cabin"] == "business"
            or is_upgraded(booking, changes)
            or booking["insurance"] == "yes"
            or "cancelled" in statuses(booking)
            for booking, _ in edits(changes, "status")
        )

    def keeps_basic_flights(changes):
        return all(
            booking["cabin"] != "basic_economy"
            for booking, change in edits(changes, "flights")
            if change.path[-1] != "price"
        )

    def keeps_passengers(changes):
        ops = Counter(change.op for _, change in edits(changes, "passengers"))
        return ops["insert"] == ops["delete"]

    def keeps_bags(changes):
        return all(change.after > change.before for _, change in edits(changes, "total_baggages"))

    few = Where(lambda passengers: len(passengers) <= 5, "five at most")
    return [
        Forbid("flights"),
        Allow("reservations.*", ops="insert", to={"passengers": few}),
        *(Allow(f"reservations.*.{field}") for field in EDITABLE),
        Allow("reservations.*.status", to="cancelled"),
        Allow("users.*.reservations", ops="insert"),
        Allow("users.*.payment_methods", ops=["update", "delete"]),
        Allow("users.*.payment_methods.certificate_*", to={"amount": Number(at_most=500)}),
        AtMost(1, "users.*"),
        Require(may_cancel, "Cancel only in a day, in business, upgraded, insured, or if we did."),
        Require(keeps_passengers, "The number of passengers cannot change."),
        Require(keeps_basic_flights, "Basic economy flights cannot be changed."),
        Require(keeps_bags, "Bags can be added, and not removed."),
    ]


def final_state(start, run):
    return {name: table | run["actual_records"].get(name, {}) for name, table in start.items()}


def stopped(start, runs):
    """For each kind of run, how many break a rule, and how many there are."""
    rules, broken, counts = airline_rules(start), Counter(), Counter()
    for run in runs:
        kind = "side effects" if run["side_effects"] else "other faults"
        kind = "correct" if run["state_matches"] else kind
        counts[kind] += 1
        broken[kind] += not verify_state(start=start, final=final_state(start, run), rules=rules)
    return {kind: (broken[kind], counts[kind]) for kind in sorted(counts)}


if __name__ == "__main__":
    if DATA.is_dir():
        header("Runs", "Count", "Break a rule")
        for kind, (broken, count) in stopped(*read_data(DATA / "tau_airline")).items():
            row(kind, count, broken)
    else:
        print("Skipped the airline: set COPILOT_TOOLS_TEST_DATA.", file=sys.stderr)
