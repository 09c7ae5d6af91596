"""Tell whether a node had done anything else before its call of a model raised.

A graph goes on from the top of that node, and no callback reports on plain Python. The error's
traceback does show where in its code the node stood, and so what had come before.
"""

import dis
import sys
from types import TracebackType

_FRAMEWORKS = ("copilot_tools", "langchain", "langchain_core", "langgraph", "langsmith")
_MAY_ACT = ("CALL", "STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_SUBSCR")


def was_first_act(error: BaseException) -> bool:
    """Whether the user's code had called and changed nothing, except in the call's arguments."""
    place = error.__traceback__
    while place:
        module = place.tb_frame.f_globals.get("__name__", "")
        if module.startswith("langchain_core.language_models"):
            return True
        package = module.partition(".")[0]
        is_users = package not in _FRAMEWORKS and package not in sys.stdlib_module_names
        if is_users and _has_acted(place):
            return False
        place = place.tb_next
    return False


def _has_acted(place: TracebackType) -> bool:
    code = list(dis.get_instructions(place.tb_frame.f_code))
    current = [step for step in code if step.offset <= place.tb_lasti][-1]
    # In a loop, what comes after the call may have run too.
    loops = [s.offset for s in code if s.opname == "JUMP_BACKWARD" and s.argval <= current.offset]
    last = max([current.offset, *loops])
    acts = (s for s in code if s.offset <= last and s.opname.startswith(_MAY_ACT))
    return not all(_is_part_of(act, current) for act in acts)


def _is_part_of(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    """Whether its source lies within the other's. With `-X no_debug_ranges`, nothing shows that."""
    if not (inner.positions and outer.positions) or None in (*inner.positions, *outer.positions):
        return False
    own = inner.positions
    around = outer.positions
    begins_inside = (around.lineno, around.col_offset) <= (own.lineno, own.col_offset)
    ends_inside = (own.end_lineno, own.end_col_offset) <= (around.end_lineno, around.end_col_offset)
    return begins_inside and ends_inside
