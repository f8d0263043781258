import io
import json
import os
import zipfile

import pytest

from tests.support.scripts import warnings
from tests.support.writing import WrittenRun
from tracker.api.file_copies import masked_blocks
from tracker.runners.probe.events import FileEvent
from tracker.runners.probe.instruments.script import media_files

TOKEN = "hf_" + "aB3" * 12
START = """
    import os, pathlib, time
    import tracker as wandb
    from tracker.runners.probe import limits

    def write(name, content):
        path = pathlib.Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())

    run = wandb.init(id="saver", resume="allow")
"""


def contents(cli, tmp_path):
    cli.here("files", "saver", "-o", str(out := tmp_path / f"out-{os.urandom(4).hex()}"))
    return {str(p.relative_to(out)): p.read_bytes() for p in out.rglob("*") if p.is_file()}


def test_saved_files_are_kept_as_their_policy_says_and_travel(scripts, cli, tmp_path, monkeypatch):
    done = scripts.python(
        START,
        f"""
        limits.FILE_BYTES = 4 << 20
        for policy in ("now", "live", "end"):
            write(f"{{policy}}.txt", "first")
            (path,) = wandb.save(f"{{policy}}.txt", policy=policy)
            assert path == os.path.abspath(f"{{policy}}.txt")
            write(f"{{policy}}.txt", "later")
        write("conf/a/x[1].yaml", "lr: 1\\nhub: {TOKEN}\\n")
        write("conf/a/setup.py", "")
        os.symlink("setup.py", "conf/a/link.py")
        os.mkfifo("conf/a/pipe")
        wandb.save("conf/*/*", base_path="conf")
        write("large.pt", b"\\0{TOKEN}" * 50_000)
        wandb.save(os.path.abspath("large.pt"), base_path=".", policy="now")
        os.unlink("large.pt")
        write("huge.pt", bytes(5 << 20))
        wandb.save("huge.pt")
        wandb.save("none/*")
        write("gone.txt", "")
        wandb.save("gone.txt", policy="end")
        os.unlink("gone.txt")
        write(os.path.join(run.dir, "eval/ünï.json"), "{{}}")
        """,
    )
    gone, *others = sorted(warnings(done))
    assert gone.startswith("tracker: gone.txt cannot be saved: [Errno 2]")
    assert others == [
        "tracker: huge.pt cannot be saved: it is over the limit of 4 MiB. The job goes on.",
        "tracker: no file matches none/*; none is saved.",
        "tracker: the saved copy of a/x[1].yaml has *** in place of a secret.",
    ]
    expected = {
        "now.txt": b"first",
        "live.txt": b"later",
        "end.txt": b"later",
        "a/x[1].yaml": b"lr: 1\nhub: ***\n",
        "a/setup.py": b"",
        "a/link.py": b"",
        "large.pt": f"\0{TOKEN}".encode() * 50_000,
        "eval/ünï.json": b"{}",
    }
    assert contents(cli, tmp_path) == expected
    assert len(list(scripts.run.folder.path.glob("media/*"))) == len(expected)
    assert "secrets masked" in cli.here("files", "saver", "a/x[1].yaml").output
    assert cli.here("files", "saver", "no*.txt", "-o", "-").output == "first"

    cli.here("export", "saver", "-o", str(archive := tmp_path / "run.zip"))
    suffixes = {name.rpartition(".")[2] for name in zipfile.ZipFile(archive).namelist()}
    assert suffixes == {"jsonl", "bin", "json"}
    monkeypatch.setenv("TRACKER_DIR", str(tmp_path / "elsewhere"))
    cli.here("import", str(archive))
    assert contents(cli, tmp_path) == expected

    cli.here("publish", "--history", history := str(tmp_path / "history"))
    monkeypatch.setenv("TRACKER_DIR", str(tmp_path / "pulled"))
    assert "large.pt" in cli.here("sql", "--history", history, "SELECT name FROM files").output
    cli.here("pull", "--history", history, "saver")
    assert contents(cli, tmp_path) == expected
    assert "with saved files" in cli.here("prune", "--older-than", "0s", "--yes").output


