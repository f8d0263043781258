"""Where ranks run, and which of them hold copies of what."""

from collections import defaultdict

from markupsafe import Markup

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment, Member
from tracker.analysis.findings import Severity
from tracker.render.figures.markup import address, join, prose, table, tag

_MOST_NUMBERED = 64
_MOST_PLACEMENTS = 12


def mesh_panel(run: Assessment, attempt: int, linked: bool = False) -> Markup:
    """A tile per rank, in a row per set of replicas; by host where there are no such sets."""
    members = {m.rank: m for m in run.members if m.attempt == attempt and m.rank is not None}
    blame: dict[int, tuple[Severity, str]] = {}
    for finding in reversed(run.findings):
        if finding.is_alarm and finding.attempt == attempt:
            blame |= dict.fromkeys(finding.ranks, (finding.severity, str(finding.kind)))
    rows: dict[str, list[int]] = defaultdict(list)
    sets = _replicas(run, attempt)
    if len(sets) > 1 and {rank for ranks in sets for rank in ranks} == set(members):
        rows |= {f"replicas of part {index}": list(ranks) for index, ranks in enumerate(sets)}
    else:
        for rank, member in sorted(members.items()):
            rows[member.host].append(rank)
    numbered = len(members) <= _MOST_NUMBERED

    def tile(rank: int, member: Member) -> Markup:
        tone, kind = blame.get(rank, ("calm", None))
        facts = [
            f"rank {rank} on {member.host}",
            member.device,
            f"at step {member.job_step:,}",
            kind,
        ]
        return tag(
            f"a.tile.{tone}",
            rank if numbered else kind and "✕",
            title=", ".join(filter(None, facts)),
            href=address("logs", run=run.run_id, rank=rank) if linked else None,
        )

    blocks = [
        tag("div", tag("small", name), tag("div.tiles", [tile(r, members[r]) for r in ranks]))
        for name, ranks in rows.items()
    ]
    key = bool(blame) and tag("p.muted", f"Findings name {phrases.ranks(blame)}.")
    return join([tag("div.mesh" if numbered else "div.mesh.dense", blocks), key])


def _replicas(run: Assessment, attempt: int) -> list[list[int]]:
    """Sets of ranks that have the same copies, in a model that has a copy of everything."""
    own = [p for p in run.placements if p.attempt == attempt]
    copied = [p for p in own if p.role == "copy" and p.groups]
    if {(p.model, p.parameter) for p in own} != {(p.model, p.parameter) for p in copied}:
        return []
    memberships: dict[int, list[int]] = defaultdict(list)
    for index, group in enumerate(dict.fromkeys(tuple(g) for p in copied for g in p.groups)):
        for rank in group:
            memberships[rank].append(index)
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank, membership in sorted(memberships.items()):
        alike[tuple(membership)].append(rank)
    return [ranks for ranks in alike.values() if len(ranks) > 1]


def placements_panel(run: Assessment, attempt: int) -> Markup:
    families: dict[tuple[str, str, tuple[tuple[int, ...], ...]], list[str]] = defaultdict(list)
    for placement in run.placements:
        if placement.attempt == attempt:
            groups = tuple(tuple(group) for group in placement.groups if len(group) > 1)
            families[placement.role, placement.reason, groups].append(placement.parameter)
    rows = [
        (
            phrases.listed(names, 2),
            role,
            phrases.listed([f"[{phrases.spans(group, 3)}]" for group in groups]) or "none",
            reason,
        )
        for (role, reason, groups), names in families.items()
    ]
    rest = len(rows) - _MOST_PLACEMENTS
    more = rest > 0 and tag("p.muted", prose(f"`tracker layout` lists {rest:,} more."))
    header = ("Parameters", "Role", "Ranks that must be equal", "Why")
    return join([table(header, rows[:_MOST_PLACEMENTS], ".wrap"), more]) if rows else Markup()
