"""A part of benchmarks/small_errors.py: a scale that is 1% off, under more rounding than that."""

import re

import pytest

from benchmarks.small_errors import Job, compare_jobs
from tracker.compare import Verdict
from tracker.logs.folder import DataFolder
from tracker.render.comparison import report_text

AUTOCAST, STORED = Job("words", "bf16 autocast", "adamw"), Job("words", "bf16 weights", "adamw")
SGD = Job("regression", "bf16 autocast", "sgd")
HEALTHY = [
    (STORED, STORED._replace(splits=3)),  # rounds 1/3 the same way at every step
    (AUTOCAST._replace(precision="fp32"), AUTOCAST._replace(splits=3)),
    (AUTOCAST._replace(precision="fp32"), STORED),  # swallows part of each update
    (SGD._replace(repeats=True), SGD._replace(repeats=True, splits=7)),
]
FAULTY = [
    (AUTOCAST, "all gradients", "gradient_scale", 7),
    (SGD, "loss", "gradient_scale", 6),
    (AUTOCAST, "one layer", "gradient_scale", 2),
    (AUTOCAST, "updates", "updates", 7),
]


def faulty(job, fault):
    return job, job._replace(splits=2, fault=fault)


@pytest.fixture(scope="module")
def results(launcher, tmp_path_factory):
    data = DataFolder(tmp_path_factory.mktemp("bias") / "data")
    pairs = [*HEALTHY, *(faulty(*row[:2]) for row in FAULTY), faulty(STORED, "learning rate")]
    return compare_jobs(pairs, data, lambda job, _: launcher.record(data, *job, probe=False))


@pytest.mark.parametrize("pair", HEALTHY)
def test_rounding_that_leans_one_way_is_a_match(results, pair):
    assert results[pair].verdict is Verdict.MATCH, report_text(results[pair])


@pytest.mark.parametrize(("job", "fault", "cause", "parameters"), FAULTY)
def test_a_scale_that_is_off_by_a_hundredth_is_found(results, job, fault, cause, parameters):
    (finding,) = results[faulty(job, fault)].findings
    assert (finding.step, finding.evidence["cause"]) == (1, cause)
    assert finding.evidence["ratio"] == pytest.approx(1.01, abs=0.002)
    assert len(finding.parameters) == parameters


def test_another_learning_rate_counts_though_the_weights_swallow_most_of_it(results):
    (finding,) = results[faulty(STORED, "learning rate")].findings
    assert finding.evidence["settings"] == {"lr": pytest.approx([0.001, 0.00101])}


def test_the_wording_of_a_small_scale(results, snapshot):
    findings = (results[faulty(*row[:2])].findings[0] for row in FAULTY if row[0] == AUTOCAST)
    # The figure's last digit follows the machine's kernels.
    assert [re.sub(r"[\d.]+%", "1%", f"{one.summary} {one.advice}") for one in findings] == snapshot
