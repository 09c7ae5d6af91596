"""Importing the library, beside importing the part of LangGraph that it builds on."""

import os
import subprocess
import sys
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
        _, *turns = [[running(each, folder) for each in STATEMENTS] for _ in range(21)]
    header("Statement", "Seconds", "Ratio")
    best = [min(times) for times in zip(*turns, strict=True)]
    for statement, took in zip(STATEMENTS, best, strict=True):
        row(f"`{statement}`", f"{took:.2f}", f"{took / best[0]:.2f}×")
