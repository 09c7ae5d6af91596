import os

import pytest

from copilot_tools import verify_state
from copilot_tools.verify import ABSENT, as_world
from tests.helpers import changes_seen, found


def test_a_folder(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    (root / "sub").mkdir(parents=True)
    outside.mkdir()
    for name, content in {"sub/a.txt": b"one", "b.bin": b"\xff", "gone": b""}.items():
        (root / name).write_bytes(content)
    (root / "link").symlink_to(outside)
    os.mkfifo(root / "pipe")
    world = as_world(root)
    start = world.snapshot()
    for path in (root / "sub/a.txt", root / "new", root / "run.log", outside / "unseen"):
        path.write_text("two")
    (root / "b.bin").write_bytes(b"\xfe")
    (root / "gone").unlink()
    report = verify_state(
        start=start, final=world.snapshot(), changes={"sub/a.txt": "two"}, ignore={"*.log": "noise"}
    )
    assert {path for _, path in found(report)} == {("b.bin", "sha256"), ("gone",), ("new",)}


def test_a_folder_copy_cannot_write_through_a_link(tmp_path):
    (tmp_path / "a").write_text("one")
    (tmp_path / "link").symlink_to(tmp_path / "a")
    with as_world(tmp_path).copy() as copy:
        (copy.target / "link").write_text("two")
        assert copy.snapshot()["a"] == "two"
    assert (tmp_path / "a").read_text() == "one"
    (tmp_path / "out").symlink_to(tmp_path.parent)
    with pytest.raises(ValueError, match="leads out"), as_world(tmp_path).copy():
        pass


def test_file_modes_and_empty_folders(tmp_path):
    world, script = as_world(tmp_path), tmp_path / "bin/run.sh"
    write = lambda: script.parent.mkdir() or script.write_text("x")  # noqa: E731
    assert changes_seen(world, write, changes={"bin/run.sh": "x"}) == []
    assert changes_seen(world, lambda: script.chmod(0o700)) == [("<modes>", "bin/run.sh")]
    wanted = {"<modes>": {"bin/run.sh": "755"}}
    assert changes_seen(world, lambda: None, changes=wanted) == [("<modes>", "bin/run.sh")]
    assert changes_seen(world, lambda: script.chmod(0o755), changes=wanted) == []
    assert changes_seen(world, lambda: script.chmod(0o600), ignore={"*.sh": "ours"}) == []
    assert changes_seen(world, script.unlink, changes={"bin/run.sh": ABSENT}) == []
    assert changes_seen(world, script.parent.rmdir) == [("<modes>", "bin/")]


def test_a_file_that_is_renamed_during_the_read_is_found_under_its_new_name(tmp_path, monkeypatch):
    (tmp_path / "a.tmp").write_text("x")
    listdir = os.listdir

    def then_rename(path):
        names = listdir(path)
        if "a.tmp" in names:
            (tmp_path / "a.tmp").rename(tmp_path / "a")
        return names

    monkeypatch.setattr(os, "listdir", then_rename)
    assert as_world(tmp_path).snapshot() == {"a": "x"}
