"""Importing the library, beside importing the part of LangGraph that it builds on."""

import os
import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory

from .common import header, row, seconds

STATEMENTS = [
    "import langgraph.prebuilt",
    "import copilot_tools",
    "from copilot_tools import verify_state",
    "from copilot_tools import task_management_tool, verification_node",
    "from copilot_tools import *",
]


def running(statement, bytecode):
    """Both sides get compiled modules, as they have once they are installed."""
    env = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    return seconds(lambda: subprocess.run([sys.executable, "-c", statement], check=True, env=env))


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        _, *turns = [[running(each, folder) for each in STATEMENTS] for _ in range(12)]
    header("Statement", "Seconds", "Ratio")
    for n, statement in enumerate(STATEMENTS):
        ratio = median(turn[n] / turn[0] for turn in turns)
        row(f"`{statement}`", f"{median(turn[n] for turn in turns):.2f}", f"{ratio:.2f}×")
