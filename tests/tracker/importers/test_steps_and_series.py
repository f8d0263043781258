"""Tables whose steps restart, repeat or hide under another name."""

import json
from collections import defaultdict
from pathlib import Path

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.importing import by_row
from tracker.importers.source_run import ImportContext, Options
from tracker.importers.tables.runs import runs
from tracker.runners.probe.events import MetricsEvent


def read(folder, content):
    """The `step:value` pairs of each `run key`, and the notes. A bar stands for a line's end."""
    path, notes, curves = folder / "t.txt", [], defaultdict(list)
    path.write_text(content.replace("|", "\n") + "\n")
    for run in runs(path, "t", ImportContext(Options(), notes.append, lambda _: None)):
        for row in (record for record in by_row(run) if isinstance(record, MetricsEvent)):
            for key, value in row.values.items():
                curves[f"{run.name} {key}"].append(f"{row.step}:{value:g}")
    return {curve: " ".join(points) for curve, points in curves.items()}, "\n".join(notes).replace(
        f"{folder}/", ""
    )


def lines(*rows):
    return "|".join(map(json.dumps, rows))


def chart(axis, *rows):
    curves = [f"{run} - {key}" for run in "ab" for key in ("_step", "loss")]
    header = [axis, *(curve + band for curve in curves for band in ("", "__MIN", "__MAX"))]
    cells = ([x, *(cell for cell in rest for _ in range(3))] for x, *rest in rows)
    return "|".join(",".join(map(str, row)) for row in [header, *cells])


SPLIT = {"t train/loss": "1:4 2:3", "t val/loss": "1:6 2:5"}
FOLDS = {"t/fold=0 loss": "1:4 2:3", "t/fold=1 loss": "1:6 2:5"}
MODELS = {"vit loss": "1:4 2:3", "cnn loss": "1:6 2:5"}
HISTORY = {"t loss": "0:4 1:3", "t val_loss": "0:6 1:5"}
FRAME = pandas.DataFrame({"epoch": [1, 2], "loss": [4, 3]})

