"""The real-model benchmark scores, saves and resumes correctly. No model runs here."""

import json

import openai
import pytest

from benchmarks.order_desk import create_database, make_job, score
from benchmarks.real_model import main, run
from copilot_tools.testing import ScriptedModel
from tests.helpers import openai_reply
from tests.servers import execute, http_server


def test_the_score_counts_right_falsely_done_and_harmful(tmp_path):
    job, path = make_job(1), tmp_path / "orders.db"
    create_database(job, path).dispose()
    made, mistaken = job.requests[:2]
    for request, order in [(made, made.order), (mistaken, mistaken.order + 1)]:
        execute(path, f"update orders set {request.column} = '{request.value}' where id = {order}")
    counts = score(job, path, called_done=[True, True, True, False])
    assert counts == {"tasks": 4, "right": 1, "falsely_done": 2, "harmful_writes": 1}


def test_an_answer_that_is_neither_yes_nor_no_is_counted_apart():
    result = run(ScriptedModel(script=["Done.", "**Yes.**", "No", "Nothing.", ""]), "plain", 1)
    assert (result["falsely_done"], result["unclear"]) == (1, 2)


def test_a_run_that_the_provider_stops_is_resumed_and_not_mixed_with_another(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("OPENAI_API_KEY", "not for this server")
    keys, replies_left = [], 4

    def answer(request, body):
        nonlocal replies_left
        keys.append(request.headers["Authorization"])
        replies_left -= 1
        return openai_reply("Done.") if replies_left >= 0 else (401, b"{}")

    with http_server(answer) as url:
        options = ["--url", url, "--arms", "workers", "--seeds", "1", "2", "--out", str(tmp_path)]
        with pytest.raises(openai.AuthenticationError):
            main(["idler", *options])
        assert [file.name for file in tmp_path.glob("*.json")] == ["workers-1.json"]
        replies_left = 4  # enough for the second job alone
        main(["idler", *options])
        with pytest.raises(SystemExit, match="another model"):
            main(["another", *options])
    assert "| workers | 8 | 0 | 8 | 0 | 0 |" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "workers-2.json").read_text())["calls"]) == 4
    assert set(keys) == {"Bearer none"}
