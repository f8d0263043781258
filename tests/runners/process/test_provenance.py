import hashlib
import subprocess

import pytest

from tests.support.supervised import python_job
from tracker.logs.reader import all_events
from tracker.monitor import Monitor
from tracker.runners.probe.events import RunSettings
from tracker.runners.process.provenance import default_name


def test_a_run_records_its_code_and_commit_and_no_secret(cli, data, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    job = python_job(tmp_path, "assert sys.argv[2] == 'hunter2' == os.environ['HF_TOKEN']")
    git("init", "-q")
    git("remote", "add", "origin", "https://me:hunter2@example.com/a.git")
    git("add", "job.py")
    git("commit", "-qm", "first")
    cli(
        *("run", "--project", "p", "--tag", "a", "--tag", "b", "--silence", "straggler"),
        *("--copies", "*.norm.*", "--hang-timeout", "900", "--", *job, "--api-key", "hunter2"),
        env={"HF_TOKEN": "hunter2", "NCCL_DEBUG": "INFO", "NCCL_AUTH_TOKEN": "hunter2"},
    )
    (run,) = data.runs()
    described = Monitor(run).poll().description
    facts = described.provenance
    assert (described.name, described.project, described.tags) == ("job", "p", ["a", "b"])
    assert described.command == [*job, "--api-key", "***"]
    assert described.settings == RunSettings(
        hang_timeout=900,
        on_hang="report",
        silence=["straggler"],
        copies=["*.norm.*"],
        shards=[],
        alerts=[],
    )
    assert (facts["git_commit"], facts["git_dirty"]) == (git("rev-parse", "HEAD").strip(), False)
    assert facts["code"]["job.py"] == hashlib.sha256((tmp_path / "job.py").read_bytes()).hexdigest()
    assert facts["environment"]["NCCL_DEBUG"] == "INFO"
    assert "hunter2" not in str([list(all_events(log)) for log in run.logs()])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["torchrun", "--nproc-per-node=2", "src/train.py", "--data", "x.py"], "train"),
        (["python", "-m", "torch.distributed.run", "-m", "models.vit"], "models.vit"),
        (["bash", "-c", "cd src && python finetune.py"], "finetune"),
        (["/usr/bin/make", "train"], "make"),
    ],
)
def test_a_run_is_named_after_its_script(command, name):
    assert default_name(command) == name
