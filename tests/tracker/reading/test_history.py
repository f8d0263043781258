import math

import pytest

from tests.support.writing import WrittenRun
from tracker.logs.folder import DataFolder
from tracker.reading import Api
from tracker.runners.probe.events import (
    DefineMetricEvent,
    MediaEvent,
    MetricsEvent,
    ParameterRow,
    ParametersEvent,
    StepEvent,
    SystemEvent,
)
from tracker.store import history_rows

ODD = ["Loss", "loss", "it's", '"q"', "a.b/c", "{runs}", "$x?", "损失", "row", "run_id"]


def log(run, step, rank=0, **values):
    run.ranks[rank].write(MetricsEvent(step=step, train_step=run.steps, values=values))


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    data = DataFolder(tmp_path_factory.mktemp("data"))
    run = WrittenRun(data, "long", ranks=1, project="a")
    for step in range(1001):
        log(
            run,
            step,
            loss=step / 10,
            **({"acc": step, "epoch": step / 100} if step % 100 == 0 else {}),
        )
    run.end()

    run = WrittenRun(data, "odd", ranks=1, project="a")
    log(run, 0, **{key: index for index, key in enumerate(ODD)})
    log(run, 1, loss=math.nan)
    log(run, 2, Loss=math.inf)
    run.ranks[0].write(MediaEvent(step=2, key="note", kind="text", text="=1+1"))
    run.ranks[0].write(MediaEvent(step=3, key="h", kind="histogram", edges=[0, 1], counts=[2]))
    run.end()

    run = WrittenRun(data, "ranks", ranks=2).step(each={1: {"loss": 3.0}})
    log(run, 0, rank=0, both=5)
    log(run, 0, rank=0, both=1)
    log(run, 0, rank=1, both=2, last_stage=7)
    for rank, own in enumerate(run.ranks):
        own.write(SystemEvent(time=2e9, values={"cpu_percent": 10.0 + rank}))
    run.end()

    for name, counts_anew in (("resumed", False), ("counts anew", True)):
        run = WrittenRun(data, name, ranks=1)
        for step in range(4):
            log(run.step(), step, x=step)
        run.start(1, resumed_at=2)
        for step in range(3):
            log(run.step(loss=9.0), step + 2 * (not counts_anew), x=10 + step)
        run.end()

    WrittenRun(data, "silent", ranks=2, project="a").step(3, each={1: {"loss": 2.0}}).end()
    run = WrittenRun(data, "axes", ranks=1)
    run.ranks[0].write(DefineMetricEvent(name="val/*", step_metric="epoch"))
    for step, values in enumerate(
        [{"val/a": 9}, {"epoch": 1}, {"val/a": 8, "b": 0}, {"epoch": 2, "val/a": 7}]
    ):
        log(run, step, **values)
    run.end()

    WrittenRun(data, "empty", ranks=1).end()
    return Api(dir=data.path)


def columns(frame, *keys):
    return [frame[key].tolist() for key in keys]


def test_samples_are_evenly_spaced_from_the_first_row_to_the_last(api):
    run = api.run("long")
    assert columns(run.history(samples=5), "_step", "loss") == [
        [0, 250, 500, 750, 1000],
        [0, 25, 50, 75, 100],
    ]
    sizes = [len(run.history(samples)) for samples in (2, 500, 1000, 1e6, None)]
    assert sizes == [2, 500, 1000, 1001, 1001]
    assert run.history(1)["_step"].tolist() == [1000]


def test_keys_choose_the_rows_that_have_them_all_before_sampling(api):
    run = api.run("long")
    assert run.history(3, ["loss", "acc"], pandas=False) == [
        {"_step": step, "loss": step / 10, "acc": step} for step in (0, 500, 1000)
    ]
    assert run.history(2, ["loss"], "epoch").to_dict("list") == {"epoch": [0, 10], "loss": [0, 100]}
    assert list(run.history(keys=["_runtime"])) == ["_step", "_runtime"]
    assert run.history(keys=["nothing"]).to_dict("list") == {"_step": [], "nothing": []}


def test_a_defined_x_axis_keeps_its_last_value(api):
    run = api.run("axes")
    assert run.history(keys=["val/a"], x_axis="epoch").values.tolist() == [[1, 8], [2, 7]]
    assert next(iter(run.scan_history(["val/a", "epoch"], min_step=2)))["epoch"] == 1
    assert run.history(keys=["b"], x_axis="epoch").empty


def test_a_scan_gives_every_row_over_its_pages_and_can_be_repeated(api, monkeypatch):
    monkeypatch.setattr(history_rows, "PAGE_VALUES", 400)
    run = api.run("long")
    scan = run.scan_history()
    assert list(scan) == list(scan) == run.history(None, pandas=False)
    window = run.scan_history(["acc"], min_step=100, max_step=300)
    assert list(window) == [{"_step": 100, "acc": 100}, {"_step": 200, "acc": 200}]