CLEAR = {
    "step restarts each epoch": (
        "epoch,step,loss|0,0,5|0,1,4|0,2,3|1,0,2|1,1,1",
        {"t loss": "0:5 1:4 2:3 3:2 4:1", "t epoch": "0:0 1:0 2:0 3:1 4:1"},
    ),
    "batch restarts each epoch": (
        "epoch,batch,loss|1,0,4|1,100,3|2,0,2|2,100,1",
        {"t loss": "0:4 100:3 200:2 300:1"},
    ),
    "a global step beside one that restarts": (
        "step,global_step,loss|1,1,4|2,2,3|1,3,2",
        {"t loss": "1:4 2:3 3:2"},
    ),
    "evaluations count their own batches": (
        "mode,epoch,iter,loss,AP|train,1,10,4|train,1,20,3|val,1,70,,8"
        "|train,2,10,2|train,2,20,1|val,2,70,,9",
        {"t loss": "10:4 20:3 30:2 40:1", "t AP": "20:8 40:9", "t epoch": "10:1 20:1 30:2 40:2"},
    ),
    "the first epoch of such a log": (
        "mode,epoch,iter,loss,AP|train,1,10,4|train,1,20,3|val,1,4,,8",
        {"t loss": "10:4 20:3", "t AP": "20:8"},
    ),
    "evaluations have only the epoch": (
        lines(
            {"seed": 7},
            {"epoch": 1, "step": 5, "loss": 4},
            {"epoch": 1, "step": 10, "loss": 3},
            {"epoch": 1, "accuracy": 8},
        ),
        {"t loss": "5:4 10:3", "t accuracy": "10:8", "t seed": None},
    ),
    "rows of one step with other keys": (
        "epoch,step,loss,val_loss|0,49,4,|0,99,3,|0,99,,6|1,149,2,|1,149,,5",
        {"t loss": "49:4 99:3 149:2", "t val_loss": "99:6 149:5", "t epoch": "49:0 99:0 149:1"},
    ),
    "newest first": ("step,loss|3,1|2,2|1,3", {"t loss": "3:1 2:2 1:3"}),
    "lengths of episodes": (
        "episode,reward,steps|1,10,200|2,25,500|3,90,120",
        {"t reward": "1:10 2:25 3:90", "t steps": "1:200 2:500 3:120"},
    ),
    "lengths that happen to rise": ("episode,reward,steps|1,5,20|2,6,50", {"t reward": "1:5 2:6"}),
    "lengths called step": ("Episode,Step,reward|1,90,5|2,50,6", {"t reward": "1:5 2:6"}),
    "steps that count": ("steps,loss|100,4|200,3", {"t loss": "100:4 200:3"}),
    "steps so far and in all": (
        "current_steps,total_steps,epoch,loss|5,20,0.25,4|10,20,0.5,3",
        {"t loss": "5:4 10:3"},
    ),
    "timesteps": (
        "time/iterations,time/total_timesteps,loss|1,2048,4|2,4096,3",
        {"t loss": "2048:4 4096:3"},
    ),
    "a duration in a section": ("epoch,time/step,loss|1,0.25,4", {"t time/step": "1:0.25"}),
    "epoch of a total": ("epoch,loss|1/3,4|[2/3],3|Epoch 3/3,2", {"t loss": "1:4 2:3 3:2"}),
    "fractions of epochs": ("step,epoch,loss|1,1.125,4", {"t epoch": "1:1.125"}),
    "a split": ("step,split,loss|1,train,4|1,val,6|2,train,3|2,val,5", SPLIT),
    "a split by any name": ("step,kind,loss|1,train,4|2,Train,3|1,val,6|2,val,5", SPLIT),
    "a split in a long table": (
        "step,split,metric,value|1,train,loss,4|1,val,loss,6|2,train,loss,3|2,val,loss,5",
        SPLIT,
    ),
    "a split at other steps": (
        "step,phase,loss|1,train,4|2,val,6|3,train,3",
        {"t train/loss": "1:4 3:3", "t val/loss": "2:6"},
    ),
    "a split that only evaluations name": (
        "step,split,loss|1,,4|2,,3|3,,2|3,val,6",
        {"t loss": "1:4 2:3 3:2", "t val/loss": "3:6"},
    ),
    "accents apart": ("run,step,x|\xe9,1,4|e\u0301,2,3", {"\xe9 x": "1:4 2:3"}),
    "a step that pandas left empty": ("step,x,y|1.0,4,|nan,,3", {"t x": "1:4", "t y": "None:3"}),
    "stages in turn": ("step,stage,loss|1,warmup,4|2,main,3", {"t loss": "1:4 2:3"}),
    "ranks": ("step,rank,loss|1,0,4|1,1,6", {"t rank=0/loss": "1:4", "t rank=1/loss": "1:6"}),
    "folds": ("fold,epoch,loss|0,1,4|0,2,3|1,1,6|1,2,5", FOLDS),
    "folds in turn": ("epoch,loss,fold|1,4,0|1,6,1|2,3,0|2,5,1", FOLDS),
    "models": ("epoch,model,loss|1,vit,4|2,vit,3|1,cnn,6|2,cnn,5", MODELS),
    "models, seeds and splits": (
        "model,seed,epoch,split,loss|a,1,1,train,4|a,1,1,val,6|a,2,1,train,3|b,1,1,train,2",
        {"a/seed=1 val/loss": "1:6", "a/seed=2 loss": "1:3", "b/seed=1 loss": "1:2"},
    ),
    "a table of runs": (
        "Name,State,epochs,loss|a,finished,10,3|b,failed,20,9|c,finished,30,5",
        {"a loss": "0:3", "b loss": "0:9", "b epochs": "0:20", "c loss": "0:5"},
    ),
    "a table of runs with their last steps": (
        "Name,State,_step,loss|a,finished,10,3|b,failed,20,9",
        {"a loss": "10:3", "b loss": "20:9"},
    ),
    "a table of models": ("model,epochs,loss|a,10,3|b,20,9", {"a loss": "0:3", "b epochs": "0:20"}),
    "a chart over tokens": (
        chart("tokens", (1000, 0, 4, 0, 6), (2000, 1, 3, "", ""), (3000, 2, 2, 2, 5)),
        {"a loss": "1000:4 2000:3 3000:2", "b loss": "1000:6 3000:5", "a _step": None},
    ),
    "a chart over fractions": (
        chart("train/epoch", (0.5, 7, 4, 3, 6), (1, 14, 3, "", "")),
        {"a loss": "7:4 14:3", "b loss": "3:6", "a train/epoch": "7:0.5 14:1"},
    ),
    "printed tensors": (
        'step,loss|1,tensor([4.])|2,"tf.Tensor(3.0, shape=(), dtype=float32)"'
        "|3,\"tensor(2., device='cuda:0', grad_fn=<NllLossBackward0>)\"|4,np.float32(1.5)|5,[[1]]"
        '|6,"<tf.Tensor: shape=(), dtype=float32, numpy=0.5>"',
        {"t loss": "1:4 2:3 3:2 4:1.5 5:1 6:0.5"},
    ),
    "printed dicts": (
        "{'step': 1, 'loss': tensor(4.), 'best': True}|{'step': 2, 'loss': nan, 'best': None}",
        {"t loss": "1:4 2:nan", "t best": "1:1"},
    ),
    "a history": (lines({"loss": [4, 3], "val_loss": [6, 5]}), HISTORY),
    "a history beside settings": (
        json.dumps({"lr": 1, "history": {"loss": [4, 3], "val_loss": [6, 5]}}, indent=1),
        HISTORY | {"t lr": None},
    ),
    "rows under their steps": (lines({"5": {"x": 4}, "10": {"x": 3}}), {"t x": "5:4 10:3"}),
    "cells under their steps": (
        lines({"x": {"5": 4, "10": 3}, "y": {"10": 6}}),
        {"t x": "5:4 10:3", "t y": "10:6"},
    ),
    "a list for each split": (
        lines(
            {
                "train": [{"step": 1, "loss": 4}, {"step": 2, "loss": 3}],
                "val": [{"step": 1, "loss": 6}, {"step": 2, "loss": 5}],
            }
        ),
        SPLIT,
    ),
    **{
        f"pandas' {orient}": (FRAME.to_json(orient=orient), {"t loss": "1:4 2:3"})
        for orient in ("columns", "split", "records", "index", "table")
    },
}
GUESSED = {
    "a second fit": (
        "epoch,loss,lr|0,5,1|1,4,1|2,3,1|0,2,2|1,1,2",
        {"t loss": "0:5 1:4 2:3 3:2 4:1"},
    ),
    "a resume": (
        "step,loss,accuracy|10,5|20,4|20,,7|30,9|40,nan|40,,0|30,3",
        {"t loss": "10:5 20:4 30:3", "t accuracy": "20:7"},
    ),
    "a resume within an epoch": (
        "epoch,iter,loss|1,1,6|1,2,5|1,3,4|2,1,3|2,2,9|2,3,9|2,2,2|2,3,1",
        {"t loss": "1:6 2:5 3:4 4:3 5:2 6:1"},
    ),
    "a resume in a long table": (
        "step,key,value|1,a,1|1,b,1|2,a,9|2,b,9|3,a,9|3,b,9|2,a,2|2,b,2",
        {"t a": "1:1 2:2", "t b": "1:1 2:2"},
    ),
    "only an epoch for each batch": (
        "epoch,loss|0,4|0,3|1,2|1,1",
        {"t loss": "0:4 1:3 2:2 3:1", "t epoch": "0:0 1:0 2:1 3:1"},
    ),
    "a setting called epochs": ("epochs,loss|10,4|20,3|10,2", {"t loss": "0:4 1:3 2:2"}),
    "two writers": (
        "step,loss|1,1|1,2|2,1|3,1|2,2|3,2",
        {"t loss": "1:1 1:2 2:1 3:1 2:2 3:2"},
    ),
    "two values in a long table": ("step,key,value|1,a,1|1,a,2", {"t a": "1:1 1:2"}),
    "a step that rises and falls": ("step,x|9,1|20,2|5,3", {"t x": "9:1 20:2 5:3"}),
    "a sweep over a number": (
        "lr,epoch,loss|0.1,1,4|0.1,2,3|0.01,1,6|0.01,2,5",
        {"t/lr=0.1 loss": "1:4 2:3", "t/lr=0.01 loss": "1:6 2:5"},
    ),
    "a sweep over a word": (
        "epoch,loss,norm|1,4,none|2,3,none|1,6,batch|2,5,batch",
        {"none loss": "1:4 2:3", "batch loss": "1:6 2:5"},
    ),
    "a sweep logged at other steps": (
        "norm,step,loss|a,10,4|a,20,3|b,15,6|b,25,5",
        {"a loss": "10:4 20:3", "b loss": "15:6 25:5"},
    ),
    "results at one step": ("epoch,norm,x|9,a,4|9,b,3", {"a x": "9:4", "b x": "9:3"}),
    "batches and evaluations with only an epoch": (
        "epoch,phase,loss|1,train,4|1,train,3|1,val,6|2,train,2|2,train,1|2,val,5",
        {"t train/loss": "0:4 1:3 2:2 3:1", "t val/loss": "1:6 3:5"},
    ),
    "units under the names": ("loss,lr|nats,-|4,1", {"t loss": "1:4"}),
    "a total under the runs": ("Name,State,x|a,ok,1|Total,,1", {"Total x": None}),
    "one name in two spellings": ("run,step,x|a,1,1|A,2,2", {"a x": "1:1"}),
    "lists of two lengths": (lines({"loss": [4, 3], "x": [6]}), {"t x": "0:6"}),
}


