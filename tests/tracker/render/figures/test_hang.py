from markupsafe import Markup

from tracker.analysis.findings import Finding, Severity
from tracker.render.figures.hang import evidence_panel, waits_figure


def picture(at_fault, **evidence):
    """The labels, and each arrow as the first lines of the labels at its ends."""
    hang = Finding("hang", Severity.ERROR, "", "", ranks=at_fault, evidence=evidence)
    notes = waits_figure(hang).layout.annotations
    labels = {(note.x, note.y): note.text.split("<br>") for note in notes if note.text}
    arrows = {(labels[n.ax, n.ay][0], labels[n.x, n.y][0]) for n in notes if not n.text}
    return list(labels.values()), arrows


def test_a_deadlock_has_an_arrow_each_way():
    waits = [{"op": "recv", "step": 1, "waiting": [rank], "absent": [1 - rank]} for rank in (0, 1)]
    _, arrows = picture((0, 1), waits=waits)
    assert arrows == {("<b>rank 0</b>", "<b>rank 1</b>"), ("<b>rank 1</b>", "<b>rank 0</b>")}


def test_a_thousand_ranks_that_wait_in_many_groups_are_three_nodes():
    first = {"op": "all_reduce", "step": 1, "site": "/src/tp.py:7", "waiting": [1], "absent": [0]}
    rest = [
        {"op": "recv", "step": 1, "site": "/src/pp.py:9", "waiting": [rank], "absent": [rank - 1]}
        for rank in range(2, 1024)
    ]
    frame = {"file": "/src/data.py", "line": 3, "function": "load", "own": True}
    labels, arrows = picture(
        (0,),
        waits=[first, *rest],
        reasons=[{"ranks": [0], "reason": "ran out of batches"}],
        stacks=[{"ranks": [0], "frames": [frame]}],
    )
    assert labels == [
        ["<b>rank 0</b>", "ran out of batches", "data.py:3"],
        ["<b>rank 1</b>", "in all_reduce", "tp.py:7"],
        ["<b>ranks 2-1023</b>", "in recv", "pp.py:9"],
    ]
    assert arrows == {("<b>ranks 2-1023</b>", "<b>rank 1</b>"), ("<b>rank 1</b>", "<b>rank 0</b>")}


def test_the_call_that_a_rank_waits_in_is_listed_once_and_last():
    calls = [{"op": "all_reduce", "step": 3, "group": "2"}, {"op": "send", "step": 3, "group": "1"}]
    wait = {"op": "all_reduce", "step": 3, "group": "5", "waiting": [0, 1], "absent": [2]}
    evidence = {"waits": [wait], "recent": [{"ranks": [1], "calls": calls}]}
    text = evidence_panel(Finding("hang", Severity.ERROR, "", "", evidence=evidence)).striptags()
    assert text.count("all_reduce") == 1
    assert text.index("send") < text.index("all_reduce waiting")


def test_ranks_with_the_same_calls_or_stack_are_apart_where_only_some_wait_or_are_at_fault():
    wait = {"op": "barrier", "step": 3, "waiting": [0, 2], "absent": [1]}
    evidence = {
        "waits": [wait],
        "recent": [{"ranks": [0, 1, 2], "calls": [{"op": "send", "step": 2}]}],
        "stacks": [{"ranks": [0, 1, 2], "frames": []}],
    }
    panel = evidence_panel(Finding("hang", Severity.ERROR, "", "", ranks=(1,), evidence=evidence))
    stacks, _, calls = (
        Markup(str(panel).replace("<", " <")).striptags().partition(" Last collectives ")
    )
    assert stacks == "Stacks rank 1 at fault ranks 0, 2"
    absent, _, waiting = calls.partition("ranks 0, 2")
    assert absent.startswith("rank 1 at fault")
    assert "barrier" not in absent
    assert "barrier waiting" in waiting
