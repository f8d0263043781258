import hashlib
import subprocess

import pytest

from tests.support.supervised import python_job
from tracker.logs.reader import all_events
from tracker.monitor import Monitor
from tracker.runners.probe.masking import mask
from tracker.runners.supervisor.provenance import default_name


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
    assert described.settings == {
        "hang_timeout": 900,
        "on_hang": "report",
        "silence": ["straggler"],
        "copies": ["*.norm.*"],
        "shards": [],
    }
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


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (["--token", "s", "--lr", "1"], ["--token", "***", "--lr", "1"]),
        (["--hub_token=s s", "db.password=s"], ["--hub_token=***", "db.password=***"]),
        (
            "WANDB_API_KEY=s python a.py --password 's s'",
            "WANDB_API_KEY=*** python a.py --password ***",
        ),
        ("https://me:s@s@example.com/a?token=s&b=1", "https://***@example.com/a?token=***&b=1"),
        ("--config=hf_" + "a" * 30, "--config=***"),
        ("Authorization: Bearer abcdefghij", "Authorization: Bearer ***"),
        (["-H", "Authorization: Basic bWU6cw==1"], ["-H", "Authorization: Basic ***"]),
        ("curl -H 'X-Api-Key: s' --cfg={token: s}", "curl -H 'X-Api-Key: ***' --cfg={token: ***}"),
        ("s3://id:s/s@bucket/a?sv=1&sig=abcdefgh%3D", "s3://***@bucket/a?sv=1&sig=***"),
        (["wandb", "login", "ab" * 20], ["wandb", "login", "***"]),
        (f"wandb login {'ab' * 20} && make", "wandb login *** && make"),
        ("-----BEGIN RSA PRIVATE KEY-----\ns\n-----END", "***-----END"),
        (
            {"db_pass": "s", "api_keys": ["s"], "ACCESSTOKEN": "s"},
            {"db_pass": "***", "api_keys": "***", "ACCESSTOKEN": "***"},
        ),
        ('{"apiKey": "s", "lr": 1}', '{"apiKey": ***, "lr": 1}'),
        (
            {"hub": {"token": "s"}, "secrets": {"a": 1}},
            {"hub": {"token": "***"}, "secrets": {"a": "***"}},
        ),
    ],
)
def test_secrets_are_masked(given, stored):
    assert mask(given) == stored


@pytest.mark.parametrize(
    "harmless",
    [
        ["--tokenizer", "gpt2", "--max-tokens", "9", "--pad_token", "<pad>", "--key", "loss"],
        ["--use-auth-token", "--lr=0.1"],
        {"eos_token": "</s>", "pad_token_id": 0, "token": None, "betas": [0.9, 0.99], 3: "x"},
        "ssh://git@example.com/a.git",
        "http://localhost:8080/model@v2",
        "ValueError: invalid token: 5",
        ["--commit", "ab" * 20, "--forward_pass", "2", "--num_tokens", "9", "--label_keys", "y"],
        "runs/task-0123456789abcdefghijklmn",
    ],
)
def test_what_only_looks_like_a_secret_is_kept(harmless):
    assert mask(harmless) == harmless
