"""The notebooks run with no key, show what is committed, and take a real model in one line."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.services.clients import Reply, Service

FOLDER = Path(__file__).parents[1] / "notebooks"
ANSWER = {"message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}

pytestmark = pytest.mark.slow


@pytest.fixture(params=sorted(FOLDER.glob("*.ipynb")), ids=lambda file: file.stem)
def notebook(request):
    return nbformat.read(request.param, as_version=4)


def tagged(notebook, tag):
    (cell,) = [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]
    return cell


def run(notebook, folder):
    resources = {"metadata": {"path": folder}}
    NotebookClient(notebook, timeout=200, coalesce_streams=True, resources=resources).execute()


def shown(notebook):
    """The text of each output. A chart has only its size as text."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [
        output.get("text") or output.data["text/plain"]
        for output in outputs
        if output.get("name") != "stderr"
    ]


def test_it_shows_what_is_committed(notebook, tmp_path):
    committed = shown(notebook)
    run(notebook, tmp_path)
    assert shown(notebook) == committed
    assert not tagged(notebook, "exercise").outputs and tagged(notebook, "solution").outputs


def test_one_line_swaps_in_a_model_that_follows_no_script(notebook, tmp_path, monkeypatch):
    cell = tagged(notebook, "real-model")
    cell.source = cell.source.replace("MODEL = None", 'MODEL = "openai:small"')
    with Service() as service:
        service.reply = Reply(200, {"choices": [ANSWER]})
        monkeypatch.setenv("OPENAI_BASE_URL", service.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        run(notebook, tmp_path)
    assert {request["model"] for request in service.requests} == {"small"}
