import json
import re
import shlex
import shutil
import sys

import pytest

from tests.support.command_line import ROOT, CommandLine
from tests.support.projects import MODEL, TRAIN, record_pair
from tracker.logs.folder import DataFolder
from tracker.runners.probe import events
from tracker.runners.probe.log import Log


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    data = DataFolder(tmp_path_factory.mktemp("pair") / "data")
    return data, record_pair(CommandLine(data), sys.executable)


@pytest.fixture
def pair(recorded, data, cli, monkeypatch):
    shutil.copytree(recorded[0].path / "runs", data.path / "runs", symlinks=True)
    monkeypatch.chdir(cli.cwd)
    return recorded[1]


def write_run(data, name, *more, **described):
    log = Log(data.new_run(name).path, events.ProcessEvent(role="driver"))
    for event in (events.RunEvent(name=name, **described), *more, events.ExitEvent(code=0)):
        log.write(event)
    log.close()


def sources(**files):
    listed = [
        events.SourceFile(path=path, role=role, digest=text, text=text)
        for path, (role, text) in files.items()
    ]
    return events.SourcesEvent(files=listed)


def diff(cli, *arguments):
    return json.loads(cli.here("diff", *arguments, "--json").stdout)


def test_a_diff_gives_each_kind_of_change_and_counts_the_rest(cli, pair):
    found = diff(cli, "before", "after")
    assert found["config"]["items"] == [{"key": "lr", "state": "changed", "a": 0.1, "b": 0.03}]
    (file,) = found["code"]["items"]
    assert (file["b"], found["code"]["same"]) == ("lib/model.py", 3)
    assert '-ACTIVATION = "relu"\n+ACTIVATION = "gelu"\n' in file["diff"]
    assert [(one["b"], one["diff_a"]) for one in found["uncommitted"]["items"]] == [
        ("more.yaml", None)
    ]
    for name, expected in {
        "packages": ("flash-attn", "changed", "2.5", "2.6"),
        "environment": ("$NCCL_ALGO", "changed", "before", "after"),
    }.items():
        assert [tuple(one.values()) for one in found[name]["items"]] == [expected]
    same = diff(cli, "after", "after", "--all")
    assert [one["state"] for one in same["code"]["items"]] == ["same"] * 4


def test_the_manuals_examples_print_what_it_shows(cli, pair):
    page = (ROOT / "docs" / "changes.md").read_text()
    examples = re.findall(r"```console\n\$ tracker (.*?)\n(.*?)```", page, re.DOTALL)
    assert len(examples) >= 3
    for command, shown in examples:
        printed = cli.here(*shlex.split(command)).stdout
        pattern = ".*".join(map(re.escape, shown.split("…")))
        assert re.fullmatch(pattern, printed, re.DOTALL), printed


def test_recorded_escape_sequences_reach_no_terminal(cli, pair):
    for command in ("diff before after", "code after lib/model.py", "code after --patch"):
        assert "</script> \\x1b[2J" in cli.here(*command.split()).stdout


def test_a_runs_code_comes_back_after_an_archive(cli, data, pair):
    cli.here("export", "after", "-o", "a.zip")
    shutil.rmtree(data.path)
    cli.here("import", "a.zip")
    cli.here("code", "after", "-o", "back")
    back = cli.cwd / "back"
    for name in ("train.py", "lib/model.py", "base.yaml"):
        assert (back / "code" / name).read_bytes() == (pair.path / name).read_bytes()
    assert "flash-attn==2.6\n" in (back / "requirements.txt").read_text()
    pair.git("apply", "--reverse", "--check", back / "uncommitted.patch")
    assert "not an empty folder" in cli.here("code", "after", "-o", "back", code=2).output
    cli.here("report", "after", "-o", "report.html")
    assert "ACTIVATION" not in (cli.cwd / "report.html").read_text()


def test_a_run_with_no_code_is_not_called_equal(cli, data, pair):
    write_run(data, "old", config={"lr": 0.1})
    found = diff(cli, "old", "before")
    assert found["code"]["not_compared"].startswith("A recorded no code")
    assert found["packages"] == {"not_compared": "A recorded no packages.", "same": 0, "items": []}
    assert "Code: not compared\n  A recorded no code" in cli.here("diff", "old", "old").stdout
    assert "recorded no code" in cli.here("code", "old", "train.py", code=2).output
    assert "attempt 3" in cli.here("diff", "old", "before", "--attempts", "0", "3", code=2).output
    assert cli.here("code", "before", "lib/model.py").stdout == MODEL
    assert cli.here("code", "before", "train.py").stdout == TRAIN


def test_renamed_scripts_are_paired_and_values_that_look_alike_are_told_apart(cli, data):
    a = sources(**{"a.py": ("script", "1\n"), "v1/m.py": ("module", "m\n"), "x.py": ("module", "")})
    b = sources(**{"b.py": ("script", "2\n"), "v2/m.py": ("module", "m\n")})
    write_run(
        data,
        "a",
        a,
        config={"n": 1, "on": 1, "e": {"x": None}, "nan": float("nan"), "api_key": "a"},
    )
    write_run(data, "b", b, config={"n": "1", "on": True, "nan": float("nan"), "api_key": "b"})
    found = diff(cli, "a", "b", "--all")["code"]["items"]
    assert [(one["a"], one["b"], one["state"]) for one in found] == [
        ("a.py", "b.py", "changed"),
        ("x.py", None, "only_a"),
        ("v1/m.py", "v2/m.py", "same"),
    ]
    config = cli.here("diff", "a", "b").stdout.split("\n\n")[1].splitlines()
    assert config[0] == "Config: 3 differ, 1 unknown, 1 the same"
    assert [line.split() for line in config[2:]] == [
        ["n", "1", '"1"'],
        ["on", "1", "true"],
        ["e.x", "null", "(absent)"],
        ["api_key", "***", "***"],
    ]


def test_recorded_paths_stay_inside_the_output_folder(cli, data):
    write_run(
        data,
        "a",
        sources(**dict.fromkeys(("../../up.py", "/top.py", ".git/config"), ("module", "x"))),
    )
    cli.here("code", "a", "-o", str(back := cli.cwd / "deep" / "back"))
    written = {str(path.relative_to(back)) for path in back.parent.rglob("*") if path.is_file()}
    assert written == {"code/_../_../up.py", "code/_/top.py", "code/_.git/config"}
