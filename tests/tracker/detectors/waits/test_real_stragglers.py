from tests.support.ranks import of_kind, script

# A delay that a loaded machine has drowned is doubled, so the outcome depends on no speed.
TRAINING = """
    net, delay = DDP(model), 0.15

    def dawdle(gradient):
        if rank == 1 and step % EVERY == 0:
            time.sleep(delay)

    model.weight.register_hook(dawdle)
    for step in range(1, 1000):
        train(net)
        done = torch.tensor(float(DONE))
        dist.all_reduce(done)
        if done:
            break
        delay *= 2 if step % 20 == 0 else 1
"""


def test_a_rank_with_a_slow_backward_pass_is_named_although_all_wait_in_theirs(record, tmp_path):
    def stop_once_named(run):
        if of_kind(run, "straggler"):
            (tmp_path / "named").touch()

    body = TRAINING.replace("EVERY", "1").replace("DONE", "os.path.exists('named')")
    recorded = record(script(tmp_path, body), ranks=3, until=stop_once_named)
    (straggler,) = of_kind(recorded.assessment, "straggler")
    assert (straggler.ranks, straggler.evidence["phase"]) == ((1,), "the backward pass")


def test_a_rank_that_is_slow_now_and_then_is_no_straggler(record, tmp_path):
    body = TRAINING.replace("EVERY", "3").replace("DONE", "step == 18")
    recorded = record(script(tmp_path, body), ranks=3)
    assert "spent" in recorded.events("step", rank=1)[-1]
    assert recorded.alarms == []
