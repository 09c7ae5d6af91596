import pytest
import yaml

from copilot_tools.respond import load_workflow


@pytest.fixture
def load(tmp_path):
    def load(document, **options):
        (tmp_path / "flow.yaml").write_text(yaml.safe_dump(document))
        return load_workflow(tmp_path / "flow.yaml", **options)

    return load
