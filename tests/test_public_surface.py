"""The public names are a promise, and each is documented."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

import copilot_tools
from copilot_tools.verify import command
from graphs.invoice_validation import cli

ROOT = Path(__file__).parents[1]
SNAPSHOT = ROOT / "tests/public_surface.txt"
PUBLIC = ["copilot_tools"] + [
    f"copilot_tools.{name}" for name in ("journal", "middleware", "respond", "testing", "verify")
]


def exports():
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def parameters(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def is_shown(kind, field):
    """Users are not shown a record's bookkeeping, which has a section of its own in the source."""
    bookkeeping = inspect.getsource(kind).partition("# Bookkeeping")[2].partition("#")[0]
    return field != "_" and f" {field}:" not in bookkeeping


def describe(name, value):
    if inspect.isfunction(value):
        yield name + parameters(value)
    elif not inspect.isclass(value) or not value.__module__.startswith("copilot_tools"):
        yield name
    else:
        fields = [key for key in vars(value).get("__annotations__", ()) if is_shown(value, key)]
        yield f"{name}: {' '.join(fields)}".rstrip(": ")
        for member, found in vars(value).items():
            constructed = member == "__init__" and "Do not construct" not in value.__doc__
            if constructed or not member.startswith(("_", "model_")):
                method = getattr(found, "__func__", found)
                if inspect.isfunction(method) or isinstance(method, property):
                    yield from describe(f"{name}.{member}", method)


def surface():
    lines = [line for name, value in exports() for line in describe(name, value)]
    for parser in (command._parser(), cli._parser()):
        lines += [f"{parser.prog} {flag}" for flag in parser._option_string_actions]
    return lines


def test_the_snapshot_is_current():
    """A line that changes or goes may break programs, and then needs a step in the changelog."""
    assert SNAPSHOT.read_text().splitlines() == surface(), "Run `make surface`, and read the diff."


def test_what_public_functions_return_is_exported():
    public = [value for _, value in exports()]
    returned = [f.__annotations__["return"] for f in public if inspect.isfunction(f)]
    ours = [
        kind for kind in returned if getattr(kind, "__module__", "").startswith("copilot_tools")
    ]
    assert ours and [kind for kind in ours if kind not in public] == []


def documented():
    """Each public name, its value and its docstring. A constant's follows its assignment."""
    below_assignments = {
        ast.unparse(getattr(first, "target", None) or first.targets[0]): second.value.value
        for file in (ROOT / "copilot_tools").rglob("*.py")
        for first, second in pairwise(ast.parse(file.read_text(encoding="utf-8")).body)
        if isinstance(first, ast.Assign | ast.AnnAssign) and isinstance(second, ast.Expr)
        if isinstance(second.value, ast.Constant)
    }
    for path, value in exports():
        name = path.rpartition(".")[2]
        own = {name: value}
        yield pytest.param(value, below_assignments.get(name) or value.__doc__, own, id=path)
        for member, found in vars(value).items() if inspect.isclass(value) else ():
            method = getattr(found, "__func__", found)
            overrides = any(hasattr(base, member) for base in value.__mro__[1:])
            is_method = inspect.isfunction(method) or isinstance(method, property)
            if is_method and member[0] != "_" and not overrides:
                yield pytest.param(method, method.__doc__, own, id=f"{path}.{member}")


@pytest.mark.parametrize(("value", "docstring", "names"), list(documented()))
def test_a_public_name_has_its_arguments_and_an_example_that_runs(value, docstring, names):
    """The example imports all that it needs, apart from the name that it is about."""
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    if inspect.isfunction(function) and "Do not construct" not in docstring:
        wanted = inspect.signature(function).parameters.keys() - {"self", "cls"}
        assert wanted <= set(re.findall(r"\w+", docstring.partition(">>>")[0]))
    example = doctest.DocTestParser().get_doctest(docstring, dict(names), "example", None, None)
    assert any(step.want for step in example.examples) and "doctest:" not in docstring
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_examples_also_run_in_their_modules():
    modules = pkgutil.walk_packages(copilot_tools.__path__, "copilot_tools.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    assert sum(r.failed for r in results) == 0 and sum(r.attempted for r in results) > 100


EXTRAS = "langchain sqlalchemy psycopg quickjs jsonschema facturx saxonche openpyxl distributed"


def python_without_extras(code):
    block = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS.split()}))\n"
    return subprocess.run([sys.executable, "-c", block + code], capture_output=True, text=True)


def test_the_library_and_the_refund_desk_need_no_extra():
    done = python_without_extras("from graphs import refund_desk; refund_desk.main()")
    assert done.returncode == 0 and "PASSED" in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "extra"),
    [
        ("import copilot_tools.middleware", "agents"),
        ("import copilot_tools.journal", "sql"),
        ("from copilot_tools.respond import Response; Response('a', payload='1')", "js"),
        ("from copilot_tools.verify import as_world; as_world('postgresql:///x')", "postgres"),
        ("from graphs.invoice_validation.cli import main; main(['--sample'])", "invoices"),
    ],
)
def test_a_feature_names_the_extra_that_it_needs(code, extra):
    last_line = python_without_extras(code).stderr.splitlines()[-1]
    assert f"pip install 'langgraph-copilot-tools[{extra}]'" in last_line


@pytest.mark.slow
def test_a_users_script_passes_mypy_strict():
    script = ROOT / "tests/fixtures/typed_user.py"
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", script], capture_output=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stdout.decode()
    assert "cast" not in script.read_text() and "type: ignore" not in script.read_text()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
