"""Show waiting plans: the disputed first, and then the rest by shape, from the rarest."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from ..._text import plural
from ...verify.plans.requests import PlannedChange, lines_of
from ...verify.report.redaction import REDACTED
from ..records import TaskRecord
from .blocks import Block, Heading, Line, Table
from .columns import Cell, cells_of, in_order, kind_of, unusual

_FEWEST_FOR_A_TABLE = 3
_WIDEST_TABLE = 160
_NO_VALUE = Cell("", None, True)


class _Waiting(NamedTuple):
    name: str
    task: TaskRecord


def plan_blocks(tasks: Sequence[TaskRecord], limit: int) -> Iterator[Block]:
    """`limit` is the most plans that are shown of one shape."""
    if not tasks:
        return
    titles = Counter(task["title"] for task in tasks)
    disputed = []
    by_shape = defaultdict[str, list[_Waiting]](list)
    for task in tasks:
        needs_id = task.get("named") or titles[task["title"]] > 1
        waiting = _Waiting(f"{task['title']} [{task['id']}]" if needs_id else task["title"], task)
        if "other_plan" in task:
            disputed.append(waiting)
        else:
            by_shape[_shape(task["plan"])].append(waiting)
    yield Heading(f"Waiting for approval: {plural(len(tasks), 'plan')}")
    if disputed:
        yield Heading(f"{plural(len(disputed), 'plan')} that a second worker did not confirm")
        for waiting in disputed[:limit]:
            yield from _both_plans(waiting)
        yield from _rest(len(disputed) - limit)
    for shape, group in sorted(by_shape.items(), key=lambda pair: len(pair[1])):
        yield Heading(f"{plural(len(group), 'plan')}: {shape}")
        yield from _of_one_shape(group, limit)
        yield from _rest(len(group) - limit)


def _shape(plan: Sequence[PlannedChange]) -> str:
    counts = ((kind, len(list(run))) for kind, run in groupby(in_order(plan), kind_of))
    kinds = (kind if count == 1 else f"{kind} ×{count}" for kind, count in counts)
    return ", ".join(kinds) or "no change"


def _rest(count: int) -> Iterator[Block]:
    if count > 0:
        yield Line(f"… and {count} more. Raise `limit` to see them.", 1)


def _introduction(waiting: _Waiting, is_marked: bool = False) -> Iterator[Block]:
    yield Line(waiting.name, 1, is_marked)
    for reason in waiting.task["proposal"]["reasons"]:
        yield Line(reason, 2)


def _listed(plan: Sequence[PlannedChange], depth: int, marked: Collection[int] = ()) -> list[Block]:
    return [
        Line(line, depth, position in marked, is_code=True)
        for position, change in enumerate(plan)
        for line in lines_of(change)
    ]


def _both_plans(waiting: _Waiting) -> Iterator[Block]:
    task = waiting.task
    yield from _introduction(waiting)
    own, others = task["proposal"].get("disputed", ([], []))
    if labels := _unlike_values(task, own, others):
        yield Line(f"Look at: {', '.join(labels)}", 2)
    yield Line("Its plan, which approval applies:", 2)
    yield from _listed(task["plan"], 3, own) or [Line("no change", 3, bool(others))]
    if own or others:
        yield Line("The second worker's:", 2)
        yield from _listed(task["other_plan"], 3, others) or [Line("no change", 3, True)]


def _unlike_values(task: TaskRecord, own: Sequence[int], others: Sequence[int]) -> list[str]:
    """The labels under which the disputed changes of both plans have a value, and not the same."""
    first = cells_of([task["plan"][position] for position in own])
    second = cells_of([task["other_plan"][position] for position in others])
    generated = task["proposal"]["generated"]
    keys = {f"{table}.{column}" for table in generated for column in generated[table]}
    shared = [label for label in first if label in second and label not in keys]
    unlike = [label for label in shared if first[label].text != second[label].text]
    return unlike or [label for label in shared if REDACTED in first[label].text]


def _of_one_shape(group: Sequence[_Waiting], limit: int) -> Iterator[Block]:
    plans = [cells_of(waiting.task["plan"]) for waiting in group]
    labels = dict.fromkeys(label for plan in plans for label in plan)
    columns = {label: [plan.get(label, _NO_VALUE) for plan in plans] for label in labels}
    varying = {label: c for label, c in columns.items() if len({cell.text for cell in c}) > 1}
    odd = {label: unusual(column) for label, column in varying.items()}
    marked = set[int]().union(*odd.values())
    order = sorted(range(len(group)), key=lambda position: position not in marked)[:limit]
    if marked:
        yield Line(f"{len(marked)} with an unusual value, marked and shown first.", 1)
    if len(group) < _FEWEST_FOR_A_TABLE or _width(group, varying) > _WIDEST_TABLE:
        for position in order:
            yield from _introduction(group[position], position in marked)
            if names := [label for label in odd if position in odd[label]]:
                yield Line(f"Unusual: {', '.join(names)}", 2, True)
            yield from _listed(group[position].task["plan"], 2)
        return
    for label in (label for label in columns if label not in varying):
        yield Line(f"In each: {label} {columns[label][0].text}", 1, is_code=True)
    rows = [[group[n].name, *(column[n].text for column in varying.values())] for n in order]
    cells = frozenset(
        (row, column)
        for column, label in enumerate(varying, 1)
        for row, position in enumerate(order)
        if position in odd[label]
    )
    yield Table(["Task", *varying], rows, marked=cells, depth=1)
    yield from _reasons(group)


def _width(group: Sequence[_Waiting], columns: Mapping[str, Sequence[Cell]]) -> int:
    widths = (max(len(label), *(len(c.text) for c in column)) for label, column in columns.items())
    return max(len(waiting.name) for waiting in group) + sum(width + 2 for width in widths)


def _reasons(group: Sequence[_Waiting]) -> Iterator[Block]:
    names = defaultdict[str, list[str]](list)
    for waiting in group:
        for reason in waiting.task["proposal"]["reasons"]:
            names[reason].append(waiting.name)
    for reason, own in names.items():
        yield Line(f"{'Each' if len(own) == len(group) else ', '.join(own)}: {reason}", 1)
