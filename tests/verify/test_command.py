import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from copilot_tools.verify.command import main


@pytest.fixture
def verify(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*options, **files):
        for role, (name, content) in files.items():
            if content is not None:
                (tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
            options += (f"--{role}", name)
        return main(options)

    return run


def test_json_and_yaml(verify, capsys, tmp_path):
    files = {
        "start": (
            "s.json",
            '{"n": 1, "land": "NO", "day": "2024-01-02", "no": "0123"}'.encode("utf-16"),
        ),
        "expected": ("e.yaml", "\ufeffn: 2\r\nland: NO\r\nday: 2024-01-02\r\nno: 0123\r\n"),
    }
    assert verify(**files, final=("e.yaml", None)) == 0
    capsys.readouterr()
    assert verify("--json", "--report", "r.html", **files, final=("s.json", None)) == 1
    assert [d["path"] for d in json.loads(capsys.readouterr().out)["differences"]] == [["n"]]
    assert "FAILED" in (tmp_path / "r.html").read_text()
    assert verify("--ignore", "n=a counter", **files, final=("s.json", None)) == 0
    assert verify("--ignore", "n", **files, final=("s.json", None)) == 2


def test_databases_and_folders(verify, tmp_path):
    for name, value in (("s.db", 1), ("f.db", 2)):
        with closing(sqlite3.connect(name)) as database:
            database.executescript(
                f"create table t(id primary key, n); insert into t values(7, {value})"
            )
    files = {"start": ("s.db", None), "final": ("f.db", None)}
    assert verify(**files, changes=("c.json", '{"t": {"7": {"n": 2}}}')) == 0
    assert verify(**files, expected=("s.db", None)) == 1
    (tmp_path / "a").mkdir()
    shutil.copytree("a", "b")
    (tmp_path / "b/new").write_text("x")
    assert verify(start=("a", None), final=("b", None), expected=("a", None)) == 1


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("gone.json", None, "No such file"),
        ("x.json", "", "empty"),
        ("x.json", "null", "mapping or a list"),
        ("x.json", '{"a": 1,}', "line 1"),
        ("x.json", '{"a": 1, "a": 2}', "twice"),
        ("x.json", "[" * 100_000, "too deeply"),
        ("x.json", b'{"a": "\xa3"}', "UTF-8"),
        ("x.yaml", "a: 1\na: 2", "twice"),
        ("x.yaml", "a: &a [*a]", "cycle"),
        ("x.yaml", BOMB, "expands"),
        ("x.db", b"SQLite format 3\0broken", "database"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_input_names_the_file_and_the_cause(verify, capsys, name, content, cause):
    assert verify(start=(name, content), final=("f.json", "{}"), expected=("f.json", None)) == 2
    error = capsys.readouterr().err
    assert name in error and cause in error
