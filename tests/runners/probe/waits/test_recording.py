import sys

from tests.support.ranks import script, site
from tests.support.supervised import events


def entries(recorded, rank=0):
    return [entry for event in recorded.events("collectives", rank) for entry in event["entries"]]


def test_the_first_steps_calls_are_all_logged_and_then_only_the_last(record, tmp_path):
    path = script(
        tmp_path,
        """
        pair = dist.new_group([0, 1])
        net = DDP(model)
        for step in range(20):
            transfer = dist.P2POp([dist.isend, dist.irecv][rank], torch.ones(2), 1 - rank)
            dist.batch_isend_irecv([transfer])[0].wait()
            dist.all_to_all_single(torch.ones(2), torch.ones(2), group=pair)
            train(net)
        """,
    )
    recorded = record(path, ranks=2)
    assert [(e["name"], e["ranks"]) for e in recorded.events("group")] == [
        ("0", [0, 1]),
        ("1", [0, 1]),
    ]
    third = {(e["op"], e["site"], e.get("peer")) for e in entries(recorded, 1) if e["step"] == 3}
    assert third == {
        ("recv", site(path, "batch_isend_irecv"), 0),
        ("all_to_all", site(path, "all_to_all"), None),
        ("all_reduce", site(path, ".backward()"), None),
    }
    logged = [(entry["op"], entry["group"], entry["seq"]) for entry in entries(recorded)]
    assert len(logged) == len(set(logged))
    assert max(entry["step"] for entry in entries(recorded)) == 20
    assert len(recorded.events("call")) == 4  # a first and a second call, on each of two channels


def test_a_second_process_group_does_not_continue_the_first_ones_count(record, tmp_path):
    path = script(
        tmp_path,
        """
        for round in (1, 2):
            store = dist.FileStore(f"store-{round}", size)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
            dist.all_reduce(torch.ones(round))
            dist.barrier()
            train(model)
            wait_until_logged('"type":"step"', size * round)
            dist.destroy_process_group()
        """,
        joins=False,
    )
    recorded = record(path, ranks=2)
    reductions = [entry for entry in entries(recorded) if entry["op"] == "all_reduce"]
    assert [(entry["group"], entry["seq"]) for entry in reductions] == [("0", 1), ("0/2", 1)]
    assert recorded.alarms == []


def test_a_sleeping_rank_is_still_and_one_that_draws_batches_between_sleeps_is_not(
    record, tmp_path
):
    path = script(
        tmp_path,
        """
        import json

        def pauses():
            (log,) = glob.glob(f"{os.environ['TRACKER_RUN_FOLDER']}/rank-*-{os.getpid()}-*")
            return [json.loads(line) for line in open(log) if '"idle"' in line and "}" in line]

        if rank == 0:
            while not os.path.exists("done"):
                time.sleep(0.2)
        else:
            for batch in torch.utils.data.DataLoader(range(10**6)):
                time.sleep(0.2)
                if batch % 10 == 0 and logged('"type":"stall"', 2) and len(pauses()) > 2:
                    break
            open("done", "w").close()
        """,
    )
    recorded = record(path, ranks=2)
    sleeping, working = (
        [beat for beat in recorded.events("heartbeat", rank) if "idle" in beat] for rank in (0, 1)
    )
    assert any(beat["still"] == 0 for beat in working[1:])
    assert any(beat["still"] > 0 for beat in sleeping)
    assert any(frame.get("own") for frame in recorded.events("stall")[0]["stack"])


def test_a_python_subclass_of_work_is_waited_for_as_ever(record, tmp_path):
    path = script(
        tmp_path,
        """
        class Plain(dist.Work):
            pass

        from datetime import timedelta
        try:
            Plain().wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            print(type(error).__name__)
        """,
    )
    assert record(path, ranks=1).outputs[0].splitlines()[-1] == "RuntimeError"


def test_the_exit_code_is_logged_unless_the_script_catches_the_exit(cli, data, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys\n"
        "probe = sys.modules['_tracker_probe.assembly'].install(os.environ['TRACKER_RUN_FOLDER'])\n"
        "probe.take_rank()\n"
        "try:\n    sys.exit(3)\nexcept SystemExit:\n    if sys.argv[1:]:\n        raise\n"
    )
    cli("run", "--", sys.executable, "job.py")
    assert [event["code"] for event in events(data, "exit")] == [0]
    cli("run", "--", sys.executable, "job.py", "uncaught", code=3)
    assert sorted(event["code"] for event in events(data, "exit")) == [0, 3]
