"""The Hang page: who waits for whom, the last collectives of each rank, and their stacks."""

from tracker.dashboard import components, selection, widgets
from tracker.render.figures import hang, panels

with selection.run_page() as page:
    if stalls := {finding.id: finding for finding in hang.stalls(page.run.findings)}:
        finding = next(iter(stalls.values()))
        if len(stalls) > 1:
            options = {key: f"{f.kind} at step {f.job_step} · {key}" for key, f in stalls.items()}
            finding = stalls[widgets.choice("Finding", "finding", options)]
        causes = [f for f in page.run.findings if f.id == finding.caused_by]
        cards = [panels.finding_card(f, page.run.members) for f in (*causes, finding)]
        components.panel("finding", *cards)
        if figure := hang.waits_figure(finding):
            components.chart("Who waits for whom", figure)
        components.panel("evidence", hang.evidence_panel(finding))
    else:
        what = "When progress stops, this page shows who waits for whom, and at which line."
        components.placeholder("No hang was seen in this run", what)
