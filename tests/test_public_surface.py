"""The public names are a promise, and imports run one way."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import copilot_tools
from copilot_tools.verify import command
from graphs.invoice_validation import cli

ROOT = Path(__file__).parents[1]
PUBLIC = ["copilot_tools"] + [
    f"copilot_tools.{name}" for name in ("middleware", "respond", "testing", "verify")
]


def exports():
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def parameters(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def describe(name, value):
    if inspect.isfunction(value):
        yield name + parameters(value)
    elif not inspect.isclass(value) or not value.__module__.startswith("copilot_tools"):
        yield name
    else:
        yield f"{name}: {' '.join(vars(value).get('__annotations__', ()))}".rstrip(": ")
        for member, found in vars(value).items():
            if member == "__init__" or not member.startswith(("_", "model_")):
                method = getattr(found, "__func__", found)
                if inspect.isfunction(method) or isinstance(method, property):
                    yield from describe(f"{name}.{member}", method)


def surface():
    lines = [line for name, value in exports() for line in describe(name, value)]
    for parser in (command._parser(), cli._parser()):
        lines += [f"{parser.prog} {flag}" for flag in parser._option_string_actions]
    return lines


def test_names_and_signatures_are_as_pinned():
    """Add lines to the file as the surface grows. Changing or removing one breaks programs."""
    assert surface() == (ROOT / "tests/public_surface.txt").read_text().splitlines()
    assert len(copilot_tools.__all__) <= 25


def test_each_function_and_class_has_an_example():
    ours = [(name, v) for name, v in exports() if inspect.isfunction(v) or inspect.isclass(v)]
    assert [name for name, value in ours if ">>>" not in (value.__doc__ or "")] == []


def test_the_docstring_examples():
    modules = pkgutil.walk_packages(copilot_tools.__path__, "copilot_tools.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    assert sum(r.failed for r in results) == 0 and sum(r.attempted for r in results) > 40


def imports(folder):
    """For each file, the absolute names of the modules that it imports."""
    for file in (ROOT / folder).rglob("*.py"):
        package = ".".join(file.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name, None) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield file, name, node


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("copilot_tools", ["graphs"]),
        ("copilot_tools/tasks", ["verification", "middleware"]),
        ("copilot_tools/verify", ["tasks", "respond", "verification", "middleware", "langgraph"]),
        ("copilot_tools/respond", ["tasks", "verify", "verification", "middleware"]),
    ],
)
def test_imports_run_one_way(folder, forbidden):
    used = {name.removeprefix("copilot_tools.").split(".")[0] for _, name, _ in imports(folder)}
    assert used and not used & set(forbidden)


def test_only_the_middleware_imports_langchain_and_the_rules_import_no_langgraph():
    found = [(file.name, name.split(".")[0]) for file, name, _ in imports("copilot_tools")]
    assert {file for file, name in found if name == "langchain"} == {"middleware.py"}
    shells = {file for file, name in found if name == "langgraph"}
    assert not shells & {"records.py", "queue.py", "calls.py", "checks.py", "prompt.py"}


def test_templates_use_public_names_and_relative_imports():
    for file, name, node in imports("graphs"):
        if name.startswith("copilot_tools"):
            assert name in PUBLIC, file
            public = importlib.import_module(name).__all__
            assert {alias.name for alias in node.names} <= set(public), file
        assert not name.startswith("graphs") or node.level, file


EXTRAS = "langchain sqlalchemy psycopg quickjs jsonschema facturx saxonche openpyxl distributed"


def python_without_extras(code):
    block = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS.split()}))\n"
    return subprocess.run([sys.executable, "-c", block + code], capture_output=True, text=True)


def test_the_library_and_the_refund_desk_need_no_extra():
    done = python_without_extras("from graphs import refund_desk; refund_desk.main()")
    assert done.returncode == 0 and "PASSED" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("code", "extra"),
    [
        ("import copilot_tools.middleware", "agents"),
        ("from copilot_tools.respond import Response; Response('a', payload='1')", "js"),
        ("from copilot_tools.verify import as_world; as_world('postgresql:///x')", "postgres"),
        ("from graphs.invoice_validation.cli import main; main(['--sample'])", "invoices"),
    ],
)
def test_a_feature_names_the_extra_that_it_needs(code, extra):
    last_line = python_without_extras(code).stderr.splitlines()[-1]
    assert f"pip install 'langgraph-copilot-tools[{extra}]'" in last_line


def test_a_users_script_passes_mypy_strict():
    script = ROOT / "tests/fixtures/typed_user.py"
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", script], capture_output=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stdout.decode()
    assert "cast" not in script.read_text() and "type: ignore" not in script.read_text()
