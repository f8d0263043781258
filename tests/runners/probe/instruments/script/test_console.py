import sys

from hypothesis import given
from hypothesis import strategies as st

from tests.support.scripts import TRAINING, Logged
from tracker.runners.probe.events import ConsoleEvent
from tracker.runners.probe.instruments.script import console
from tracker.runners.probe.instruments.script.console import LineBuffer, RateLimit


def gathered(pieces):
    lines = LineBuffer()
    return [line for piece in pieces for line in lines.add(piece)] + lines.end()


def test_a_line_is_kept_as_a_terminal_leaves_it():
    pieces = ["\r10%", "\r\x1b[32m100%\x1b[0m", "\n", "dos\r\n", "bad \udcff\n", "unfinished\r"]
    assert gathered(pieces) == ["100%", "dos", "bad ?", "unfinished"]


@given(st.lists(st.text("ab\r\n", max_size=5)))
def test_lines_do_not_depend_on_how_the_text_is_cut(pieces):
    assert gathered(pieces) == gathered(["".join(pieces)])


def test_an_endless_line_is_cut():
    assert gathered(["x" * 1000] * 100) == ["x" * console.MAX_LINE + "…"]


def test_a_flood_is_bounded_and_every_line_is_accounted_for():
    allowance, kept = RateLimit(now=0), []
    for tick in range(100_000):
        kept += allowance.admit(["x" * 80], now=tick / 10_000)
    kept += allowance.notice()
    dropped = [int(line.split()[-1][:-1]) for line in kept if line.startswith("[tracker")]
    assert len(kept) - len(dropped) + sum(dropped) == 100_000
    assert sum(map(len, kept)) < console.BURST_BYTES + 10 * console.BYTES_PER_S
    assert allowance.admit(["calm"], now=20) == ["calm"]


def test_the_job_sees_and_prints_the_same(scripts):
    script = scripts.write("""
        import logging, sys, tqdm, tracker
        logging.basicConfig(format="%(message)s")
        streams = sys.stdout, sys.stderr
        tracker.init(mode=sys.argv[1])
        tracker.log({"a": 1})
        out = sys.stdout
        print(streams == (out, sys.stderr), type(out), out.isatty(), out.fileno(), out.encoding)
        print(out.write("é\\n"), flush=True)
        out.buffer.write(b"bytes\\n")
        logging.warning("from an older handler")
        for _ in tqdm.trange(3, bar_format="{n}/{total}", mininterval=0, miniters=1):
            pass
        print("no newline", end="")
    """)
    plain = scripts.start([sys.executable, script, "disabled"])
    recorded = scripts.start([sys.executable, script, "online"])
    assert recorded.stdout == plain.stdout
    assert recorded.stderr.partition("\n")[2] == plain.stderr
    assert scripts.run.console("stdout") == [x for x in plain.stdout.split("\n") if x != "bytes"]
    assert scripts.run.console("stderr") == ["from an older handler", "3/3"]


def test_each_rank_has_its_own_output_and_data_workers_are_no_processes(scripts, record):
    script = scripts.write(
        TRAINING,
        """
        import os
        print("early", os.environ["RANK"])
        def noisy(batch):
            print("in a worker")
            return batch
        for _ in torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=noisy):
            train_step()
        print("late", os.environ["RANK"])
        """,
    )
    run = Logged(record(script, ranks=2).folder)
    assert sorted(writer.role for writer in run.writers) == ["rank", "rank", "supervisor"]
    for rank in (0, 1):
        assert run.console("stdout", rank) == [f"early {rank}", f"late {rank}"]
    assert {e.train_step for e in run.events(ConsoleEvent) if "late 0" in e.lines} == {2}


def test_printing_and_logging_inside_compiled_code_change_nothing(scripts, record):
    script = scripts.write("""
        import torch, tracker
        graphs = []
        def count(graph, inputs):
            graphs.append(graph)
            return graph
        @torch.compile(backend=count)
        def step(x):
            x = x.sin()
            print("inside")
            tracker.log({"x": x})
            return x.cos()
        tracker.init()
        for _ in range(12):
            step(torch.tensor(0.0))
        print(len(graphs))
    """)
    recorded = record(script)
    run = Logged(recorded.folder)
    assert recorded.outputs == ["inside\n" * 12 + "2\n"]
    assert run.metrics == [(step, {"x": 0.0}) for step in range(12)]
