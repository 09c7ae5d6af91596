"""Run a graph several times, each on a fresh world, and measure how reliable it is."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from contextvars import copy_context
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from math import comb
from statistics import fmean
from typing import Any
from uuid import uuid4

from .._errors import SetupError
from .._langgraph.graphs import Graph, bound_tools, needs_async
from .._langgraph.interrupts import INTERRUPT_KEY
from .._services.reading import read_error
from .._services.wrapping import described, without_keys
from .._text import plural, printable, shorten
from ..agent.modes import TOOL_NAME
from ..verify.diff.differ import Difference, Kind
from ..verify.diff.paths import Ignore, Path, Redact, Unordered, show_path
from ..verify.diff.values import ABSENT
from ..verify.replays import MakeTools, with_reference
from ..verify.report.redaction import Redactor
from ..verify.report.result import Report, VerificationError, redacted
from ..verify.rules.files import Rules
from ..verify.spec import Spec
from ..verify.worlds import as_world
from .verifier import RunVerifier
from .wrapper import wrap

_RUN = ("<run>",)


def pass_hat_k(results: "Trials | Iterable[Iterable[Any]]", k: int) -> float:
    """pass^k: the chance that k trials of a task all pass, averaged over the tasks.

    Args:
        results: For each task, what `run_trials` returned, or else the verdicts or reports of its
            trials. The `Trials` of one task may also be given alone.
        k: How many trials must all pass.

    >>> pass_hat_k([[True, True, True, False]], k=2)
    0.5
    """
    listed = [results] if isinstance(results, Trials) else results
    tasks = [list(map(_has_passed, trials)) for trials in listed]
    if not tasks or not 1 <= k <= min(map(len, tasks)):
        raise ValueError(f"pass^{k} needs k of 1 or more, and at least k trials of every task.")
    return fmean(comb(sum(trials), k) / comb(len(trials), k) for trials in tasks)


def _has_passed(verdict: Any) -> bool:
    """A stored report, a text or a score of 0.5 is true to Python, and is no pass."""
    if isinstance(verdict, Mapping) and "passed" in verdict:
        verdict = verdict["passed"]
    if not isinstance(verdict, Report) and verdict not in (True, False, None):
        shown = shorten(repr(verdict), 80)
        raise TypeError(f"A trial's verdict is true, false or a report, not {shown}.")
    return bool(verdict)


@dataclass(frozen=True, repr=False)
class Trials:
    """What `run_trials` returns. It is true only if every trial passed.

    Print it for a summary, or iterate over it for the reports.

    Args:
        reports: The report of each trial, in order.

    >>> from copilot_tools import verify_state
    >>> Trials([verify_state(start={"n": 0}, final={"n": n}, changes={"n": 1}) for n in (0, 1)])
    1 of 2 trials passed
    pass^1 0.50  pass^2 0.00
    """

    reports: list[Report]

    def __bool__(self) -> bool:
        return bool(self.reports) and all(self.reports)

    def __iter__(self) -> Iterator[Report]:
        return iter(self.reports)

    def __len__(self) -> int:
        return len(self.reports)

    def pass_hat_k(self, k: int) -> float:
        """The chance that `k` of these trials, drawn at random, all passed.

        >>> from copilot_tools import Report, Trials
        >>> Trials([Report([]), Report([])]).pass_hat_k(2)
        1.0
        """
        return pass_hat_k([self.reports], k)

    @property
    def recurring(self) -> list[tuple[Kind, Path, int]]:
        """Each kind and path at which two or more trials differed, with how many.

        >>> from copilot_tools import Trials, verify_state
        >>> Trials([verify_state(start={"n": 0}, final={"n": 1})] * 2).recurring
        [('side_effect', ('n',), 2)]
        """
        each = (dict.fromkeys((d.kind, d.path) for d in r.differences) for r in self.reports)
        found = Counter(difference for differences in each for difference in differences)
        return [(kind, path, count) for (kind, path), count in found.most_common() if count > 1]

    def __repr__(self) -> str:
        total = len(self.reports)
        rates = (f"pass^{k} {self.pass_hat_k(k):.2f}" for k in range(1, min(total, 8) + 1))
        lines = [f"{sum(map(bool, self.reports))} of {total} trials passed", "  ".join(rates)]
        endings = Counter(d.actual for r in self.reports for d in r.differences if d.path == _RUN)
        lines += [
            f"{plural(n, 'trial')} {shorten(ending, 500)}" for ending, n in endings.most_common(20)
        ]
        recurring = [found for found in self.recurring if found[1] != _RUN]
        lines += [f"{n} times {kind}: {show_path(path)}" for kind, path, n in recurring[:20]]
        warnings = dict.fromkeys(warning for report in self.reports for warning in report.warnings)
        lines += [f"Warning: {warning}" for warning in list(warnings)[:20]]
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
    redact: Redact = (),
    reference: Iterable[Any] | None = None,
    make_tools: MakeTools | None = None,
    rules: Rules = (),
) -> Trials:
    """Verify `k` runs on one input, each on a fresh copy of the world.

    The original world is not touched. A run that raises or pauses has failed, and the summary says
    why. A graph with an async tool or node is run with `ainvoke`. The calls of an `effect` are
    compared as changes, and are never sent.

    Args:
        make_graph: Given the copy, returns a graph whose tools act on it. With no `world` it is
            given `None`, and the graph's state is compared.
        input: The graph's input.
        k: How many runs to make.
        world, expected, changes, ignore, unordered, redact, rules: As in `with_verification`.
        reference: The calls of a correct run, as in `replay`. What they leave is expected.
        make_tools: The tools for those calls, as in `replay`. By default they are taken from one
            more graph that `make_graph` builds.

    >>> from copilot_tools import task_workers
    >>> def make_graph(stock):
    ...     return task_workers(lambda state: stock.update(tea=10))
    >>> run_trials(make_graph, {"tasks": ["Restock"]}, k=2, world={"tea": 0}, changes={"tea": 10})
    2 of 2 trials passed
    pass^1 1.00  pass^2 1.00
    """
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}.")
    spec = Spec.of(expected, changes, ignore, unordered, redact, rules)
    source = None if world is None else as_world(world)
    if reference is not None and source is None:
        raise ValueError("A `reference` needs a `world` for its calls to act on.")
    if source is not None:
        tools = make_tools or (lambda copy: bound_tools(make_graph(copy)))
        spec = with_reference(source._adapt(spec), reference, source, tools, {TOOL_NAME})
    reports = []
    with _OneLoop() as loop:
        for _ in range(k):
            with source.copy() if source else nullcontext() as fresh:
                inner = make_graph(fresh.target if fresh else None)
                graph = wrap(inner, RunVerifier(fresh, spec, is_trial=True), on_failure="raise")
                redactor = Redactor(spec.redacted)
                redactor.learn(fresh._read(spec, []) if fresh and redactor else input)
                invoke = partial(loop.run, graph.ainvoke) if needs_async(inner) else graph.invoke
                reports.append(redacted(_trial(invoke, deepcopy(input)), redactor))
    return Trials(reports)


class _OneLoop(ExitStack):
    """One event loop for all trials, since an async client stays bound to the first that it meets.

    It has a thread of its own, because the caller's may have a loop already, as in Jupyter.
    """

    def __init__(self) -> None:
        super().__init__()
        self._thread = self.enter_context(ThreadPoolExecutor(1))
        self._runner = asyncio.Runner()
        self.callback(lambda: self._thread.submit(self._runner.close).result())

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        work = partial(self._runner.run, function(*args), context=copy_context())
        return self._thread.submit(work).result()


def _trial(invoke: Callable[..., Any], input: Any) -> Report:
    try:
        state = invoke(input, {"configurable": {"thread_id": str(uuid4())}})
    except VerificationError as failure:  # its report has the real values, not their JSON forms
        return failure.report
    except Exception as error:
        # These are no fault of the agent's, so they must not be scored.
        if isinstance(error, SetupError) or read_error(error).is_locked_out:
            raise
        ending = f"raised {without_keys(described(error))}"
    else:
        if state.get("verification") and not state.get(INTERRUPT_KEY):
            return Report.from_dict(state["verification"])
        ending = "paused"
    return Report([Difference("wrong", _RUN, ABSENT, "finished", ending)])
