"""What importing the library adds to importing the part of LangGraph that it builds on."""

import os
import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory

from .common import header, row

STATEMENTS = [
    "import copilot_tools",
    "from copilot_tools import task_management_tool, verification_node",
    "from copilot_tools import *",
]
# Both in one process, since a busy machine slows a whole process by more than the difference.
PROGRAM = """
from time import perf_counter
began = perf_counter()
import langgraph.prebuilt
theirs = perf_counter() - began
{}
print(theirs, perf_counter() - began)
"""


def timed(statement, bytecode):
    """Both sides get compiled modules, as they have once they are installed."""
    env = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM.format(statement)], env=env)
    return list(map(float, printed.split()))


if __name__ == "__main__":
    header("Statement", "`langgraph.prebuilt`, s", "With the statement after it")
    with TemporaryDirectory() as folder:
        for statement in STATEMENTS:
            _, *turns = [timed(statement, folder) for _ in range(16)]
            ratio = median(both / theirs for theirs, both in turns)
            row(f"`{statement}`", f"{median(theirs for theirs, _ in turns):.2f}", f"{ratio:.2f}×")
