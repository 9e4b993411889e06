"""Describes which device runs each of the user's nodes."""

from collections.abc import Collection, Mapping

import attrs

from kernelrt.runtime.compilation.program import Program
from kernelrt.runtime.compilation.variants import Variant

HOST = "host"


@attrs.frozen
class Placement:
    """A group of the user's nodes, and the device that runs them."""

    device: str
    nodes: tuple[str, ...]
    declined: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    """For each node that an earlier device in the list declined, that device's name and its reason."""

    def split(self, on_host: Collection[str]) -> list[Placement]:
        """Return a Placement of the nodes that stay on the device, and then one of the nodes in `on_host`."""
        result = []
        for device in (self.device, HOST):
            if nodes := tuple(name for name in self.nodes if (name in on_host) == (device == HOST)):
                result.append(Placement(device, nodes, {n: self.declined[n] for n in nodes if n in self.declined}))
        return result


def list_host_nodes(variant: Variant) -> list[str]:
    return [call.node.name for call in variant.segment.calls if not call.is_loop]


def list_segment_placements(program: Program) -> list[Placement]:
    """Return a Placement for each compiled segment of `program`, loop bodies included, and for its host nodes."""
    result = []
    for variant in program.list_variants():
        nodes = dict.fromkeys(name for task in variant.tasks.tasks for name in task.step.origins)
        nodes |= dict.fromkeys(call.node.name for call in variant.segment.calls if call.is_loop)
        result += [
            Placement(program.device_context.memory.device, tuple(nodes)),
            Placement(HOST, tuple(list_host_nodes(variant))),
        ]
    return [placement for placement in result if placement.nodes]
