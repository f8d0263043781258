import sys

from tests.support.scripts import Scripts


def test_reading_call_sites_imports_nothing_behind_the_back_of_the_job(data):
    scripts = Scripts(data)  # a fresh process: forked ranks have dynamo loaded already
    script = scripts.write("""
        import sys
        import torch, torch.distributed as dist
        from tracker.runners.probe.instruments.collectives.groups import Groups
        from tracker.runners.probe.instruments.collectives.flight_recorder import FlightRecorder

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        groups = Groups(None)
        groups.c10d, groups.current = dist.distributed_c10d, list
        (entry,) = FlightRecorder(groups).entries()
        assert __file__ in [frame["filename"] for frame in entry["frames"]]
        assert "torch._inductor" not in sys.modules
        assert torch._inductor.__name__ in sys.modules
        dist.destroy_process_group()
    """)
    scripts.start([sys.executable, script], env={"TORCH_FR_BUFFER_SIZE": "100"})
