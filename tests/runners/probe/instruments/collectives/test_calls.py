from tests.support.ranks import of_kind, script, site


def entries(recorded, rank=0):
    return [entry for event in recorded.events("collectives", rank) for entry in event.entries]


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
    assert [(e.name, e.ranks) for e in recorded.events("group")] == [
        ("0", [0, 1]),
        ("1", [0, 1]),
    ]
    third = [(e.op, e.site, e.peer) for e in entries(recorded, 1) if e.step == 3]
    assert third == [
        ("recv", site(path, "batch_isend_irecv"), 0),
        ("all_to_all", site(path, "all_to_all"), None),
        ("all_reduce", site(path, ".backward()"), None),
    ]
    logged = [(entry.op, entry.group, entry.seq) for entry in entries(recorded)]
    assert len(logged) == len(set(logged))
    assert max(entry.step for entry in entries(recorded)) == 20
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
    reductions = [entry for entry in entries(recorded) if entry.op == "all_reduce"]
    assert [(entry.group, entry.seq) for entry in reductions] == [("0", 1), ("0/2", 1)]
    assert of_kind(recorded.assessment, "collective_mismatch") == []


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
