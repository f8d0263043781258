"""Runs a script as its author would, with no supervisor, and reads back what it recorded."""

import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass

from tests.support.command_line import CommandLine
from tracker.analysis.description import describe
from tracker.logs.decoder import TYPES
from tracker.logs.folder import RunFolder
from tracker.logs.metric_values import MetricValues
from tracker.logs.reader import all_events, writer_of
from tracker.runners.probe.events import ConsoleEvent, MetricsEvent, PackedMetricsEvent, UpdateEvent

TRAINING = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train_step(model=model):
    optimizer.zero_grad()
    loss = model(torch.ones(2, 4)).square().mean()
    loss.backward()
    optimizer.step()
    return loss
"""


def warnings(done):
    """What `init` and `log` said on stderr, without the run's announcement and findings."""
    said = [line for line in done.stderr.splitlines() if line.startswith("tracker: ")]
    return [line for line in said if not re.match(r"tracker: (recording run|[A-Z]+ |Run )", line)]


@dataclass
class Logged:
    folder: RunFolder

    @property
    def writers(self):
        return [writer_of(log) for log in self.folder.logs()]

    def ranked(self, *kinds):
        """The events of a class or TYPE in order of time, each as (its writer's rank, event)."""
        kinds = [TYPES.get(kind, kind) for kind in kinds]
        found = []
        for log in self.folder.logs():
            writer, *rest = all_events(log)
            found += [
                ((event.time, writer.time, writer.role == "rank", index), writer.rank, event)
                for index, event in enumerate(rest)
                if type(event) in kinds or (UpdateEvent in kinds and isinstance(event, UpdateEvent))
            ]
        return [(rank, event) for _, rank, event in sorted(found, key=lambda entry: entry[0])]

    def events(self, kind):
        return [event for _, event in self.ranked(kind)]

    def ranks(self, kind):
        return sorted(rank for rank, _ in self.ranked(kind))

    @property
    def description(self):
        return describe(self.events(UpdateEvent))

    @property
    def metrics(self):
        rows = []
        for _, event in self.ranked(MetricsEvent, PackedMetricsEvent):
            is_packed = isinstance(event, PackedMetricsEvent)
            rows += MetricValues.unpack(event).events() if is_packed else [event]
        return [(row.step, row.values) for row in rows]

    def console(self, stream, rank=0):
        own = [e for r, e in self.ranked(ConsoleEvent) if (e.stream, r) == (stream, rank)]
        return [line for event in own for line in event.lines]


class Scripts:
    def __init__(self, data):
        self.data = data
        self._shell = CommandLine(data)

    def write(self, *parts):
        path = self.data.path.parent / "train.py"
        path.write_text("\n".join(map(textwrap.dedent, parts)))
        return path

    def start(self, command, code=0, env=None):
        done = subprocess.run(
            command,
            cwd=self._shell.cwd,
            env=self._shell.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == code, done.stderr
        assert "instrument failed" not in done.stderr, done.stderr
        return done

    def python(self, *parts, **options):
        return self.start([sys.executable, self.write(*parts)], **options)

    @property
    def runs(self):
        """The oldest first. The `record` fixture leaves an empty one where it loads no probe."""
        found = [Logged(folder) for folder in self.data.runs()]
        found = [run for run in found if {w.role for w in run.writers} != {"supervisor"}]
        return sorted(found, key=lambda run: min(writer.time for writer in run.writers))

    @property
    def run(self):
        (only,) = self.runs
        return only
