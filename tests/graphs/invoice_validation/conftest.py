import json

import pytest

from graphs.invoice_validation.cli import main


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    """Run `validate-invoices --json`. Gives the document, or with `status=2` the error."""

    def run(*args, status=0):
        capsys.readouterr()
        code = main([*map(str, args), "--json"])
        output = capsys.readouterr()
        assert code == status, output.err + output.out[-2000:]
        return output.err if status == 2 else json.loads(output.out)

    return run
