"""The nodes that remain to be lowered, indexed so that a segment visits only those that it can lower."""

import heapq
from collections import Counter
from collections.abc import Container, Iterable, Iterator

import attrs

from kernelrt.graph.model.kernel_graph import Node

type NodePosition = tuple[int, ...]
"""A node's index in the graph, followed by its index in each inlined body. Nodes are lowered in this order."""


@attrs.define
class Entry:
    node: Node
    added_segment: int
    """The index of the segment that added the node."""
    finished_segment: int | None = None
    missing_count: int = 0
    """The number of tensors that the node reads that have no value yet."""


@attrs.define
class Worklist:
    """A worklist that successive segments share. It keeps enough history to be rebuilt for another variant."""

    segment_index: int | None = None
    """The index of the last segment that used the worklist, or None before its nodes are indexed."""
    entries: dict[NodePosition, Entry] = attrs.Factory(dict)
    reader_counts: Counter[str] = attrs.Factory(Counter)
    """How many unfinished nodes read each name."""
    domain_counts: Counter[str] = attrs.Factory(Counter)
    """The number of unfinished nodes in each operator domain."""
    _blocked: dict[str, list[NodePosition]] = attrs.Factory(dict)
    _ready: list[NodePosition] = attrs.Factory(list)

    @staticmethod
    def from_nodes(nodes: Iterable[Node]) -> Worklist:
        return Worklist(entries={(index,): Entry(node, 0) for index, node in enumerate(nodes)})

    def start_next_segment(self, segment_index: int, defined_names: Container[str]) -> Worklist:
        """Return the worklist for the segment after `segment_index`, which left values for `defined_names`."""
        if self.segment_index == segment_index:
            self.segment_index += 1
            return self
        rebuilt = Worklist(segment_index + 1)
        for position, entry in self.entries.items():
            if entry.added_segment <= segment_index and (
                entry.finished_segment is None or entry.finished_segment > segment_index
            ):
                rebuilt.add(position, entry.node, defined_names)
        return rebuilt

    def add(self, position: NodePosition, node: Node, defined_names: Container[str]) -> None:
        missing_names = [name for name in node.reads if name not in defined_names]
        self.entries[position] = Entry(node, self.segment_index or 0, missing_count=len(missing_names))
        self.reader_counts.update(node.reads)
        self.domain_counts[node.domain] += 1
        for name in missing_names:
            self._blocked.setdefault(name, []).append(position)
        if not missing_names:
            heapq.heappush(self._ready, position)

    def mark_defined(self, name: str) -> None:
        """Record that the tensor `name` has a value, and enqueue the nodes that waited only for it."""
        for position in self._blocked.pop(name, ()):
            self.entries[position].missing_count -= 1
            if not self.entries[position].missing_count:
                heapq.heappush(self._ready, position)

    def iterate_ready_nodes(self) -> Iterator[tuple[NodePosition, Node]]:
        """Yield each node whose inputs are defined, including those that become ready during the iteration.

        A node that is not marked finished is yielded again by the next call.
        """
        unfinished = []
        while self._ready:
            entry = self.entries[position := heapq.heappop(self._ready)]
            yield position, entry.node
            if entry.finished_segment is None:
                unfinished.append(position)
        self._ready = sorted(unfinished)

    def mark_finished(self, position: NodePosition) -> None:
        entry = self.entries[position]
        entry.finished_segment = self.segment_index
        self.reader_counts.subtract(entry.node.reads)
        self.domain_counts[entry.node.domain] -= 1

    def list_nodes(self) -> list[Node]:
        return [entry.node for entry in self.entries.values()]

    def find_first_unfinished(self) -> Node | None:
        position = min(
            (position for position, entry in self.entries.items() if entry.finished_segment is None), default=None
        )
        return None if position is None else self.entries[position].node
