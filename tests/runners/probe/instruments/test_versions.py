from tests.support.ranks import script

NEWER = """
torch.__version__ = "2.99.0"
{change}
dist.init_process_group("gloo")
train(model)
"""


def gaps(record, tmp_path, change=""):
    job = script(tmp_path, NEWER.format(change=change), joins=False)
    return record(job, ranks=1).assessment.coverage.not_checked


def test_a_torch_that_is_not_known_is_named_with_what_it_does_not_show(record, tmp_path, snapshot):
    assert gaps(record, tmp_path) == snapshot
    assert gaps(record, tmp_path, "del torch._C._distributed_c10d._dump_fr_trace") == snapshot
