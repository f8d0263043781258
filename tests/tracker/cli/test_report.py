from click.testing import CliRunner

from tests.support.writing import WrittenRun
from tracker.cli import cli as tracker
from tracker.runners.probe.events import ConsoleEvent


def report(*arguments):
    return CliRunner().invoke(tracker, ["report", "latest", *map(str, arguments)])


def test_a_file_of_the_users_is_replaced_only_with_force(data, tmp_path):
    WrittenRun(data).end()
    target = tmp_path / "bug.html"
    target.write_text("mine")
    refused = report("-o", target)
    assert (refused.exit_code, target.read_text()) == (2, "mine")
    assert "--force" in refused.stderr
    assert report("-o", target, "--force").exit_code == 0
    assert "No step was seen" in target.read_text()


def test_the_output_of_ranks_can_be_left_out(data, tmp_path):
    run = WrittenRun(data).step(2)
    run.ranks[1].write(ConsoleEvent(stream="stdout", lines=["a private line"]))
    run.end()
    written = tmp_path / f"tracker-report-{run.id}.html"
    report("-o", tmp_path)
    assert "a private line" in written.read_text()
    report("-o", tmp_path, "--no-console")
    assert "a private line" not in written.read_text()


def test_a_path_that_ends_in_a_slash_is_a_folder_even_if_it_is_new(data, tmp_path):
    run = WrittenRun(data).end()
    assert report("-o", f"{tmp_path}/new/").exit_code == 0
    assert [file.name for file in (tmp_path / "new").iterdir()] == [f"tracker-report-{run.id}.html"]


def test_a_place_that_cannot_be_written_is_one_sentence(data, tmp_path):
    WrittenRun(data).end()
    (tmp_path / "file").touch()
    result = report("-o", tmp_path / "file" / "folder" / "bug.html")
    assert result.exit_code == 2
    assert result.stderr.endswith("bug.html: Not a directory.\n")