@pytest.mark.parametrize("case", CLEAR)
def test_a_table_gives_what_its_writer_meant(tmp_path, case):
    content, expected = CLEAR[case]
    curves, notes = read(tmp_path, content)
    assert {curve: curves.get(curve) for curve in expected} == expected
    assert not notes


@pytest.mark.parametrize("case", GUESSED)
def test_a_guess_is_named(tmp_path, case, snapshot):
    content, expected = GUESSED[case]
    curves, notes = read(tmp_path, content)
    assert {curve: curves.get(curve) for curve in expected} == expected
    assert notes == snapshot


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    header=st.sampled_from(["epoch,step", "step,rank", "fold,epoch", "lr,iter", "episode,steps"]),
    rows=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=8),
)
def test_no_value_is_lost_or_shares_a_step_in_silence(tmp_path_factory, header, rows):
    content = "|".join([f"{header},x", *(f"{a},{b},{n}" for n, (a, b) in enumerate(rows))])
    curves, notes = read(tmp_path_factory.getbasetemp(), content)
    points = [(c, p.split(":")[0]) for c in curves if c.endswith("x") for p in curves[c].split()]
    assert len(points) == len(rows) or "resume" in notes
    assert len(set(points)) == len(points) or "more than once" in notes


def test_a_table_of_runs_keeps_how_each_ended_and_runs_that_share_a_name(tracker):
    Path("t.csv").write_text("Name,State,loss\na,finished,1\nb,crashed,2\na,finished,3\n")
    tracker("import", "t.csv")
    assert tracker.rows("SELECT name, status, final_loss FROM runs ORDER BY 3") == [
        ("a", "finished", 1),
        ("b", "failed", 2),
        ("a", "finished", 3),
    ]


