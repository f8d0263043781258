from graphlib import TopologicalSorter

from docs import generate_findings
from tracker.detectors.catalogue import DETECTORS, KINDS


def test_the_table_in_the_docs_is_up_to_date():
    page = generate_findings.PAGE.read_text(encoding="utf-8")
    assert page == generate_findings.page(), "Run `python -m docs.generate_findings`."
    assert all(kind.meaning in page for kind in KINDS.values())


def test_a_kind_is_declared_once():
    assert all(KINDS[kind.name] is kind for detector in DETECTORS for kind in detector.KINDS)


def test_causes_are_known_kinds_and_form_no_circle():
    """Findings in a circle would have no root. `root_cause` itself orders a hang and a crash."""
    causes = {name: set(kind.causes) for name, kind in KINDS.items()}
    causes["hang"].remove("crash")
    assert set(TopologicalSorter(causes).static_order()) == set(KINDS)
