"""Evaluate one JavaScript expression in QuickJS, which has no files and no network.

Each megabyte of the variables that it reads gives it as much memory and time again. `urlEncode`
escapes all but letters, digits and `-_.~`. `isoNow` and `isoToday` are in UTC. Asgard does not
publish its own formats, so they may differ in detail.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from functools import cache
from importlib.resources import files
from typing import Any

from ..._extras import require
from .inputs import LARGEST_EXACT, Inputs, wanted_by
from .rounding import read_result

TIME_LIMIT_SECONDS = 2
MEMORY_LIMIT_MB = 128
_LONG_WHOLE = re.compile(r"(?<![\w$.])[0-9]{16,300}(?![\w.])")


@cache
def _runner() -> str:
    return files(__package__).joinpath("runner.js").read_text(encoding="utf-8")


def in_code(pattern: re.Pattern[str], source: str) -> Iterator[re.Match[str]]:
    """The matches outside texts and comments. Only there does an added `@` break the syntax."""
    quickjs = require("quickjs", "js")
    for match in pattern.finditer(source):
        marked = f"{source[: match.start()]}@{source[match.start() :]}".strip().removesuffix(";")
        try:
            quickjs.Context().eval("text => !new Function(text)")(f"return ({marked}\n)")
        except quickjs.JSException:
            yield match


class Expression:
    """Called with variables, it gives the expression's value. Each call has a new engine.

    A name in `unset` is `undefined`, and no error, for as long as no variable has it.
    """

    def __init__(self, source: str, unset: Collection[str] = ()) -> None:
        self._unset = json.dumps([name for name in unset if name in source])
        self._quickjs = require("quickjs", "js")
        self._source = source.strip().removesuffix(";")
        if not self._source:
            raise ValueError("the expression is empty")
        self._wanted = wanted_by(source)
        self._run(None)
        for number in in_code(_LONG_WHOLE, source):
            if int(number[0]) > LARGEST_EXACT and Decimal(float(number[0])) != int(number[0]):
                raise ValueError(f"JavaScript would round {number[0]}; write {number[0]}n")

    def __call__(self, variables: Mapping[str, Any]) -> Any:
        inputs = Inputs(variables, self._wanted)
        result = self._run(inputs)
        if result is None:  # it has read what it does not name, as with `globalThis[name]`
            inputs = Inputs(variables, None)
            result = self._run(inputs)
        return read_result(result, inputs)

    def _run(self, inputs: Inputs | None) -> Any:
        """With no inputs, only check the syntax."""
        variables = inputs.text if inputs else None
        gaps = json.dumps(inputs.gaps if inputs else [])
        # Both limits count again for each megabyte, so that the largest reply can be worked on.
        factor = 1 + (len(variables or "") + len(gaps)) // 1_000_000
        seconds = TIME_LIMIT_SECONDS * factor
        memory = MEMORY_LIMIT_MB * factor
        context = self._quickjs.Context()
        context.set_memory_limit(memory * 2**20)
        context.set_time_limit(seconds)
        try:
            return context.eval(_runner())(self._source, variables, gaps, self._unset)
        except self._quickjs.JSException as error:
            cause = str(error).split("\n    at ")[0].strip()
            if cause == "InternalError: interrupted":
                cause = f"the expression ran for more than {seconds} seconds"
            elif cause == "null" or "out of memory" in cause:
                cause = f"the expression threw null or used over {memory} MB"
            raise ValueError(cause) from None