def test_a_live_file_outlasts_a_kill_and_each_resume_restores_the_newest(scripts):
    attempt = """
        from tracker.api import files
        files._POLL_S = 0.01
        count = int(wandb.restore("count.txt").read()) if run.resumed else 0
        write("count.txt", "unfinished")
        wandb.save("count.txt")
        write("count.txt", str(count + 1))
        logs = pathlib.Path(run.dir).parent.glob
        while sum(log.read_text().count('"bytes":1}') for log in logs("*.jsonl")) <= count:
            time.sleep(0.01)
        print(count, flush=True)
        os.kill(os.getpid(), 9)
    """
    assert [scripts.python(START, attempt, code=-9).stdout for _ in range(2)] == ["0\n", "1\n"]


def test_run_dir_is_copied_but_for_large_files_and_a_resume_replaces_copies(scripts, cli, tmp_path):
    done = scripts.python(
        START,
        f"""
        from tracker.api import files
        files._OWN_FILE_BYTES, files._OWN_BYTES = 50, 100
        sizes = {{"grows": 1, "a": 45, "b": 45, "too many": 46, "large": 51, "asked for": 60}}
        for name, size in sizes.items():
            write(os.path.join(run.dir, name), bytes(size))
        wandb.save(os.path.join(run.dir, "asked for"))
        write("env", "{TOKEN}")
        wandb.save("env")
        run.finish()

        run = wandb.init(id="saver", resume="must")
        assert wandb.restore("env", root="restored").read() == "***"
        write(os.path.join(run.dir, "grows"), bytes(70))
        """,
    )
    assert "tracker: the restored env has *** in place of a secret." in warnings(done)
    sizes = sorted(path.stat().st_size for path in scripts.run.folder.path.glob("media/*"))
    assert sizes == [3, 45, 45, 60, 70]
    assert cli.here("files", "saver").output.count("only in run.dir") == 2
    assert contents(cli, tmp_path)["large"] == bytes(51)


def test_what_lies_only_in_run_dir_is_masked_and_no_link_is_followed(data, cli, tmp_path):
    run = WrittenRun(data, run_id="saver").end()
    run.folder.files.mkdir()
    (run.folder.files / "notes.txt").write_text(f"see {TOKEN}")
    (tmp_path / "private").write_text("private")
    (run.folder.files / "link").symlink_to(tmp_path / "private")
    assert contents(cli, tmp_path) == {"notes.txt": b"see ***"}
    assert "only in run.dir" in cli.here("files", "saver").output


@pytest.mark.parametrize("name", ["../outside", "{}/outside"])
def test_a_name_from_an_archive_leads_out_of_no_folder(data, cli, tmp_path, name):
    run = WrittenRun(data, run_id="saver")
    file = media_files.store(run.folder.path, b"x", media_files.SAVED)
    run.ranks[0].write(FileEvent(name=name.format(tmp_path), file=file, bytes=1))
    run.end()
    assert "outside" in cli.here("files", "saver", "-o", str(tmp_path / "out"), code=2).stderr
    assert not (tmp_path / "outside").exists()


def masked(name, content):
    return b"".join(block for block, _ in masked_blocks(io.BytesIO(content), name))


def test_masking_leaves_a_file_readable():
    config = b'{"api_key": "9fK2xQ71mZp4", "password": 1234, "lr": 1}'
    assert json.loads(masked("a.json", config)) == {"api_key": "***", "password": "***", "lr": 1}
    assert masked(".env", b"# caf\xe9\nPASSWORD=hunter22\n") == b"# caf\xe9\nPASSWORD=***\n"
    binary = bytes(range(1, 256)) + b" " + TOKEN.encode()
    assert masked("weights", binary) == binary
    words = json.dumps({f"word{n}": n for n in range(3000)} | {"password": 28712}).encode()
    assert masked("vocab.json", words) == words
    assert masked("train.py", b"secret = value\n") == b"secret = value\n"
    not_utf8 = b"line\n" * 2000 + b"\xff "
    assert masked("out.log", not_utf8 + TOKEN.encode()) == not_utf8 + b"***"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("lines", [0, 40_000])
def test_a_text_as_powershell_saves_it_loses_its_secrets_and_nothing_else(encoding, lines):
    before = "caf\u00e9 \u010a \U0001f600\r\n" * lines

    def saved(secret):
        return f"\ufeff{before}PASSWORD={secret}\r\nlr=1".encode(encoding)

    assert masked(".env", saved("hunter22")) == saved("***")
    assert masked(".env", saved("hunter22") + b"x") == saved("***") + b"x"


def test_a_binary_file_that_begins_like_utf16_is_kept():
    binary = b"\xff\xfe" + bytes(64) + f" {TOKEN}".encode("utf-16-le")
    assert masked("weights", binary) == binary
