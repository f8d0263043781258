"""Reads what an importer gives, row by row."""

from tracker.logs.metric_values import MetricValues


def by_row(run):
    """The records of a `SourceRun`, with a `MetricsEvent` for each row of numbers."""
    for record in run.records():
        yield from record.events() if isinstance(record, MetricValues) else [record]
