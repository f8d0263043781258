from tests.support.ranks import never, of_kind, script, site


def only_crash(recorded):
    (crash,) = of_kind(recorded.assessment, "crash")
    return crash


def test_a_rank_killed_by_a_signal_is_named_and_not_those_that_lost_it(record, tmp_path):
    path = script(
        tmp_path,
        """
        net = DDP(model)
        for step in range(3):
            train(net)
        if rank == 1:
            wait_until_logged('"type":"step"', 3 * size)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.recv(torch.ones(1), src=1)
        """,
    )
    crash = only_crash(record(path, ranks=3, until=never))
    assert (crash.evidence["signal"], crash.step, crash.ranks) == ("SIGKILL", 4, (1,))
    assert crash.evidence["echoes"] == [0, 2]


def test_an_error_is_kept_although_the_rank_is_ended_while_it_cleans_up(record, tmp_path):
    path = script(
        tmp_path,
        """
        try:
            for step in range(1, 9):
                dist.barrier()
                if step == 3 and rank == 0:
                    dist.recv(torch.ones(1), src=1)
                {1: 1, 2: 2}[step]
                train(model)
        finally:
            if rank == 1:
                dist.destroy_process_group()
                os.kill(os.getpid(), signal.SIGTERM)
        """,
    )
    crash = only_crash(record(path, ranks=2, until=never))
    assert (crash.ranks, crash.step) == ((1,), 3)
    assert (crash.evidence["error"], crash.evidence["site"]) == ("KeyError", site(path, "[step]"))
    assert "Connection" not in crash.evidence["traceback"]


def test_a_device_mismatch_names_the_module_and_the_parameter_that_is_elsewhere(record, tmp_path):
    path = script(
        tmp_path,
        """
        class Decoder(nn.Linear):
            def forward(self, x):
                return (x * self.weight[0]).sum() + self.bias

        net = nn.Sequential()
        net.embed, net.decoder = nn.Linear(4, 4), Decoder(4, 4)
        net.decoder.weight = nn.Parameter(net.embed.weight.to("meta"))
        net(torch.ones(2, 4))
        """,
    )
    crash = only_crash(record(path, ranks=1, until=never))
    assert crash.evidence["module"] == "decoder"
    assert crash.evidence["devices"] == {"meta": ["decoder.weight"], "cpu": ["decoder.bias"]}
    assert crash.parameters == ("decoder.weight",)


def test_under_spawn_the_childs_own_error_is_told_and_not_the_parents(record, tmp_path):
    path = script(
        tmp_path,
        """
        def work(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            net = DDP(model)
            for step in (3, 2, 1, 0):
                share = 1 / (step + 1 - rank)
                train(net)

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        """,
        joins=False,
    )
    recorded = record(path, until=never)
    crash = only_crash(recorded)
    assert (crash.ranks, crash.step, crash.evidence["error"]) == ((1,), 4, "ZeroDivisionError")
    assert [event.code for event in recorded.events("exit", rank=1)] == [1]


def test_a_spawned_rank_that_exits_with_a_negative_code_is_not_taken_for_signalled(
    record, tmp_path
):
    path = script(
        tmp_path,
        """
        def work(rank):
            train(model)
            sys.exit(-1)

        torch.multiprocessing.start_processes(work, nprocs=1, start_method="fork")
        """,
        joins=False,
    )
    assert [event.code for event in record(path, until=never).events("exit")] == [255]


def test_errors_that_the_script_gets_over_are_no_crash(record, tmp_path):
    path = script(
        tmp_path,
        """
        net = DDP(model)
        train(net)
        try:
            try:
                raise OSError("the upload failed")
            except OSError:
                sys.excepthook(*sys.exc_info())
                sys.exit(1)
        except SystemExit:
            train(net)
        """,
    )
    recorded = record(path, ranks=2)
    assert recorded.events("exception") and recorded.alarms == []
