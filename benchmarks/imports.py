"""Importing the library, beside importing the part of LangGraph that it builds on."""

import subprocess
import sys

from .common import header, row, seconds


def importing(module):
    return seconds(lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True))


if __name__ == "__main__":
    rounds = [(importing("langgraph.prebuilt"), importing("copilot_tools")) for _ in range(10)]
    theirs, ours = map(min, zip(*rounds, strict=True))
    header("`langgraph.prebuilt`, s", "`copilot_tools`, s", "Ratio")
    row(f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.2f}×")
