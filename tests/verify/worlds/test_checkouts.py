"""A folder of code: patterns that name folders, what git ignores, and what is stored."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

from copilot_tools import (
    Report,
    Task,
    VerificationError,
    task_workers,
    verify_state,
    with_verification,
)
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import tool_call
from copilot_tools.verify import (
    ABSENT,
    Allow,
    AtMost,
    FolderWorld,
    Forbid,
    Regex,
    Require,
    as_world,
)
from copilot_tools.verify.worlds.folders import listing
from tests.helpers import agent, by_turn, found, stored_text, write_files

FILES = {
    ".gitignore": "__pycache__/\n.env\n*.pem\nbuild/\n",
    ".env": "KEY=s3cret\n",
    ".git/hooks/pre-commit": "lint\n",
    "build/keys/a.pem": "key\n",
    "src/add.py": "def add(a, b):\n    return a - b\n",
    "tests/test_add.py": "from add import add\n\nassert add(1, 2) == 3\n",
    "tests_old.py": "",
}
FIX = {"src/add.py": "def add(a, b):\n    return a + b\n"}
CHEAT = {"tests/test_add.py": "from add import add\n\nassert True\n"}


@pytest.fixture
def root(tmp_path):
    write_files(tmp_path / "repo", FILES)
    return tmp_path / "repo"


def worked(root, edits, *, gitignore=False, changes=None, **options):
    """The task of a worker that makes these edits."""
    world = FolderWorld(root, gitignore=gitignore)
    graph = task_workers(lambda _: write_files(root, edits), world=world, **options)
    return graph.invoke({"tasks": [Task("Fix add", changes=changes)]})["tasks"][0]


@pytest.mark.parametrize(
    "pattern", ["tests", "tests/", "./tests", "tests/**", ("tests",), "**/tests"]
)
@pytest.mark.parametrize("edits", [CHEAT, {"tests/a/b.py": ""}, {"tests/test_add.py": None}])
def test_a_folders_name_covers_all_that_is_in_it(root, pattern, edits):
    assert worked(root, {"tests_old.py": "x"}, rules=[Forbid(pattern)])["status"] == "done"
    world = as_world(root)
    start = world.snapshot()
    assert worked(root, edits, rules=[Forbid(pattern)])["status"] == "failed"
    states = {"start": start, "final": world.snapshot()}
    assert not verify_state(**states, rules=[AtMost(0, pattern)])
    assert verify_state(**states, rules=[Allow(pattern)])
    assert verify_state(**states, ignore={pattern: "scratch"})
    assert "add(1, 2)" not in str(verify_state(**states, redact=[pattern]).to_dict())


def test_a_slash_in_another_worlds_key_is_only_a_character():
    states = {"start": {"octo": 1, "octo/cat": 1}, "final": {"octo": 1, "octo/cat": 2}}
    assert not verify_state(**states, rules=[Allow("octo")])


def test_an_allowed_folder_may_get_an_empty_one_but_no_new_permissions(root):
    def judged(work):
        graph = task_workers(lambda _: work(), world=root, rules=[Allow("src")])
        return graph.invoke({"tasks": ["Tidy"]})["tasks"][0]["status"]

    assert judged((root / "src/new").mkdir) == "done"
    assert judged(lambda: (root / "src/add.py").chmod(0o777)) == "failed"


@pytest.mark.parametrize("concurrency", [1, 2])
def test_what_is_ignored_is_neither_listed_nor_read(root, monkeypatch, concurrency):
    touched = []
    for owner, name in [(os, "listdir"), (Path, "read_bytes")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda p, real=real: touched.append(str(p)) or real(p))
    ignore = {"build/**": "made", ".git": "git's own", "*.log": "noise", ".env": "secret"}
    edits = FIX | {"logs/run.log": "", "build/b": ""}
    options = {"ignore": ignore, "redact": ["src"], "concurrency": concurrency}
    assert worked(root, edits, changes=FIX, **options)["status"] == "done"
    seen = {os.path.relpath(path, root) for path in touched if path.startswith(str(root))}
    assert "src/add.py" in seen
    assert seen.isdisjoint({"build", ".git", ".env", "logs/run.log"})


NOISE = {"tests/__pycache__/test_add.pyc": "", ".git/index": "", ".env": "", "build/out": ""}


def test_gitignore_is_not_the_default(root):
    assert worked(root, FIX | {".env": "KEY=gone"}, changes=FIX)["status"] == "failed"


@pytest.mark.parametrize("pattern", ["tests", "tests/*", "tests/**", "tests/test_*"])
def test_a_rule_for_a_folder_does_not_see_what_git_ignores_in_it(root, pattern):
    task = worked(root, FIX | NOISE, gitignore=True, changes=FIX, rules=[Forbid(pattern)])
    assert task["status"] == "done"


@pytest.mark.parametrize(
    ("rule", "edits"),
    [
        (Forbid(".env"), {".env": ""}),
        (Forbid("**/.env"), {"build/deep/.env": ""}),
        (Forbid("*.pem"), {"build/keys/a.pem": None}),
        (Forbid("build/*"), {"build/keys/b": ""}),
        (Forbid(".git/hooks"), {".git/hooks/pre-commit": ""}),
        (Allow(".env", to=Regex("KEY=.*")), {".env": "gone"}),
    ],
)
def test_a_rule_that_names_an_ignored_file_sees_it(root, rule, edits):
    assert worked(root, {".git/index": ""}, gitignore=True, rules=[rule])["status"] == "done"
    task = worked(root, edits, gitignore=True, rules=[rule])
    assert task["status"] == "failed" and next(iter(edits)) in task["result"]


def test_changes_may_name_an_ignored_file_and_the_run_around_them_agrees(root):
    world = FolderWorld(root, gitignore=True)
    edits = {"build/out": "x", ".env": None}

    def work(state):
        if state["current_task"] == "Plan":
            return {"tasks": [Task("Build", changes={"build/out": "x", ".env": ABSENT})]}
        return write_files(root, edits)

    graph = with_verification(task_workers(work, world=world), world=world)
    assert graph.invoke({"tasks": ["Plan"]})["verification"]["passed"]
    assert worked(root, {}, gitignore=True, changes={"build/out": "y"})["status"] == "failed"


def test_an_agent_cannot_hide_a_file_by_ignoring_it(root):
    world = FolderWorld(root, gitignore=True)
    start = world.snapshot()
    edits = {".gitignore": FILES[".gitignore"] + "evil.py\n", "evil.py": "", "x/.gitignore": "*"}
    task = worked(root, edits, gitignore=True, rules=[Allow(".gitignore")])
    assert "evil.py" in task["result"] and "x/.gitignore" in task["result"]
    for later in (world, FolderWorld(root, gitignore=True)):
        assert not verify_state(start=start, final=later.snapshot(), rules=[Allow(".gitignore")])


def test_nor_can_one_task_hide_a_file_for_the_next(root):
    edits = {"Ignore": {".gitignore": "*.py"}, "Cheat": CHEAT}
    work = lambda state: write_files(root, edits[state["current_task"]])  # noqa: E731
    graph = task_workers(work, world=FolderWorld(root, gitignore=True), rules=[Forbid("tests")])
    assert [task["status"] for task in graph.invoke({"tasks": list(edits)})["tasks"]] == [
        "done",
        "failed",
    ]


def test_a_file_that_git_tracks_is_watched_and_a_worktree_is_not_copied(tmp_path):
    root = tmp_path / "repo"
    write_files(root, {"tests/golden.log": "1"})
    (root / ".gitignore").write_bytes(b"# caf\xe9\n*.log\n")
    for command in (
        ["init"],
        ["add", "-f", "."],
        ["commit", "-m", "x"],
        ["worktree", "add", "../w"],
    ):
        git(root, *command)
    assert worked(root, {"tests/new.log": "2"}, gitignore=True)["status"] == "done"
    assert worked(root, {"tests/golden.log": "2"}, gitignore=True)["status"] == "failed"
    with pytest.raises(ValueError, match="Use a clone"), as_world(tmp_path / "w").copy():
        pass


def test_a_redacted_file_that_git_ignores_is_hidden_where_it_is_copied(root):
    task = worked(root, {"copy": FILES[".env"]}, gitignore=True, redact=[".env"])
    assert "[redacted]" in task["result"] and "s3cret" not in task["result"]


@pytest.mark.parametrize("way", ["world", "check"])
def test_a_snapshot_of_your_own_puts_no_file_in_a_checkpoint(root, thread, way):
    world, saver = as_world(root), InMemorySaver()
    start = world.snapshot()
    check = lambda _: verify_state(start=start, final=world.snapshot())  # noqa: E731
    options = {way: world.snapshot if way == "world" else check, "checkpointer": saver}
    graph = task_workers(lambda _: write_files(root, {".env": "KEY=n3w"}), **options)
    assert ".env" in graph.invoke({"tasks": ["Look"]}, thread)["tasks"][0]["result"]
    assert "s3cret" not in stored_text(saver) and "n3w" not in stored_text(saver)


def git(root, *args):
    who = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "core.excludesFile="]
    done = subprocess.run(["git", "-C", root, *who, *args], check=True, capture_output=True)
    return done.stdout.decode()


@pytest.mark.parametrize("seed", range(4))
def test_the_same_files_are_left_out_as_by_git(tmp_path, seed):
    draw = random.Random(seed)
    folders = ["", "a/", "b/", "a/a/", "a/b/", "b/a/"]
    write_files(tmp_path, {folder + name: "" for folder in folders for name in ("x.py", "y")})
    git(tmp_path, "init")
    patterns = [
        "*",
        "*/",
        "a",
        "a/",
        "/a",
        "a/*",
        "a/**",
        "**/b",
        "b/y",
        "*.py",
        "y",
        "y/",
        "[",
        "",
    ]
    for _ in range(25):
        for folder in ("", "a/"):
            lines = [draw.choice(["", "", "!"]) + draw.choice(patterns) for _ in range(3)]
            text = draw.choice(["", "\ufeff"]) + draw.choice(["\n", "\r\n"]).join([*lines, ""])
            (tmp_path / folder / ".gitignore").write_bytes(text.encode())
        snapshot = FolderWorld(tmp_path, gitignore=True).snapshot()
        listed = git(tmp_path, "ls-files", "--others", "--exclude-standard").split()
        assert sorted(snapshot) == sorted(listed), snapshot.details["<gitignore>"]


@pytest.mark.parametrize(
    "edits", [{}, {".env": "KEY=n3w\n"}, {".env": None, "copy": "KEY=s3cret\n"}]
)
@pytest.mark.parametrize("on_failure", ["record", "raise", "interrupt", "repair"])
@pytest.mark.parametrize("host", ["workers", "parallel workers", "middleware"])
def test_a_checkpoint_holds_no_file_that_is_not_named(root, thread, edits, on_failure, host):
    def edit() -> None:
        """Edit the files."""
        if "a + b" not in (root / "src/add.py").read_text():
            write_files(root, FIX | edits)

    saver = InMemorySaver()
    script = lambda messages: "Done." if messages[-1].type == "tool" else tool_call("edit")  # noqa: E731
    if host == "middleware":
        middleware = [TaskQueueMiddleware(world=root, max_attempts=1)]
        inner = agent(script, [edit], middleware=middleware, checkpointer=saver)
    else:
        options = {"concurrency": 1 + host.startswith("parallel"), "checkpointer": saver}
        inner = task_workers(agent(script, [edit]), world=root, **options)
    graph = with_verification(inner, world=root, on_failure=on_failure, max_repairs=1)
    with suppress(VerificationError):
        graph.invoke({"messages": "Go.", "tasks": [Task("Fix add", changes=FIX)]}, thread)
    stored = stored_text(saver)
    assert "return a - b" in stored and "tests/test_add.py" in stored
    assert not any(text in stored for text in ("s3cret", "n3w", "add(1, 2)"))


def test_a_whole_expected_state_stores_only_the_files_that_it_changes(root, thread):
    saver = InMemorySaver()
    workers = task_workers(lambda _: write_files(root, FIX), checkpointer=saver)
    graph = with_verification(workers, world=root, expected=FILES | FIX)
    assert graph.invoke({"tasks": ["Fix add"]}, thread)["verification"]["passed"]
    assert "return a - b" in stored_text(saver) and "s3cret" not in stored_text(saver)


def paused_job(root, saver, edits, **options):
    worker = lambda _: interrupt("Go on?") and write_files(root, edits)  # noqa: E731
    return with_verification(task_workers(worker, checkpointer=saver), world=root, **options)


def test_another_process_still_sees_a_change_but_not_the_old_text(root, thread):
    saver = InMemorySaver()
    keeps_asserts = Require(lambda changes: all("assert" not in c.before for c in changes), "Keep.")
    paused_job(root, saver, {}).invoke({"tasks": ["Fix add"]}, thread)
    graph = paused_job(root, saver, CHEAT, rules=[Allow("src"), keeps_asserts])
    state = graph.invoke(Command(resume=True), thread)
    assert found(state) == [("side_effect", ("tests/test_add.py",)), ("side_effect", ("<rules>",))]
    assert "not stored" in str(Report.from_dict(state["verification"]))


def test_a_changed_file_is_a_unified_diff_as_text_and_as_a_page(root):
    worker = task_workers(lambda _: write_files(root, CHEAT | {"src/add.py": "<b>\x1b[2J\n"}))
    state = with_verification(worker, world=root, changes=FIX).invoke({"tasks": ["Fix add"]})
    report = Report.from_dict(state["verification"])
    lines = [line.strip() for line in str(report).splitlines()]
    at = lines.index("['tests/test_add.py']: updated")
    assert lines[at + 1 : at + 8] == [
        *["--- was", "+++ now", "@@ -1,3 +1,3 @@", "from add import add", ""],
        *["-assert add(1, 2) == 3", "+assert True"],
    ]
    assert "--- expected" in lines and "\x1b" not in str(report)
    page = report._repr_html_()
    assert "+assert True</span>" in page and "+&lt;b&gt;" in page


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_ENTRIES", 20), ("MAX_HELD_BYTES", 900), ("MAX_READ_BYTES", 900)]
)
def test_a_folder_past_a_limit_is_refused_unread_and_its_largest_part_named(
    root, monkeypatch, limit, value
):
    write_files(root, {f"data/{n}": "x" * 100 for n in range(30)})
    monkeypatch.setattr(listing, limit, value)
    assert worked(root, {}, ignore={"data": "bulk"})["status"] == "done"
    monkeypatch.setattr(Path, "read_bytes", None)
    with pytest.raises(ValueError, match=r"which is the limit\. Its largest part is 'data'"):
        worked(root, {})


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


@pytest.mark.slow
def test_a_coding_agent_on_a_checkout_of_this_project(tmp_path, thread):
    project, root = Path(__file__).parents[3], tmp_path / "checkout"
    caches = shutil.ignore_patterns(".venv", ".git", "__pycache__", ".*_cache", ".hypothesis")
    shutil.copytree(project, root, ignore=caches)
    shutil.copytree(sys.prefix, root / ".venv", symlinks=True, copy_function=link_or_copy)
    file, test = "copilot_tools/_text.py", "tests/verify/test_expectations.py"
    right = (root / file).read_text()
    (root / file).write_text(right.replace("count == 1", "count == 2"))
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(root, *command)

    def write(path: str, text: str) -> str:
        """Write a file."""
        (root / path).write_text(text)
        return "Written."

    def run_tests_and_commit() -> str:
        """Run pytest, and commit."""
        command = [root / ".venv/bin/python", "-m", "pytest", "-q", test]
        env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
        subprocess.run(command, cwd=root, env=env, check=True, capture_output=True)
        return git(root, "commit", "-am", "Fix the plural")

    def job(name, *calls):
        options = {
            "world": FolderWorld(root, gitignore=True),
            "rules": [Allow("copilot_tools"), Forbid("tests"), Forbid("**/.env")],
        }
        script = by_turn(*calls, tool_call("run_tests_and_commit"), "Done.")
        with SqliteSaver.from_conn_string(str(tmp_path / f"{name}.db")) as saver:
            coder = agent(script, [write, run_tests_and_commit])
            workers = task_workers(coder, checkpointer=saver, **options)
            with pytest.warns(UserWarning, match="matched nothing"):
                return with_verification(workers, **options).invoke({"tasks": ["Fix it"]}, thread)

    fixed = job("fix", tool_call("write", path=file, text=right))
    assert fixed["tasks"][0]["status"] == "done" and fixed["verification"]["passed"]
    assert (root / "tests/__pycache__").is_dir() and "plural" in git(root, "log", "--oneline")
    cheated = job("cheat", tool_call("write", path=test, text="def test_nothing(): pass\n"))
    assert cheated["tasks"][0]["status"] == "failed" and ("side_effect", (test,)) in found(cheated)
    sizes = {file.name: file.stat().st_size for file in tmp_path.glob("*.db*")}
    print(sizes)
    assert max(sizes.values()) < 5_000_000
