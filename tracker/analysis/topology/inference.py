"""All that is known of how an attempt's ranks share the model and the data."""

from collections.abc import Iterable, Iterator

from tracker.analysis import phrases
from tracker.analysis.majority import group_by
from tracker.analysis.state import Attempt
from tracker.analysis.steps import Ranks
from tracker.analysis.topology.checker import ReplicaChecker
from tracker.analysis.topology.suspects import Suspects


class Topology(ReplicaChecker):
    """The replica groups, and what follows from them."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self.suspects = Suspects(self)
        self._data_parallel: tuple[object, list[Ranks]] = (None, [])

    def not_checked(self) -> Iterator[str]:
        if (reason := self.intended.reason) is not None:
            first = phrases.step(max(self.intended.since, 1))
            yield f"whether replicas match from step {first} on: {reason}."

    @property
    def steps_compared(self) -> int:
        """Suspected replicas have no group, and are followed through the snapshots."""
        return max(self.steps_with_groups, self.steps_with_detail if self.suspects.found() else 0)

    def data_parallel_groups(self) -> list[Ranks]:
        """Ranks that hold the same part of the model, and split the data."""
        version = self.version, self.traffic.version, len(self.first.digests)
        if self._data_parallel[0] != version:
            declared = merged(self.declared_data_parallel())
            self._data_parallel = version, declared or self._with_same_start()
        return self._data_parallel[1]

    def declared_data_parallel(self) -> set[Ranks]:
        """By DDP and FSDP."""
        tables = set(self.tensors.tables.values())
        groups = [own.ddp for table in tables for own in table.groupings]
        groups += [axis.ranks for table in tables for axis in table.axes if axis.data_parallel]
        return set({id(ranks): ranks for ranks in groups if len(ranks) > 1}.values())

    def _with_same_start(self) -> list[Ranks]:
        digests = self.first.digests
        alike = group_by(sorted(digests.keys() & self.traffic.connected), digests.get)
        groups = (tuple(ranks) for ranks in alike.values() if len(ranks) > 1)
        return [ranks for ranks in groups if ranks[1] not in self.traffic.pipeline(ranks[0])]


def merged(groups: Iterable[Ranks]) -> list[Ranks]:
    """Groups that overlap, as the two axes of HSDP do, become one."""
    of_rank: dict[int, set[int]] = {}
    for ranks in groups:
        met = {id(own): own for own in map(of_rank.get, ranks) if own}.values()
        largest = max(met, key=len, default=set())
        new = set(ranks).union(*(own for own in met if own is not largest)) - largest
        largest |= new
        of_rank.update(dict.fromkeys(new, largest))
    return sorted(
        tuple(sorted(ranks)) for ranks in {id(one): one for one in of_rank.values()}.values()
    )
