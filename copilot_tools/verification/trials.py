"""Run a graph several times, each on a fresh world, and measure how reliable it is."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from math import comb
from statistics import fmean
from typing import Any
from uuid import uuid4

from .._text import printable
from ..verify.diff import Difference, Kind
from ..verify.paths import Ignore, Path, Unordered, show_path
from ..verify.report import Report, VerificationError
from ..verify.values import ABSENT
from ..verify.worlds import as_world
from .wrapper import Graph, with_verification


def pass_hat_k(results: Iterable[Iterable[bool | Report]], k: int) -> float:
    """pass^k: the chance that k trials of a task all pass, averaged over the tasks.

    `results` holds, for each task, the verdicts of its trials.

    >>> pass_hat_k([[True, True, True, False]], k=2)
    0.5
    """
    tasks = [[bool(verdict) for verdict in trials] for trials in results]
    if not tasks or not 1 <= k <= min(map(len, tasks)):
        raise ValueError(f"pass^{k} needs k of 1 or more, and at least k trials of every task.")
    return fmean(comb(sum(trials), k) / comb(len(trials), k) for trials in tasks)


@dataclass(frozen=True, repr=False)
class Trials:
    reports: list[Report]

    def pass_hat_k(self, k: int) -> float:
        return pass_hat_k([self.reports], k)

    @property
    def recurring(self) -> list[tuple[Kind, Path, int]]:
        """Each kind and path at which two or more trials differed, with how many."""
        found = Counter(
            place
            for report in self.reports
            for place in dict.fromkeys((d.kind, d.path) for d in report.differences)
        )
        return [(kind, path, count) for (kind, path), count in found.most_common() if count > 1]

    def __repr__(self) -> str:
        total = len(self.reports)
        rates = (f"pass^{k} {self.pass_hat_k(k):.2f}" for k in range(1, min(total, 8) + 1))
        lines = [f"{sum(map(bool, self.reports))} of {total} trials passed", "  ".join(rates)]
        lines += [f"{n} times {kind}: {show_path(path)}" for kind, path, n in self.recurring[:20]]
        return "\n".join(map(printable, lines))


def run_trials(
    make_graph: Callable[[Any], Graph],
    input: Any,
    *,
    k: int,
    world: Any = None,
    expected: Any = None,
    changes: Any = None,
    ignore: Ignore | None = None,
    unordered: Unordered | None = None,
) -> Trials:
    """Verify `k` runs on `input`, each on a fresh copy of `world`. The original is not touched.

    `make_graph` is given the copy, and returns a graph whose tools act on it. With no `world` it
    is given `None`, and the graph's state is compared. A run that raises or pauses has failed.
    The result has `.reports`, `.pass_hat_k(k)` and `.recurring`.

    >>> run_trials(build_agent, {"messages": "Refund A17"}, k=8, world=orders, changes=goal)
    ... # doctest: +SKIP
    """
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}.")
    source = None if world is None else as_world(world)
    reports = []
    for _ in range(k):
        with source.copy() if source else nullcontext() as fresh:
            graph = with_verification(
                make_graph(fresh.target if fresh else None),
                world=fresh,
                expected=expected,
                changes=changes,
                ignore=ignore,
                unordered=unordered,
                on_failure="raise",
            )
            reports.append(_trial(graph, deepcopy(input)))
    return Trials(reports)


def _trial(graph: Graph, input: Any) -> Report:
    try:
        state = graph.invoke(input, {"configurable": {"thread_id": str(uuid4())}})
    except VerificationError as failure:  # its report has the real values, not their JSON forms
        return failure.report
    except Exception as error:
        ending = f"raised {type(error).__name__}: {error}"
    else:
        if state.get("verification"):
            return Report.from_dict(state["verification"])
        ending = "paused"
    return Report([Difference("wrong", ("<run>",), ABSENT, "finished", ending)])
