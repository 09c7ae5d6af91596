import json
import shutil
import sqlite3
from contextlib import closing
from unittest.mock import Mock

import pytest

from copilot_tools.verify.command import main
from tests.helpers import write_files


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


RULES = """\
# What the refund desk may do
- allow: orders.*.status
  ops: update
  to: {$one_of: [refunded, {$regex: "void.*"}]}
- allow: [refunds, "*"]
  to: {amount: {$above: 0, $at_most: 500}}
- forbid: "**"
  ops: [delete]
- at_most: 1
  pattern: orders.*
- at_least: 1
  pattern: refunds.*
- require: checks.py:is_short
  reason: At most two changes.
"""
SHOP = {"orders": {1: {"status": "paid"}, 2: {"status": "paid"}}, "refunds": {}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rules_from_a_file(verify, capsys, tmp_path, encoding):
    (tmp_path / "checks.py").write_text("def is_short(changes): return len(changes) < 3")
    files = {
        "start": ("s.json", json.dumps(SHOP)),
        "rules": ("r.YML", RULES.replace("\n", "\r\n").encode(encoding)),
    }
    good = {"orders": {**SHOP["orders"], 1: {"status": "voided"}}, "refunds": {1: {"amount": 500}}}
    assert verify(**files, final=("f.json", json.dumps(good))) == 0
    bad = {"orders": {1: {"status": "lost"}, 3: {}}, "refunds": {}}
    capsys.readouterr()
    assert verify("--json", **files, final=("f.json", json.dumps(bad))) == 1
    broken = {d["rule"][:15] for d in json.loads(capsys.readouterr().out)["differences"]}
    starts = [
        "It is allowed o",
        "It is forbidden",
        "The limit is to",
        "It is required ",
        "At most two cha",
    ]
    assert broken == set(starts)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("[]", "one or more rules"),
        ("- forbids: orders", "rule 1: a rule is a mapping with exactly one of"),
        ("- {allow: orders, forbid: refunds}", "exactly one of"),
        (
            "- forbid: a\n- {allow: orders, op: insert}",
            "rule 2: `allow` takes ['ops', 'to'], not 'op'",
        ),
        ("- {allow: orders, ops: }", "`ops` holds"),
        ("- forbid:", "path pattern"),
        ("- at_most: 1", "also needs `pattern`"),
        ("- {allow: orders, to: {$over: 5}}", "not a matcher"),
        ("- {allow: orders, to: {$above: five}}", "not a number"),
        ("- {allow: orders, to: {$regex: '('}}", "not a regular expression"),
        ("- {require: gone.py:f, reason: x}", "gone.py raised FileNotFoundError"),
        ("- ask: orders", "needs world=Journal"),
        ("- forbid: **", "not valid YAML"),
    ],
)
def test_a_bad_rules_file_is_named_with_its_cause(verify, capsys, content, cause):
    state = ("s.json", json.dumps(SHOP))
    assert verify(start=state, final=state, rules=("r.yaml", content)) == 2
    assert cause in capsys.readouterr().err


def test_rules_are_checked_against_a_sqlite_files_schema(verify, capsys, tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        database.executescript(
            "create table t (id integer primary key, n); insert into t values (1, 1)"
        )
    files = {"start": ("a.db", None), "final": ("a.db", None)}
    assert verify(**files, rules=("r.json", '{"rules": [{"forbid": "t.*.n"}]}')) == 0
    for typo in ("t.*.m", "t.m"):
        assert verify(**files, rules=("r.json", json.dumps([{"forbid": typo}]))) == 2
        assert "can never apply" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        verify(**files)


def states(name, content):
    return {"start": (name, content), "final": (name, None), "changes": ("none.json", "{}")}


def aliases(value, levels):
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(levels)]
    return "\n".join([f"a0: &a0 {value}", *lines])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yaml", lambda: aliases("x" * 10_000, 4), "more than 10,000,000 characters"),
        ("a.yaml", lambda: aliases("[]", 6), "more than 1,000,000 values"),
        ("a.yaml", lambda: "a: " + "x" * 5_000_000, "limit of 5,000,000 bytes"),
        ("a.json", lambda: '{"a": 1e99999999999999999999}', "exponent"),
        ("a.yaml", lambda: "a: 1e99999999999999999999", "exponent"),
    ],
)
def test_a_state_past_a_limit_is_bad_input(verify, capsys, name, content, cause):
    assert verify(**states(name, content())) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("error", [MemoryError, RuntimeError("boom"), SystemExit(1)])
@pytest.mark.parametrize("place", ["command.compare_states", "report.result.Report.to_text"])
def test_a_crash_is_never_taken_for_differences(verify, capsys, monkeypatch, error, place):
    monkeypatch.setattr(f"copilot_tools.verify.{place}", Mock(side_effect=error))
    assert verify(**states("a.json", "{}")) == 2
    assert capsys.readouterr().err.startswith("verify-state: ")


def test_two_checkouts_are_read_by_the_first_ones_gitignore(verify, capsys, tmp_path):
    write_files(tmp_path / "a", {".gitignore": "*.log\n", "x.py": "one\n"})
    write_files(tmp_path / "b", {".gitignore": "*\n", "x.py": "two\n", "run.log": ""})
    files = {"start": ("a", None), "final": ("b", None), "changes": ("none.json", "{}")}
    assert verify("--gitignore", **files) == 1
    output = capsys.readouterr().out
    assert "-one\n    +two" in output and "run.log" not in output


@pytest.mark.parametrize(
    ("body", "status"), [("False", 1), ("{}['x']", 2), ("__import__('sys').exit(1)", 2)]
)
def test_a_require_that_raises_gives_no_verdict(verify, tmp_path, body, status):
    (tmp_path / "checks.py").write_text(f"def check(changes): return {body}")
    rules = ("r.yaml", "- {require: 'checks.py:check', reason: It adds up.}")
    assert verify(start=("a.json", "{}"), final=("a.json", None), rules=rules) == status
