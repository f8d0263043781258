"""A fingerprint gives the verdict that its run gives, and is fit to keep in a repository."""

import json
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import tracker
from tests.support.command_line import ROOT
from tracker.compare import compare_named
from tracker.compare.fingerprint.file import fingerprint_of, read_fingerprint
from tracker.errors import UsageError

JOB = Path(__file__).with_name("scripts") / "layers.py"
SAMPLE = ROOT / "tests" / "compatibility" / "format1.fingerprint"


@pytest.fixture
def written(recorded, tmp_path):
    def write(*arguments, **options):
        path = tmp_path / "ref.fingerprint"
        path.write_bytes(fingerprint_of(recorded("layers", *arguments, **options)))
        return path

    return write


def compared(reference, candidate):
    return compare_named(reference, candidate, None, None, None)


def conclusion(comparison):
    found = [(one.step, one.parameters, one.evidence["cause"]) for one in comparison.findings]
    return comparison.verdict, found


@pytest.mark.parametrize(
    ("strategy", "ranks"), [("single", 0), ("ddp", 2), ("fsdp", 3), ("flat", 3)]
)
def test_it_gives_the_verdicts_of_its_run(recorded, written, strategy, ranks):
    run, file = recorded("layers", strategy, ranks=ranks), written(strategy, ranks=ranks)
    sound, scaled = (recorded("layers", job, ranks=2) for job in ("fsdp", "fsdp --summed"))
    assert conclusion(compared(file, sound)) == ("match", [])
    assert conclusion(compared(file, scaled)) == conclusion(compared(run, scaled))
    assert compared(file, scaled).findings[0].evidence["cause"] == "gradient_scale"
    ours, theirs = ([d.distance for d in compared(one, sound).distances] for one in (file, run))
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize(
    ("strategy", "ranks"), [("single", 0), pytest.param("fsdp", 2, marks=pytest.mark.heavy)]
)
def test_a_thousand_parameters_take_under_a_megabyte(recorded, written, strategy, ranks):
    file = written(f"{strategy} --layers 1000 --steps 5", ranks=ranks)
    comparison = compared(file, recorded("layers", "single --layers 1000 --steps 5", ranks=0))
    assert (comparison.verdict, len(comparison.matches)) == ("match", 1000)
    assert file.stat().st_size < 900_000


def test_it_names_no_host_or_path_and_is_the_same_each_time(recorded, written, tmp_path):
    file = written(f"single --output {tmp_path}", ranks=0)
    with zipfile.ZipFile(file) as archive:
        index, logged = (archive.read(name).decode() for name in archive.namelist()[:2])
    assert "/" not in index + logged and f'"{socket.gethostname()}"' not in index + logged
    assert json.loads(index)["config"]["layers"] == 4
    assert file.read_bytes() == fingerprint_of(recorded("layers", "single", ranks=0))


def test_the_commands_take_it_in_another_data_folder(record, written, cli, monkeypatch):
    monkeypatch.chdir(written("ddp", ranks=2).parent)
    record(JOB, "single", "--steps", "7", name="new")
    report = json.loads(cli.here("compare", "ref.fingerprint", "new", "--json").stdout)
    assert report["verdict"] == "match"
    assert [one["key"] for one in report["differences"]] == ["steps"]
    cli.here("fingerprint", "new", "-o", "kept/new")
    assert tracker.assert_equivalent("kept/new", "new").reference.name == "new"
    assert "exists" in cli.here("fingerprint", "new", "-o", "kept/new", code=2).stderr
    record(JOB, "single", "--steps", "2", name="short")
    assert "took 2 steps" in cli.here("fingerprint", "short", "-o", "a", code=2).stderr
    assert not Path("a").exists()


def test_a_released_fingerprint_opens():
    run = read_fingerprint(SAMPLE)
    assert (run.world_size, run.steps, run.sketched_steps) == (2, 6, set(range(7)))
    comparison = compared(SAMPLE, SAMPLE)
    assert (comparison.verdict, len(comparison.matches)) == ("match", 4)


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    whole, path = SAMPLE.read_bytes(), tmp_path / "a.fingerprint"
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for content in (b"", b"version https://git-lfs", whole[:-30], flipped):
        path.write_bytes(content)
        with pytest.raises(UsageError, match="not a fingerprint, or is damaged"):
            read_fingerprint(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tracker-fingerprint.json", '{"format": 2}')
    with pytest.raises(UsageError, match="needs a newer tracker"):
        read_fingerprint(path)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("['true'], 'absent.fingerprint'", "--tracker-update"),
        (f"'false', '{SAMPLE}'", "exited with 1"),
    ],
    ids=["no file", "a job that fails"],
)
def test_the_fixture_fails_with_the_cause(cli, command, said):
    test = f"def test_it(assert_fingerprint): assert_fingerprint({command})"
    (cli.cwd / "test_it.py").write_text(test)
    command = [sys.executable, "-m", "pytest", "-p", "tracker.pytest_plugin"]
    done = subprocess.run(command, cwd=cli.cwd, env=cli.env, capture_output=True, text=True)
    assert done.returncode == 1 and said in done.stdout
