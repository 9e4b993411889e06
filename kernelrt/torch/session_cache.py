"""Loads the sessions of one graph: a single one by default, or one for each set of frozen weights."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np
import torch

from kernelrt.errors import DeviceError
from kernelrt.graph import KernelGraph
from kernelrt.graph.weights import Weight
from kernelrt.runtime import Session
from kernelrt.torch.tensor_conversion import StorageLayout, get_addresses

type WeightsKey = tuple[int, ...]
"""The storage ids and then the addresses of frozen tensors. Several instances may lie in one storage."""


class SessionCache:
    """One graph's sessions. `frozen_names` are the inputs of `graph` that each session packs as weights."""

    def __init__(self, graph: KernelGraph, frozen_names: Sequence[str], load: Callable[[KernelGraph], Session]) -> None:
        self.sessions: dict[WeightsKey, Session] = {}
        self._graph, self._frozen_names, self._load = graph, frozen_names, load
        self._storage_references: dict[WeightsKey, list[weakref.ref[torch.UntypedStorage]]] = {}
        self._lock = threading.Lock()

    def get_session(self, frozen: Sequence[torch.Tensor]) -> Session:
        """Return the session whose weights are the `frozen` tensors, and load it on first use."""
        storages = [*map(torch.Tensor.untyped_storage, frozen)]
        key = (*map(id, storages), *get_addresses(frozen))
        if session := self.sessions.get(key):
            return session
        with self._lock:
            if key not in self.sessions:
                tensors = dict(zip(self._frozen_names, frozen, strict=True))
                self.sessions[key] = self._load(_replace_inputs_with_weights(self._graph, tensors))
                # The references are to storages because `swap_tensors` rejects a tensor that has a weak reference.
                evict = functools.partial(_evict_session, weakref.ref(self), key)
                self._storage_references[key] = [weakref.ref(storage, evict) for storage in storages]
            return self.sessions[key]


def _evict_session(cache_reference: weakref.ref[SessionCache], key: WeightsKey, _: object) -> None:
    if cache := cache_reference():
        cache.sessions.pop(key, None)
        cache._storage_references.pop(key, None)


def _read_weight(storage_reference: weakref.ref[torch.UntypedStorage], layout: StorageLayout) -> np.ndarray:
    if (storage := storage_reference()) is None:
        raise DeviceError("cannot read a frozen weight: the torch module that owned it has been deleted")
    return layout.create_view(storage)


def _replace_inputs_with_weights(graph: KernelGraph, tensors: Mapping[str, torch.Tensor]) -> KernelGraph:
    """Return a copy of `graph` in which the inputs named in `tensors` are weights.

    Like a file's weights, `tensors` are read in place while they are packed, and the graph does not own them.
    """
    weights = dict(graph.weights)
    for name, tensor in tensors.items():
        layout = StorageLayout.from_tensor(tensor)
        read = functools.partial(_read_weight, weakref.ref(tensor.untyped_storage()), layout)
        weights[name] = Weight(layout.dtype, layout.shape, read, in_file=True)
    return attrs.evolve(graph, inputs=[spec for spec in graph.inputs if spec.name not in tensors], weights=weights)
