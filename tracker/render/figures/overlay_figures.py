"""Draws the charts of several runs, or of groups of them, from one query."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.render.figures import chart_data
from tracker.render.figures.curves import Line, columns_of, curve_figure
from tracker.render.figures.group_curves import GroupLine, group_figure, over_runs
from tracker.render.figures.overlays import Plan
from tracker.store import Store
from tracker.store.buckets import BUCKETS, curves_of_each, run_means

# Many lines in one chart get fewer buckets each.
_BUCKETS_OF_A_CHART = 12_000
_MIN_BUCKETS = 100


@dataclass(frozen=True)
class Member:
    """One run of a line."""

    name: str  # of the line
    colour: str
    run: Assessment


@dataclass(frozen=True)
class Drawn:
    plan: Plan
    figure: go.Figure
    notes: list[str]


@dataclass(frozen=True)
class OverlayFigures:
    store: Store
    members: Mapping[str, Member]  # by run id, in the legend's order
    ranks: list[int] | None
    smoothing: float = 0.0
    log: bool = False

    def of_runs(self, plans: Sequence[Plan]) -> Iterator[Drawn]:
        """A band for each run, or a line for each of its chosen ranks."""
        wanted = [series for plan in plans for series in plan.series]
        buckets = self._buckets(len(self.members) * len(self.ranks or [0]))
        found = iter(curves_of_each(self.store, wanted, self.ranks, buckets) if wanted else ())
        names = {run_id: member.run.description.name for run_id, member in self.members.items()}
        for plan in plans:
            by_run, lines = {series.scope.run_id: next(found) for series in plan.series}, []
            for run_id, member in self.members.items():
                for curve in by_run.get(run_id, ()):
                    name, colour = member.name, member.colour
                    if curve.rank is not None and len(self.members) > 1:
                        name = f"{name}, rank {curve.rank}"
                    elif curve.rank is not None:
                        name, colour = f"rank {curve.rank}", ""
                    lines.append(Line(name, curve, curve.rank or 0, member.run.findings, colour))
            figure = curve_figure(lines, plan.x_title, plan.window, self.smoothing, self.log)
            chart_data.attach_points(
                figure, self.store, plan.series, self.ranks, names, plan.x_title, lines
            )
            yield _drawn(plan, figure, sum(line.curve.unplaced for line in lines))

    def of_groups(self, plans: Sequence[Plan], spread: str) -> Iterator[Drawn]:
        """The runs of one name make a line."""
        # Each run is read, but only a line for each group is sent to the browser.
        lines, unplaced = self._group_lines(plans, self._buckets(len(self.members) // 5))
        for at, plan in enumerate(plans):
            own, notes = lines[at], []
            figure = group_figure(own, plan.x_title, plan.window, self.smoothing, self.log, spread)
            if sum(line.values for line in own) <= chart_data.MAX_POINTS:
                chart_data.attach(figure, partial(self._group_table, plan))
            if any((line.rows["runs"] < line.runs).any() for line in own):
                notes.append("A line is thin where some of its runs have no finite value.")
            yield _drawn(plan, figure, unplaced[at], *notes)

    @staticmethod
    def _buckets(lines: int) -> int:
        return min(max(_BUCKETS_OF_A_CHART // max(lines, 1), _MIN_BUCKETS), BUCKETS)

    def _group_lines(
        self, plans: Sequence[Plan], buckets: int | None
    ) -> tuple[list[list[GroupLine]], list[int]]:
        """For each plan, its lines and the number of values that have no x."""
        lines: list[list[GroupLine]] = [[] for _ in plans]
        unplaced = [0] * len(plans)
        groups = list({member.name: member for member in self.members.values()}.values())
        places = {member.name: place for place, member in enumerate(groups)}
        wanted = [series for plan in plans for series in plan.series]
        grids = [
            at * len(groups) + places[self.members[series.scope.run_id].name]
            for at, plan in enumerate(plans)
            for series in plan.series
        ]
        if not wanted:
            return lines, unplaced
        frame = run_means(self.store, wanted, grids, self.ranks, buckets)
        frame["grid"], sizes = np.take(grids, frame["series"]), Counter(grids)
        for _, rows in frame.groupby(["grid", "model"]):
            at, place = divmod(int(rows["grid"].iat[0]), len(groups))
            group, model = groups[place], rows["model"].iat[0]
            unplaced[at] += int(rows["count"][rows["x"].isna()].sum())
            if len(placed := rows[rows["x"].notna()].drop(columns="model")):
                name = f"{model}, {group.name}" if model else group.name
                # Where models take turns, not every run need have each.
                runs = placed["series"].nunique() if model else sizes[at * len(groups) + place]
                found = over_runs(columns_of(placed), plans[at].window)
                lines[at].append(GroupLine(name, group.colour, runs, placed["count"].sum(), found))
        return lines, unplaced

    def _group_table(self, plan: Plan) -> chart_data.Table:
        [lines], _ = self._group_lines([plan], None)
        parts = [pd.DataFrame(line.rows).assign(group=line.name) for line in lines]
        shown = {"group": "group", "x": plan.x_title, "runs": "runs", "mean": "mean"}
        shown |= {"std": "std", "low": "min", "high": "max"}
        rows = pd.concat(parts) if parts else pd.DataFrame(columns=[*shown])
        rows = rows[rows["x"].between(*plan.window)] if plan.window else rows
        rows = rows.astype({name: "Float64" for name in shown if name != "group"})
        return [(title, rows[name]) for name, title in shown.items()]


def _drawn(plan: Plan, figure: go.Figure, unplaced: int, *more: str) -> Drawn:
    figure.layout.meta = {"axis": plan.axis}  # a zoom holds for the charts that share it
    notes = [*plan.notes, *more]
    if unplaced:
        notes.append(f"Left out, with no `{plan.x_title}`: {phrases.count(unplaced, 'value')}.")
    if plan.series and not chart_data.is_complete(figure):
        notes.append(
            f"Over {chart_data.MAX_POINTS:,} values: the CSV has only those drawn, unless you "
            "zoom in or choose ranks."
        )
    return Drawn(plan, figure, notes)
