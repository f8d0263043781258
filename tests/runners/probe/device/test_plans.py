"""A remembered plan never reads a tensor as it used to be, and keeps none alive."""

import sys
import weakref

import pytest
import torch

from tests.runners.probe.checksums.test_measure import (  # noqa: F401
    built,
    by_definition,
    chosen,
    needs_compiler,
)
from tracker.runners.probe.checksums.dispatch import Replay, measure
from tracker.runners.probe.device import plans


def parameters(count):
    return [torch.nn.Parameter(torch.arange(12.0).view(3, 4) + at, False) for at in range(count)]


def replace_data(new):
    return lambda tensors: setattr(tensors[-1], "data", new(tensors[-1].data))


def replace(new):
    return lambda tensors: tensors.__setitem__(-1, new(tensors[-1].data))


CHANGES = {
    "storage": replace_data(lambda old: old * 2),
    "dtype at the same address": replace_data(lambda old: old.view(torch.int32)),
    "narrower dtype": replace_data(lambda old: old.bfloat16()),
    "fewer values at the same address": replace_data(lambda old: old[:1]),
    "strides at the same address": replace_data(lambda old: old.as_strided((3, 4), (1, 3))),
    "resized": lambda tensors: tensors[-1].resize_(5000).fill_(2),
    "negated": replace(lambda old: torch.nn.Parameter(old._neg_view(), False)),
    "sparse": replace(lambda old: old.to_sparse()),
}


@pytest.mark.parametrize("count", [2, plans.GUARDED + 3])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_tensor_is_read_as_it_is_now(chosen, change, count):  # noqa: F811
    tensors = parameters(count)
    for _ in range(3):
        chosen(tensors)
    change(tensors)
    digest, norm = by_definition(tensors[-1].data.to_dense().resolve_neg())
    for _ in range(2):
        found = chosen(tensors)
        assert (found.digests[-1], found.norms[-1]) == (digest, pytest.approx(norm))


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("offset", [0, 1 << 20])
def test_a_storage_may_be_freed_and_come_back(chosen, count, offset):  # noqa: F811
    flat = torch.ones(offset + 9)
    tensors = [*parameters(count), flat[offset:], flat[:0]]
    for size in (None, None, None, 0, 0, 0, flat.nbytes, 0):
        if size is not None:
            flat.untyped_storage().resize_(size)
        if size:
            flat.fill_(1)
        assert chosen(tensors).norms[-2] == (0 if size == 0 else 3)


def test_gradients_may_come_and_go(chosen):  # noqa: F811
    for step in range(12):
        tensors = [torch.full((4,), at + 1.0) if at % 3 != step % 3 else None for at in range(30)]
        expected = [0 if one is None else 2 * (at + 1) for at, one in enumerate(tensors)]
        assert list(chosen(tensors).norms) == expected


@pytest.mark.parametrize("count", [2, 20])
def test_a_replay_takes_only_tensors_like_the_last(count):
    tensors, replay = [*parameters(count), None], Replay()
    for _ in range(2):
        assert replay.again(tensors) is None
        measure(tensors, replay)
    tensors[0].data += 1
    assert replay.again(tensors) == measure(tensors)
    subclass = tensors[0].as_subclass(type("Other", (torch.Tensor,), {}))
    others = [tensors[:-1], [*tensors, None], [*tensors[:-1], torch.ones(1)], tensors[::-1]]
    assert not any(map(replay.again, [*others, [subclass, *tensors[1:]]]))


def test_shapes_that_keep_changing_are_seldom_guarded(monkeypatch):
    guarded, replay = [], Replay()
    monkeypatch.setattr(plans.Plan, "guard", lambda plan, tensors: guarded.append(len(tensors[0])))
    monkeypatch.setattr(Replay, "again", lambda *_: None)
    for size in range(1, 200):
        assert measure([torch.ones(size * size)], replay).norms[0] == size
    assert guarded == [size * size for size in (2, 4, 8, 16, 32, 64, 128, 192)]


def test_a_plan_keeps_no_tensor_and_is_used_again():
    tensors = parameters(20)
    found = [plans.locate(tensors).plan for _ in range(4)]
    assert found[-1] is found[-2]
    assert [tensor._use_count() for tensor in tensors] == [1] * 20
    references = list(map(weakref.ref, tensors))
    tensors.clear()
    assert not any(reference() is not None for reference in references)


def test_without_torchs_guards_every_list_is_described_afresh(monkeypatch):
    monkeypatch.setattr(plans, "_has_guards", lambda: False)
    tensors = parameters(17)
    assert len({id(plan) for plan in [plans.locate(tensors).plan for _ in range(3)]}) == 3


@needs_compiler
@pytest.mark.parametrize("chosen", ["c"], indirect=True)
def test_replaying_a_plan_makes_no_python_call_for_each_tensor(chosen):  # noqa: F811
    def calls(count):
        tensors, events = parameters(count), []
        for _ in range(3):
            chosen(tensors)
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            chosen(tensors)
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls(2000) == calls(21)
