from tests.compatibility.interface import pinned, promises
from tests.compatibility.make_sample import SAMPLES


def test_every_promise_is_kept_and_every_new_one_is_pinned(cli, unpack):
    unpack(min(SAMPLES.iterdir()))
    offered, promised = promises(cli), pinned()

    assert sorted(promised - offered) == [], "programs written against a release rely on these"
    assert sorted(offered - promised) == [], "python -m tests.compatibility.interface"
