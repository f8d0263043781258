from tests.compatibility.interface import PINNED, promises
from tests.compatibility.make_sample import SAMPLES


def test_every_promise_is_kept_and_every_new_one_is_pinned(cli, unpack):
    unpack(min(SAMPLES.iterdir()))
    offered, pinned = promises(cli), set(PINNED.read_text().splitlines())

    assert sorted(pinned - offered) == [], "programs written against a release rely on these"
    assert sorted(offered - pinned) == [], "python -m tests.compatibility.interface"