def test_any_key_is_a_column_and_nan_is_no_gap(api):
    run = api.run("odd")
    assert [run.history()[key][0] for key in ODD] == list(range(len(ODD)))
    assert run.history(keys=ODD).iloc[0].tolist() == [0, *range(len(ODD))]
    _, second, third, fourth = run.scan_history()
    assert math.isnan(second["loss"]) and "Loss" not in second
    assert (third["Loss"], third["note"], "loss" in third) == (math.inf, "=1+1", False)
    assert (
        fourth["h"]
        == run.history()["h"][3]
        == {"_type": "histogram", "bins": [0, 1], "values": [2]}
    )
    assert run.history(keys=["loss"])["_step"].tolist() == [0, 1]


def test_the_lowest_rank_and_its_last_value_win(api):
    run = api.run("ranks")
    assert columns(run.history(), "both", "last_stage") == [[1], [7]]
    assert columns(run.history(rank=1), "both") == [[2]]
    system = run.history(stream="system")
    assert columns(system, "_rank", "system.cpu_percent") == [[0, 1], [10, 11]]


def test_a_restart_replaces_the_steps_that_it_takes_again(api):
    run = api.run("resumed")
    found = columns(run.history(), "_step", "x", "_attempt")
    assert found == [[0, 1, 2, 3, 4], [0, 1, 10, 11, 12], [0, 0, 1, 1, 1]]
    assert columns(run.history(attempt=0), "x") == [[0, 1, 2, 3]]
    assert columns(run.history(stream="steps"), "_step", "loss") == [
        [1, 2, 3, 4, 5],
        [1, 0.5, 9, 9, 9],
    ]


def test_models_that_take_turns_keep_their_own_losses(data):
    run = WrittenRun(data, ranks=1)
    rows = [
        ParameterRow(model=model, name="w", shape=[1], dtype="float32", optimizer=index, group=0)
        for index, model in enumerate("DG")
    ]
    run.ranks[0].write(ParametersEvent(rows=rows))
    for update in range(4):
        run.ranks[0].write(StepEvent(step=update + 1, optimizers=[update % 2], loss=update))
    history = Api().run(run.end().id).history()
    assert columns(history, "_step", "loss.D", "loss.G") == [[1, 2], [0, 2], [1, 3]]


def test_a_counter_that_starts_again_after_a_checkpoint_hides_nothing(api):
    run = api.run("counts anew")
    assert columns(run.history(), "_step", "x") == [[0, 1, 2, 3, 0, 1, 2], [0, 1, 2, 3, 10, 11, 12]]
    assert [row["x"] for row in run.scan_history(["x"])] == [0, 1, 2, 3, 10, 11, 12]


def test_a_run_that_logs_nothing_has_the_probes_loss_as_a_mean_over_ranks(api):
    run = api.run("silent")
    found = columns(run.history(), "_step", "loss", "lr")
    assert found == [[1, 2, 3], [1.5, 1.25, pytest.approx(7 / 6)], [0.1] * 3]
    assert [row["loss"] for row in run.scan_history(min_step=2, max_step=3)] == [1.25]
    assert (run.summary["loss"], run.summary["_step"]) == (run.final_loss, 3)
    assert columns(api.run("ranks").history(keys=["loss"]), "loss") == [[2.0]]
    assert api.run("empty").history().empty and not list(api.run("empty").scan_history())


def test_histories_follow_the_order_of_the_runs(api):
    runs = api.runs("a", order="-display_name")
    silent, odd, long = (run.id for run in runs)
    frame = runs.histories(2, ["loss"], format="pandas")
    assert list(frame) == ["_step", "loss", "run_id"]
    found = columns(frame, "run_id", "_step")
    assert found == [[silent, silent, odd, odd, long, long], [1, 3, 0, 1, 0, 1000]]
    assert runs.histories(1, ["acc"]) == [{"_step": 1000, "run_id": long, "acc": 1000}]
    assert runs.histories(1, ["run_id"]) == [{"_step": 0, "run_id": odd}]
    assert api.runs(filters={"state": "killed"}).histories() == []


def test_the_history_of_a_live_run_grows(data):
    written = WrittenRun(data, ranks=1)
    log(written, 0, x=1)
    run = Api().run("latest")
    assert (run.state, len(run.history())) == ("running", 1)
    log(written, 1, x=2)
    assert columns(run.history(), "x") == [[1, 2]]
    written.end()


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"keys": "loss"}, "list of strings"),
        ({"samples": 0}, "at least 1"),
        ({"samples": "5"}, "whole number"),
        ({"stream": "gpu"}, "'gpu'"),
    ],
)
def test_a_wrong_argument_is_named(api, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        api.run("long").history(**arguments)
