"""Set plans of one shape side by side, and find the values that stand out among them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import isfinite
from statistics import median
from typing import Any, NamedTuple

from ...verify.plans.requests import PlannedChange, changed_fields, is_call, value_text

_FEWEST_FOR_A_NORM = 5
_USUAL_SHARE = 0.8
_TIMES_THE_MEDIAN = 10


class Cell(NamedTuple):
    """One value of a plan."""

    text: str
    value: Any
    is_written: bool
    """Or else it is another value of an updated row."""


def kind_of(change: PlannedChange) -> str:
    """Such as `update orders (status)`. A plan's shape is the kinds of its changes."""
    if is_call(change):
        return f"call {change['path'][1]}"
    kind = f"{change['op']} {change['path'][0]}"
    return f"{kind} ({', '.join(changed_fields(change))})" if change["op"] == "update" else kind


def in_order(plan: Sequence[PlannedChange]) -> list[PlannedChange]:
    """The rows by kind, so that plans of one shape line up, and the calls as they are sent."""
    rows = sorted((change for change in plan if not is_call(change)), key=kind_of)
    return [*rows, *filter(is_call, plan)]


def cells_of(plan: Sequence[PlannedChange]) -> dict[str, Cell]:
    """Each value of the plan, under a label that is the same in all plans of its shape."""
    ordered = in_order(plan)
    names = [change["path"][1 if is_call(change) else 0] for change in ordered]
    counts = Counter(names)
    numbers = Counter[str]()
    cells: dict[str, Cell] = {}
    for name, change in zip(names, ordered, strict=True):
        numbers[name] += 1
        prefix = f"{name}#{numbers[name]}" if counts[name] > 1 else name
        cells |= {f"{prefix}.{field}": cell for field, cell in _cells(change)}
    return cells


def _cells(change: PlannedChange) -> Iterator[tuple[str, Cell]]:
    written = changed_fields(change)
    for field, value in (change["after"] or change["before"] or {}).items():
        text = value_text(value)
        if change["op"] == "update" and field in written:
            text = f"{value_text(change['before'][field])} → {text}"
        yield field, Cell(text, value, field in written)


def unusual(column: Sequence[Cell]) -> set[int]:
    """The positions of values that differ from what most have, or are far larger than most."""
    if len(column) < _FEWEST_FOR_A_NORM:
        return set()
    ((usual, count),) = Counter(cell.text for cell in column).most_common(1)
    if count >= _USUAL_SHARE * len(column):
        return {position for position, cell in enumerate(column) if cell.text != usual}
    numbers = {n: x for n, cell in enumerate(column) if (x := _number(cell)) is not None}
    if len(numbers) < _USUAL_SHARE * len(column):
        return set()
    middle = median(numbers.values())
    odd = {
        n for n, x in numbers.items() if x * middle < 0 or abs(x) > _TIMES_THE_MEDIAN * abs(middle)
    }
    odd |= set(range(len(column))) - numbers.keys()
    return odd if len(column) - len(odd) >= _USUAL_SHARE * len(column) else set()


def _number(cell: Cell) -> float | None:
    """JSON holds a decimal as text."""
    with suppress(TypeError, ValueError, OverflowError):
        if cell.is_written and isfinite(number := float(cell.value)):
            return number
    return None
