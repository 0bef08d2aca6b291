import base64
import io
import re
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from PIL import Image

import hotlap

from helpers import TINY, rows, run_script, train
from toy_envs import Guess


def test_the_last_event_has_the_closing_score_and_can_still_log(out):
    events = []

    def watch(event):
        events.append(event)
        if event.kind == "end":
            event.log(last=event.scores.mean)
            event.stop()

    run = train(Guess, out, callback=watch, metrics="wrong:sum")
    assert [event.kind == "end" for event in events] == [False] * (len(events) - 1) + [True]
    assert events[-1].metrics["score/return"] == run.eval_mean == rows(run)[-1]["last"]
    assert events[-1].metrics["score/wrong"] == 5 - run.eval_mean
    assert not run.cut_short
    assert [row["step"] for row in rows(run)].count(run.steps) == 1


def test_a_run_with_no_evaluation_ends_with_no_score(out):
    events = []
    train(Guess, out, callback=events.append, eval_episodes=0)
    assert (events[-1].kind, events[-1].scores) == ("end", None)


def test_a_notebook_shows_the_curve_as_it_grows_and_a_run_draws_itself(monkeypatch):
    for name in "IPYTHONDIR", "JUPYTER_RUNTIME_DIR":
        monkeypatch.setenv(name, str(Path.cwd()))
    manager, client = start_new_kernel()

    def shown(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", reply["content"]
        frames = [(x["msg_type"], x["content"].get("data", {}).get("image/png")) for x in messages]
        return [(kind, base64.b64decode(frame)) for kind, frame in frames if frame]

    try:
        call = f"hotlap.train('CartPole-v1', preset='none', **{TINY | {'steps': 256}}"
        (first, early), *_, (later, late), (result, drawn) = shown(f"import hotlap\n{call})")
        assert (first, later, result) == ("display_data", "update_display_data", "execute_result")
        assert early != late == drawn
        assert Image.open(io.BytesIO(drawn)).format == "PNG"
        assert not shown(f"run = {call}, quiet=True)")
        assert shown(f"run = {call}, seeds=2, jobs=1)")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


MLFLOW = """
run = mlflow.last_active_run()
assert mlflow.get_run(run.info.run_id).data.metrics["score/return"] == done.eval_mean
assert len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "episode/return")) > 1
"""
WANDB = """
from pathlib import Path
(kept,) = Path("wandb").glob("offline-run-*/*.wandb")
assert b"score/return" in kept.read_bytes() and kept.read_bytes().count(b"episode/return") > 1
"""


@pytest.mark.parametrize(("tracker", "check"), [("mlflow", MLFLOW), ("wandb", WANDB)], ids="mw")
def test_the_manuals_lines_for_a_tracker_work(tracker, check, tmp_path, monkeypatch):
    for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    page = (Path(hotlap.__file__).parents[2] / "docs/results.md").read_text("utf-8")
    (lines,) = re.findall(rf"```py\n(import hotlap, {tracker}\n.*?)```", page, re.S)
    done = run_script(lines + check, tmp_path)
    assert done.returncode == 0, done.stderr
