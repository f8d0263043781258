import copy
import math

import pandas as pd
import pytest

from tests.support.writing import WrittenRun
from tracker import Histogram
from tracker.errors import CommError
from tracker.logs.folder import DataFolder
from tracker.reading import Api
from tracker.runners.probe.events import MetricsEvent, UpdateEvent
from tracker.store import Store

RUNS = {
    "a": {
        "config": {"lr": 0.1, "LR": 5, "opt": {"name": "adam"}, "amp": True, "seed": 2**60 + 1},
        "summary": {"loss": 0.5, "eval.acc": 0.9},
        "tags": ["x", "y"],
        "group": "g",
    },
    "b": {"config": {"lr": 0.01, "opt.name": "sgd", "amp": 1}, "summary": {"loss": 0.2}},
    "c": {"config": {"lr": "auto", "bn": False}, "summary": {"loss": math.nan}, "tags": ["y"]},
    "d/1": {"config": {"job_type": "eval"}},
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    data = DataFolder(tmp_path_factory.mktemp("data"))
    for day, (name, description) in enumerate(RUNS.items()):
        began = 1704067200 + 86400 * day  # from 2024-01-01
        run = WrittenRun(data, name, 1, run_id=f"id{day}", project="p", time=began, **description)
        run.ranks[0].write(MetricsEvent(time=began + 5, step=7, values={"x": 1}))
        run.end(code=int(name == "c"))
    WrittenRun(data, "drifts").step(3).step(3, drifted=[1]).end()
    WrittenRun(data, "hidden", 1, project="p", archived=True).end()
    return Api(dir=data.path)


def names(runs):
    return " ".join(run.name for run in runs)


def test_paths_name_projects_and_runs(api):
    assert [project.name for project in api.projects()] == ["p", "uncategorized"]
    assert names(api.runs("team/p")) == names(api.runs("p")) == "a b c d/1"
    assert names(api.runs()) == "a b c d/1 drifts"
    assert names(api.runs("uncategorized")) == "drifts"
    for path in ("team/p/id3", "p/id3", "/team/p/runs/id3", "id3", "d/1"):
        assert api.run(path).path == ["local", "p", "id3"]
    with pytest.raises(ValueError, match=r"no project 'q'.* has p and uncategorized"):
        api.runs("team/q")
    with pytest.raises(CommError, match="in project 'q', there is no run 'id0'"):
        api.run("team/q/id0")


def test_a_run_has_wandbs_attributes(api):
    run = api.run("a")
    assert (run.id, run.state, run.tags, run.group) == ("id0", "finished", ["x", "y"], "g")
    assert (run.created_at, run.config) == ("2024-01-01T00:00:00Z", RUNS["a"]["config"])
    position = {"_step": 7, "_runtime": 5, "_timestamp": 1704067205}
    assert run.summary._json_dict == RUNS["a"]["summary"] | position == copy.deepcopy(run.summary)
    assert run.summary["eval"]["acc"] == run.summary.get("eval.acc") == run.summary.eval.acc == 0.9
    assert run.summary.get("nothing") is None and math.isnan(api.run("c").summary["loss"])
    [finding] = api.run("drifts").findings
    assert (finding.kind, finding.step) == ("replica_desync", 4)


@pytest.mark.parametrize(
    "filters, expected",
    [
        ({"config.lr": 0.1}, "a"),
        ({"config.lr.value": {"$lt": 1}}, "a b"),
        ({"config.lr": {"$gte": 0.01, "$lt": 0.1}}, "b"),
        ({"config.lr": {"$ne": 0.1}}, "b c d/1"),
        ({"config.lr": {"$exists": False}}, "d/1"),
        ({"config.lr": None}, "d/1"),
        ({"config.LR": 5.0}, "a"),
        ({"config.amp": True}, "a"),
        ({"config.opt.name": {"$in": ["adam", "sgd"]}}, "a b"),
        ({"config.opt.name": {"$regex": "^s"}}, "b"),
        ({"summary_metrics.loss": {"$gt": 0}}, "a b"),
        ({"summary_metrics.loss": math.nan}, "c"),
        ({"summaryMetrics.eval.acc": {"$not": {"$gt": 0.5}}}, "b c d/1"),
        ({"tags": "y"}, "a c"),
        ({"tags": {"$nin": ["x"]}}, "b c d/1"),
        ({"tags": {"$all": ["y", "x"]}}, "a"),
        ({"$or": [{"state": "failed"}, {"group": "g"}]}, "a c"),
        ({"$nor": [{"name": "id0"}, {"displayName": {"$regex": "[bc]"}}]}, "d/1"),
        ({"$and": [{"jobType": "eval"}, {"duration": {"$gt": 0}}]}, "d/1"),
        ({"createdAt": {"$gt": "2024-01-02T01:00:00+01:00", "$lte": "2024-01-03"}}, "c"),
        ({"archived": True}, "hidden"),
    ],
    ids=str,
)
def test_filters(api, filters, expected):
    assert names(api.runs("p", filters)) == expected


@pytest.mark.parametrize(
    "filters, cause",
    [
        ({"config.lr": {"$near": 1}}, r"no operator \$near"),
        ({"$or": [{"state": "finished"}, {"$xor": []}]}, r"joined by \$xor"),
        ({"lr": 0.1}, "no field 'lr'"),
        ({"tags": {"$in": "x"}}, "takes a list"),
        ({"name": {"$regex": "("}}, "no regular expression"),
        ({"created_at": {"$gt": "yesterday"}}, "no date"),
        ("state = finished", "a filter is a dict"),
    ],
    ids=str,
)
def test_a_wrong_filter_is_an_error_even_with_no_runs(data, filters, cause):
    with pytest.raises(ValueError, match=cause):
        Api().runs(filters=filters)


def test_runs_without_a_number_come_last_in_either_order(api):
    assert names(api.runs("p", order="+summary_metrics.loss")) == "b a c d/1"
    assert names(api.runs("p", order="-summary_metrics.loss")) == "a b c d/1"
    assert names(api.runs("p", order="-config.lr.value")) == "a b c d/1"
    assert names(api.runs("p", order="-created_at")) == "d/1 c b a"


def test_settings_and_results_are_typed_columns(api):
    frame = api.runs("p").to_dataframe().set_index("name")
    assert frame["config.opt.name"][:2].tolist() == ["adam", "sgd"]
    assert (frame["config.seed"]["a"], frame["config.LR"]["a"]) == (2**60 + 1, 5)
    kinds = frame.dtypes[["config.seed", "config.bn", "summary.loss", "summary.eval.acc"]]
    assert list(map(str, kinds)) == ["Int64", "boolean", "float64", "float64"]
    assert frame["created_at"]["b"] == pd.Timestamp("2024-01-02", tz="UTC")
    assert api.runs("p", {"group": "none"}).to_dataframe().empty


def test_more_runs_take_no_more_queries(api, monkeypatch):
    queries, query = [], Store._query
    monkeypatch.setattr(Store, "_query", lambda *given: queries.append(1) or query(*given))

    def count(filters):
        queries.clear()
        runs = api.runs("p", filters)
        runs.to_dataframe(), runs.histories(), [run.metadata for run in runs]
        return len(queries)

    count({})  # the first one checks the store's files
    assert count({"name": "id0"}) == count({})


def test_edits_are_stored_by_update_and_keep_what_the_job_sets_meanwhile(data):
    written = WrittenRun(data, ranks=1, tags=["old"], config={"a": {"b": 1}}, summary={"e.x": 1})
    run = Api().run("latest")
    run.name, run.tags, run.notes = "new", ["best"], "why"
    run.config["a"]["b"], run.config["api_key"] = 2, "abcdefgh12345678"
    run.summary["e"]["x"] = 3
    assert Api().run(run.id).name == "run"
    written.supervisor.write(UpdateEvent(summary={"late": 1}))
    run.update()
    run.summary.update({"test": 0.5})
    written.end()
    stored = Api().run(run.id)
    assert (stored.name, stored.tags, stored.notes) == ("new", ["best"], "why")
    assert stored.config == {"a": {"b": 2}, "api_key": "***"}
    assert stored.summary == {"e.x": 3, "late": 1, "test": 0.5}
    stored.summary.update(spread=Histogram(np_histogram=([3], [0, 1])))
    assert Api().run(run.id).summary["spread"]["values"] == [3]


def test_keys_are_renamed_and_removed(data):
    summary = {"old": 1, "a.x": 2, "a.y": 3, "b.x": 4, "b.y": 5}
    WrittenRun(data, ranks=1, config={"lr": 0.1}, summary=summary).end()
    run = Api().run("latest")
    run.summary["new"] = run.summary["old"]
    del run.summary["old"], run.summary["a"]["x"]
    assert run.summary.pop("b") == {"x": 4, "y": 5}
    run.config["rate"] = run.config.pop("lr")
    run.summary.update()
    stored = Api().run("latest")
    assert (stored.summary, stored.config) == ({"new": 1, "a.y": 3}, {"rate": 0.1})
    run.summary.update(old=1)
    assert Api().run("latest").summary["old"] == 1


def test_an_archived_run_is_found_by_a_joined_filter(data):
    WrittenRun(data, ranks=1, archived=True).end()
    assert (len(Api().runs()), len(Api().runs(filters={"$or": [{"archived": True}]}))) == (0, 1)
