"""Imports run one way, and the ideas in docs/architecture.md hold."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from difflib import ndiff
from graphlib import TopologicalSorter
from itertools import combinations
from pathlib import Path

import pytest

from tests.test_public_surface import PUBLIC, exports

ROOT = Path(__file__).parents[1]
# From the top down. A layer imports only from those after it.
LAYERS = [
    "middleware",
    "runs",
    "scheduler",
    "agent",
    "attempts",
    "tasks",
    "journal",
    "verify",
    "respond",
    "migrations",
    "testing",
]
OPTIONS = {"expected", "changes", "ignore", "unordered", "redact", "rules"}
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for folder in ("copilot_tools", "graphs")
    for file in (ROOT / folder).rglob("*.py")
}
TREES = {name: ast.parse(file.read_text(encoding="utf-8")) for name, file in FILES.items()}


def under(prefix):
    """The modules in a package, or the one module. A name that is gone must not pass unseen."""
    found = [name for name in FILES if f"{name}.".startswith(f"{prefix}.")]
    assert found, f"There is no module {prefix}."
    return found


def imports(module):
    """All that a module imports, inside functions and under TYPE_CHECKING too."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else base for name in names)


def imported_by(prefix):
    return {name for module in under(prefix) for name in imports(module)}


def importers_of(package):
    uses = lambda module: any(f"{n}.".startswith(f"{package}.") for n in imports(module))  # noqa: E731
    return set(filter(uses, under("copilot_tools")))


def test_there_is_no_import_circle():
    graph = {module: {name for name in imports(module) if name in FILES} for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_a_module_that_is_gone_fails_the_checks_that_name_it():
    with pytest.raises(AssertionError, match="no module"):
        imported_by("copilot_tools.queue")


def test_every_layer_is_listed():
    found = {name.split(".")[1] for name in under("copilot_tools") if "." in name}
    assert {name for name in found if name[0] != "_"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_downwards(layer):
    above = [f"copilot_tools.{name}" for name in LAYERS[: LAYERS.index(layer)]]
    forbidden = {module for name in [*above, "graphs"] for module in under(name)}
    assert not imported_by(f"copilot_tools.{layer}") & {*forbidden, "copilot_tools"}


def test_the_shared_helpers_import_no_layer():
    helpers = [name for name in under("copilot_tools") if name.startswith("copilot_tools._")]
    assert {name for m in helpers for name in imports(m) if name in FILES} <= set(helpers)


def test_only_the_middleware_imports_langchain():
    assert importers_of("langchain") == {"copilot_tools.middleware"}


@pytest.mark.parametrize(
    "pure",
    [
        "verify",
        "tasks.records",
        "tasks.view",
        "tasks.transitions",
        "attempts.log",
        "attempts.endings",
        "migrations",
        "agent.replies",
    ],
)
def test_the_rules_do_not_import_langgraph(pure):
    shells = importers_of("langgraph") | importers_of("copilot_tools._langgraph")
    assert not shells & set(under(f"copilot_tools.{pure}"))


def test_only_one_package_leans_on_langgraphs_internals():
    attributes = {"builder", "channels", "nodes", "schemas", "bound", "subgraphs", "tools_by_name"}

    def is_internal(node):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return re.fullmatch(r"__(pregel|interrupt|overwrite|root)\w+|langgraph_\w+", node.value)
        return isinstance(node, ast.Attribute) and node.attr in attributes | {"DeltaChannel"}

    found = {m for m in under("copilot_tools") if any(map(is_internal, ast.walk(TREES[m])))}
    found |= importers_of("langgraph.pregel") | importers_of("langgraph._internal")
    assert found and found <= set(under("copilot_tools._langgraph"))


def test_neighbours_are_not_named_one_letter_apart():
    for a, b in combinations(FILES, 2):
        if a.rpartition(".")[0] == b.rpartition(".")[0]:
            edits = [line[0] for line in ndiff(a, b)]
            assert max(edits.count("+"), edits.count("-")) > 1, (a, b)


def test_only_public_functions_take_the_options_loose():
    public = {name.rpartition(".")[2] for name, _ in exports()}
    loose = {
        (module, node.name)
        for module in under("copilot_tools")
        for node in ast.walk(TREES[module])
        if isinstance(node, ast.FunctionDef) and node.name not in public
        if len(OPTIONS & {arg.arg for arg in [*node.args.args, *node.args.kwonlyargs]}) > 2
    }
    assert loose == {("copilot_tools.verify.spec", "of"), ("copilot_tools.middleware", "__init__")}


def test_every_entry_point_takes_the_same_options():
    taken = {
        name.rpartition(".")[2]: OPTIONS & inspect.signature(value).parameters.keys()
        for name, value in exports()
        if inspect.isfunction(value) or name.endswith("Middleware")
    }
    for_a_run = "verify_state assert_state with_verification verification_node run_trials replay"
    for_tasks = "make_task_tool task_workers TaskQueueMiddleware"  # each task has its own `changes`
    assert {name: options for name, options in taken.items() if options} == {
        **dict.fromkeys(for_a_run.split(), OPTIONS),
        **dict.fromkeys(for_tasks.split(), OPTIONS - {"expected", "changes"}),
        "suggest_rules": {"ignore", "unordered"},
    }


def test_templates_use_public_names_and_relative_imports():
    for module in under("graphs"):
        for node in ast.walk(TREES[module]):
            if isinstance(node, ast.ImportFrom) and not node.level:
                assert not node.module.startswith("graphs"), module
                if node.module.startswith("copilot_tools"):
                    assert node.module in PUBLIC, module
                    public = importlib.import_module(node.module).__all__
                    assert {alias.name for alias in node.names} <= set(public), module


@pytest.mark.parametrize("with_init", [False, True])
def test_a_users_own_graphs_folder_is_not_hidden(tmp_path, with_init):
    (tmp_path / "graphs").mkdir()
    for name in ["mine.py", "team.py", *["__init__.py"] * with_init]:
        (tmp_path / "graphs" / name).write_text("owner = 'user'")
    code = "from graphs import mine, team; print(mine.owner, team.owner)"
    code += "" if with_init else "; import graphs.invoice_validation"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"user user\n"
