from benchmarks.simulation import SimulatedRun
from tracker.compare.fingerprint.file import fingerprint_of, read_fingerprint


def test_a_long_runs_fingerprint_has_its_first_steps_and_its_last(data, tmp_path):
    run = SimulatedRun(data, ranks=2, parameters=6, ago=300)
    run.train(300)
    run.finish()
    (path := tmp_path / "long.fingerprint").write_bytes(fingerprint_of(run.folder))
    curves = [list(rank.curve) for rank in read_fingerprint(path).ranks.values()]
    assert curves == [[*range(1, 257), 300]] * 2
