import pytest


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([], 2),
        (["--", "no-such-program"], 127),
        (["--", "./train.py"], 126),
        (["--hang-timeout", "nan", "true"], 2),
        (["--on-finding", "hang", "true"], 2),
        (["--on-finding", "hnag=stop", "true"], 2),
        (["--on-finding", "hang=signal:LOUD", "true"], 2),
        (["--off", "everything", "true"], 2),
        (["--webhook", "file:///tmp/x", "true"], 2),
    ],
)
def test_a_bad_request_gets_one_sentence_and_leaves_no_run(cli, data, arguments, code, snapshot):
    (cli.cwd / "train.py").touch()
    done = cli("run", *arguments, code=code)
    [line] = done.stderr.splitlines()
    assert line.partition("; choose from")[0] == snapshot
    assert data.runs() == []


@pytest.mark.parametrize("obstacle", ["runs", "probe"])
def test_an_unwritable_data_folder_is_named_and_the_job_is_not_started(cli, data, obstacle):
    data.path.mkdir()
    (data.path / obstacle).touch()
    done = cli("run", "echo", "started", code=125)
    assert str(data.path) in done.stderr and done.stderr.count("\n") == 1
    assert done.stdout == ""


def test_a_job_whose_data_folder_is_deleted_goes_on_and_the_loss_is_told(cli, data):
    # The supervisor may write in the folder while it is being removed, so it is moved instead.
    job = 'mv "$TRACKER_RUN_FOLDER" gone && echo done'
    done = cli("run", "--", "sh", "-c", job)
    assert done.stdout == "done\n"
    assert "was deleted, so this run's record is lost" in done.stderr