def checkpoint(step):
    history = [{"step": n, "epoch": n / 100, "loss": 100 / n} for n in range(50, step + 1, 50)]
    path = Path(f"out/checkpoint-{step}/trainer_state.json")
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"global_step": step, "log_history": history}, indent=2))
    return path


def test_a_trainers_folder_is_one_run_that_grows_with_each_checkpoint(tracker):
    oldest = checkpoint(50)
    [run] = tracker.imports("out")
    checkpoint(100)
    torn = checkpoint(200)
    torn.write_text(torn.read_text()[:-20])
    for path in (".", oldest, oldest.parent):
        assert [found["id"] for found in tracker.imports(path)] == [run["id"]]
    assert tracker.rows("SELECT name, steps, final_loss FROM runs") == [("out", 100, 1)]


def test_a_search_finds_the_logs_that_tools_write_under_fixed_names(tracker):
    for name, content in {
        "ppo/progress.csv": "time/total_timesteps,reward\n2048,1\n",
        "keras/history.json": lines({"loss": [2, 1]}),
        "mm/1.log.json": lines({"iter": 1, "loss": 3}),
        "mm/metrics.json": lines({"accuracy": 1}),
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    assert [run["name"] for run in tracker.imports(".")] == ["keras/history", "mm/1.log", "ppo"]


def test_a_secret_in_a_table_is_masked_and_is_not_new_the_next_time(tracker):
    Path("t.csv").write_text("step,x,url\n1,1,https://me:hunter2@a.invalid\n2,1,none\n")
    tracker("import", "t.csv")
    assert not any(b"hunter2" in content for content in tracker.files().values())
    assert [run["changed"] for run in tracker.imports("t.csv")] == [False]
