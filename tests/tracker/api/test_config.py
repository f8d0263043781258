import argparse
import copy
import dataclasses
import json
import pickle

import pytest

from tests.support.scripts import warnings
from tracker.api.config import Config, settings_in


@dataclasses.dataclass
class Options:
    lr: float = 0.5


@pytest.mark.parametrize(
    "source",
    [{"lr": 0.5}, argparse.Namespace(lr=0.5), Options(), [("lr", 0.5)], Config({"lr": 0.5})],
)
def test_settings_come_from_any_holder(source):
    assert settings_in(source) == {"lr": 0.5}


@pytest.mark.parametrize(
    ("name", "text"),
    [("c.json", '{"lr": 0.5}'), ("c.toml", "lr = 0.5"), ("c.yaml", "lr: {value: 0.5, desc: rate}")],
)
def test_settings_come_from_a_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert settings_in(str(tmp_path / name)) == {"lr": 0.5}


def test_a_config_that_cannot_be_read_does_not_stop_the_job(scripts, snapshot):
    done = scripts.python("import tracker; tracker.init(name='n', config='absent.json')")
    assert warnings(done) == snapshot
    assert scripts.run.description.name == "n"


def test_every_change_is_recorded_and_copies_are_free_of_the_run():
    recorded = []
    config = Config(on_change=recorded.append)
    config.a = 1
    config.update(Options(), b=2)
    config.setdefaults({"a": 9, "c": 3})
    for twin in (copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        twin.a += 1
        assert twin.a == 2
    assert recorded == [{"a": 1}, {"lr": 0.5, "b": 2}, {"c": 3}]
    assert json.loads(json.dumps(config)) == {"a": 1, "lr": 0.5, "b": 2, "c": 3}
    assert not hasattr(config, "absent")
