"""Tell whether a node had done nothing but call a model when that call raised.

A graph goes on from the top of that node, and no callback reports on plain Python. The error's
traceback does show where in its source the node stood, and so what may have run. Whatever is not
known to be harmless counts as work.
"""

import ast
import json
import linecache
import logging
import sys
from contextlib import suppress
from types import FrameType, TracebackType
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.output_parsers import BaseOutputParser
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import RunnableSequence, RunnableSerializable, RunnableWithFallbacks

from .._langgraph.graphs import unbound
from .._langgraph.user_code import EDGE_MODULE, chain_steps
from ..tasks.helpers import get_current_task

_FRAMEWORKS = {"copilot_tools", "langchain", "langchain_core", "langgraph", "langsmith", "tenacity"}
_HARMLESS_FUNCTIONS = (str, list, dict, len, print, json.dumps, get_current_task)
_FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_COMPREHENSION = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
# In one of these, what is written after a call may have run before it, or after it raised.
_OUT_OF_ORDER = ast.For | ast.AsyncFor | ast.While | ast.Try | ast.TryStar | _COMPREHENSION


def only_calls_models(runnable: Any) -> bool:
    """Whether it is a model, a prompt or a parser, or is made of nothing else."""
    runnable = unbound(runnable)
    if isinstance(runnable, RunnableSequence):
        return all(map(only_calls_models, runnable.steps))
    if isinstance(runnable, RunnableWithFallbacks):
        return all(map(only_calls_models, runnable.runnables))
    return isinstance(runnable, BaseLanguageModel | BasePromptTemplate | BaseOutputParser)


def was_first_act(error: BaseException) -> bool:
    """Whether all that ran on the way to a model's error is known to be harmless."""
    place = error.__traceback__
    # The source may be missing, as at the prompt, or a name in it may not be known.
    with suppress(Exception):
        while place and not isinstance(place.tb_frame.f_locals.get("self"), BaseLanguageModel):
            if _has_acted(place):
                return False
            place = place.tb_next
        return place is not None
    return False


def _has_acted(place: TracebackType) -> bool:
    frame = place.tb_frame
    module = frame.f_globals.get("__name__", "")
    if module.partition(".")[0] not in _FRAMEWORKS | sys.stdlib_module_names:
        return any(_is_an_act(node, frame) for node in _may_have_run(place))
    # A conditional edge runs after its node, and a chain may have run its other steps.
    runnable = frame.f_locals.get("self")
    if steps := chain_steps(runnable):
        return not all(map(only_calls_models, steps[:-1]))
    is_composed = isinstance(runnable, RunnableSerializable)
    return module == EDGE_MODULE or (is_composed and not only_calls_models(runnable))


def _may_have_run(place: TracebackType) -> list[ast.AST]:
    """The parts of a function that may have run by the time that it stood here."""
    code = place.tb_frame.f_code
    line, end_line, column, end_column = list(code.co_positions())[place.tb_lasti // 2]
    source = "".join(linecache.getlines(code.co_filename, place.tb_frame.f_globals))
    located = [node for node in ast.walk(ast.parse(source)) if hasattr(node, "end_lineno")]
    around: list[Any] = [
        node
        for node in located
        if _start(node) <= (line, column) and (end_line, end_column) <= _end(node)
    ]
    function = [node for node in around if isinstance(node, _FUNCTION)][-1]
    body = function.body if isinstance(function.body, list) else [function.body]
    parts = [node for part in body for node in ast.walk(part) if hasattr(node, "end_lineno")]
    if any(isinstance(node, _OUT_OF_ORDER) for node in around[around.index(function) :]):
        return parts
    statement = [node for node in around if isinstance(node, ast.stmt)][-1]
    # The call that raised is judged by the next frame, and the calls around it never began.
    unfinished = [*around, around[-1].value if isinstance(around[-1], ast.Await) else None]
    return [node for node in parts if _start(node) < _end(statement) and node not in unfinished]


def _start(node: Any) -> Any:
    return node.lineno, node.col_offset


def _end(node: Any) -> Any:
    return node.end_lineno, node.end_col_offset


def _is_an_act(node: ast.AST, frame: FrameType) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Global | ast.Nonlocal)
    called = _value_of(node.func, frame)
    owner = getattr(called, "__self__", None)
    return not (
        only_calls_models(owner)
        or isinstance(owner, str | logging.Logger)
        or (isinstance(owner, dict) and called.__name__ == "get")
        or (isinstance(called, type) and issubclass(called, BaseLanguageModel))
        or str(getattr(called, "__module__", "")).startswith("langchain_core.messages")
        or called in _HARMLESS_FUNCTIONS
    )


def _value_of(node: Any, frame: FrameType) -> Any:
    """What a dotted name or a constant stands for. It raises for any other expression."""
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, frame), node.attr)
    if isinstance(node, ast.Constant):
        return node.value
    return {**frame.f_builtins, **frame.f_globals, **frame.f_locals}[node.id]
