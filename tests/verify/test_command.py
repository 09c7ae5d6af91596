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


@pytest.mark.parametrize("text", ["a: \x1b[0m", "a: \0", "a: !!bool maybe", "a: !!timestamp soon"])
def test_yaml_that_cannot_be_read_is_bad_input(verify, capsys, text):
    assert verify(start=("s.yaml", text), final=("f.json", "{}"), expected=("f.json", None)) == 2
    assert "not valid YAML" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["json", "yaml"])
@pytest.mark.parametrize(
    ("a", "b"), [("1.000000000000000001", "1.000000000000000099"), ("1e400", "2e400")]
)
def test_a_number_keeps_all_of_its_digits(verify, suffix, a, b):
    files = {"start": (f"s.{suffix}", f'{{"n": {a}}}'), "changes": ("c.json", "{}")}
    assert verify(**files, final=(f"f.{suffix}", f'{{"n": {b}}}')) == 1
    assert verify(**files, final=(f"s.{suffix}", None)) == 0


def test_text_keys_name_numeric_ids_and_positions(verify):
    files = {
        "start": ("s.json", '{"l": [{"id": 7, "n": 1}]}'),
        "final": ("f.json", '{"l": [{"id": 7, "n": 2}]}'),
    }
    assert verify("--unordered=l=id", **files, changes=("c.json", '{"l": {"7": {"n": 2}}}')) == 0
    assert verify("--unordered=l=id", **files, changes=("c.json", '{"l": {"7": {"n": 3}}}')) == 1
    assert verify(**files, changes=("c.json", '{"l": {"0": {"n": 2}}}')) == 0
