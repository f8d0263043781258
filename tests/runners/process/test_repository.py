import os
import subprocess

import pytest

from tests.support.projects import Project
from tracker.runners.probe.instruments.code import files
from tracker.runners.process.repository import Repository

KEY = [
    "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC" + f"BKcwggSjAgEAAoIBAQC7VJTUt9Us8c{n:02}" for n in range(20)
]
PEM = "\n".join(["-----BEGIN PRIVATE " + "KEY-----", *KEY, "-----END PRIVATE KEY-----"])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project").commit({"train.py": "lr = 0.1\n"})


def diff(project):
    found = Repository.of(["python", str(project.path / "train.py")]).diff()
    return {file.path: file.text or file.note for file in found.files}


def test_the_patch_turns_the_commit_into_the_working_tree(project, tmp_path):
    project.commit({"gone.py": "a\n", "a b/ü.py": "x\n\x0cy\n", "same.py": "s\n"})
    changed = {"train.py": "lr = 0.2", "a b/ü.py": "x\n\x0cz\r\n", "new.py": "n\n", "empty.py": ""}
    project.write(changed).git("add", "new.py", "empty.py")
    project.git("rm", "-q", "gone.py")
    os.utime(project.path / "same.py", (1, 1))
    project.git("clone", "-q", ".", tmp_path / "copy")
    copy, patches = Project(tmp_path / "copy"), diff(project)
    copy.git("apply", input="".join(patches.values()), stderr=subprocess.DEVNULL)
    assert patches.keys() == {*changed, "gone.py"}
    assert {name: (copy.path / name).read_bytes().decode() for name in changed} == changed
    assert not (copy.path / "gone.py").exists()


def test_no_secret_gets_in_through_a_removed_line_a_hunk_or_a_file_of_secrets(project):
    before = {
        "train.py": 'api_key = "hunter-old"\nlr = 0.1\n',
        "only.py": 'password = "hunter-old"\n',
        "serve.py": f'PEM = """{PEM}"""\n',
        ".env": "X=hunter-old\n",
        "gone.pem": "hunter-old\n",
        "account.json": '{"private_key": "x", "id": "hunter-old"}',
        "rows.csv": "hunter-old\n",
    }
    project.commit(before).git("rm", "-q", "gone.pem")
    del before["gone.pem"]
    project.write({name: text.replace("-old", "-new") for name, text in before.items()})
    project.write(
        {"train.py": "lr = 0.2\n", "serve.py": before["serve.py"].replace(KEY[9], "AAAA")}
    )
    (project.path / "link.py").symlink_to(".env")
    project.git("add", "link.py")
    found = diff(project)
    assert found.pop("train.py").endswith('-api_key = "***"\n-lr = 0.1\n+lr = 0.2\n')
    assert found == {
        **dict.fromkeys(["only.py", "serve.py"], "only a secret in it has changed"),
        **dict.fromkeys([".env", "gone.pem", "account.json"], files.SECRET),
        "rows.csv": "it is data",
        "link.py": "it is a link",
    }


def test_git_runs_none_of_the_repositorys_programs(project, tmp_path):
    attributes = "*.py diff=mine\n*.yaml filter=mine\n"
    project.commit({".gitattributes": attributes, "crypt.yaml": "a: 1\n"})
    program = tmp_path / "hooks" / "post-index-change"
    Project(program.parent).write({program.name: f"#!/bin/sh\ntouch {tmp_path}/ran\ncat\n"})
    program.chmod(0o755)
    for key in ("core.fsmonitor", "diff.external", "diff.mine.textconv", "filter.mine.clean"):
        project.git("config", key, program)
    project.git("config", "core.hooksPath", program.parent)
    project.git("config", "filter.mine.required", "true")
    project.write({"train.py": "lr = 0.2\n", "crypt.yaml": "a: 2\n"})
    found = diff(project)
    assert not (tmp_path / "ran").exists()
    assert found["train.py"].endswith("+lr = 0.2\n")
    assert found["crypt.yaml"] == "only a git filter could tell how it changed"
    project.git("-c", "core.fsmonitor=false", "status")
    assert (tmp_path / "ran").exists()


def test_a_worktree_has_its_own_changes_and_a_submodule_is_part_of_its_parent(project, tmp_path):
    library = Project(tmp_path / "library").commit({"layer.py": "a\n"})
    project.git("submodule", "add", "-q", library.path, "vendor")
    project.git("commit", "-qm", "vendor")
    project.git("worktree", "add", "-q", "trees/other")
    other = Project(project.path / "trees/other").write({"train.py": "lr = 3\n"})
    project.write({"vendor/layer.py": "b\n"})
    assert list(diff(other)) == ["train.py"]
    assert diff(project)["vendor/layer.py"].endswith("-a\n+b\n")
    assert Repository.of([str(project.path / "vendor/layer.py")]).provenance() == {
        "git_commit": project.git("rev-parse", "HEAD"),
        "git_dirty": True,
        "git_branch": project.git("branch", "--show-current"),
    }


def test_what_is_over_the_limits_is_listed(project, monkeypatch):
    project.commit({"a.py": "", "b.py": "", "big.py": ""})
    project.write({"a.py": "a\n" * 200, "b.py": "b\n" * 200, "big.py": "#" * (1 << 20) + "\n"})
    monkeypatch.setattr(files, "MAX_TOTAL_BYTES", 1000)
    found = diff(project)
    assert found.pop("a.py").count("+a\n") == 200
    assert found == {"b.py": files.NO_ROOM, "big.py": files.TOO_LARGE}
