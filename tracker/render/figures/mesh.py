"""Where ranks run, and which of them are replicas of each other."""

from collections import defaultdict

from markupsafe import Markup

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment, Member, Placement
from tracker.analysis.findings import Severity
from tracker.analysis.majority import group_by, group_ranks
from tracker.render.figures.markup import join, muted, page_url, table, tag

_ROLES = {"copy": "replica"}
_MAX_NUMBERED = 64
_MAX_PLACEMENTS = 12


def mesh_panel(run: Assessment, attempt: int, linked: bool = False) -> Markup:
    """A tile per rank, in a row per replica group, or else per host. Inference has its own."""
    members = {m.rank: m for m in run.members if m.attempt == attempt and m.rank is not None}
    flagged: dict[int, tuple[Severity, str]] = {}
    for finding in reversed(run.findings):
        if finding.is_alarm and finding.attempt == attempt:
            flagged |= dict.fromkeys(finding.ranks, (finding.severity, finding.kind))
    groups = _replica_groups(run, attempt)
    training = {rank: member for rank, member in members.items() if not member.inference}
    if len(groups) > 1 and {rank for ranks in groups for rank in ranks} == set(training):
        rows = {f"replica group {index}": ranks for index, ranks in enumerate(groups)}
    else:
        rows = group_ranks((rank, member.host) for rank, member in training.items())
    if inference := sorted(members.keys() - training.keys()):
        rows = {f"training, {name}": ranks for name, ranks in rows.items()} | {
            "inference": inference
        }
    numbered = len(members) <= _MAX_NUMBERED

    def tile(rank: int, member: Member) -> Markup:
        tone, kind = flagged.get(rank, ("calm", None))
        doing = "inference only" if member.inference else f"at step {member.job_step:,}"
        facts = f"rank {rank} on {member.host}", member.device, doing, kind
        return tag(
            f"a.tile.{tone}",
            rank if numbered else kind and "✕",
            title=", ".join(filter(None, facts)),
            href=page_url("logs", run=run.run_id, rank=rank) if linked else None,
        )

    blocks = [
        tag("div", tag("small", name), tag("div.tiles", [tile(r, members[r]) for r in ranks]))
        for name, ranks in rows.items()
    ]
    key = bool(flagged) and muted(f"Findings name {phrases.ranks(flagged)}.")
    return join(tag("div.mesh" if numbered else "div.mesh.dense", blocks), key)


def _replica_groups(run: Assessment, attempt: int) -> list[list[int]]:
    """The replica groups, if every parameter is replicated."""
    own = [p for p in run.placements if p.attempt == attempt]
    replicated = [p for p in own if p.role == "copy" and p.groups]
    if {(p.model, p.parameter) for p in own} != {(p.model, p.parameter) for p in replicated}:
        return []
    memberships: dict[int, list[int]] = defaultdict(list)
    for index, group in enumerate(dict.fromkeys(tuple(g) for p in replicated for g in p.groups)):
        for rank in group:
            memberships[rank].append(index)
    alike = group_ranks((rank, tuple(indices)) for rank, indices in memberships.items())
    return [ranks for ranks in alike.values() if len(ranks) > 1]


def role_note(placement: Placement) -> Markup:
    role = _ROLES.get(placement.role, placement.role)
    return tag("p.muted", f"{phrases.sentence(role)}: {placement.reason}.")


def placements_panel(run: Assessment, attempt: int) -> Markup:
    families = group_by(
        (p for p in run.placements if p.attempt == attempt),
        lambda p: (p.role, p.reason, tuple(tuple(group) for group in p.groups if len(group) > 1)),
    )
    rows = [
        (
            phrases.listed([p.parameter for p in family], 2),
            _ROLES.get(role, role),
            phrases.listed([f"[{phrases.spans(group, 3)}]" for group in groups]) or "none",
            reason,
        )
        for (role, reason, groups), family in families.items()
    ]
    rest = len(rows) - _MAX_PLACEMENTS
    more = rest > 0 and muted(f"`tracker layout` lists {rest:,} more.")
    header = ("Parameters", "Role", "Ranks that must be equal", "Why")
    return join(table(header, rows[:_MAX_PLACEMENTS], ".wrap"), more) if rows else Markup()
