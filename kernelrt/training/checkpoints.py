"""Writes a trainer's state to a checkpoint, and reads checkpoints of every format."""

import os
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import attrs
import numpy as np

from kernelrt.atomic_write import open_atomic_writer
from kernelrt.dtypes import FLOAT32, INT64
from kernelrt.errors import InputError, ModelError
from kernelrt.graph import KernelGraph
from kernelrt.training.step_builder import ACCUMULATED, PREFIX, TOTAL_WEIGHT, UNWEIGHTED, make_key
from kernelrt.training.trainer_state import get_weight_name, replace_weights

FORMAT_VERSION = 2
"""The version of the checkpoint format that is written."""

FORMAT = f"{PREFIX}format"


@attrs.frozen
class Format1Upgrade:
    """Format 1 has no batch weights, and the kernelrt that wrote it selected other initialisers for training."""

    get_initial_value: Callable[[str], np.ndarray]
    """Returns the value that a tensor of the state has before the first step."""
    copies: Mapping[str, str]
    """For each copied parameter, the initialiser that it was tied to."""
    constants: Collection[str]
    """Initialisers that may have been mistaken for parameters."""

    def upgrade_state(self, loaded: Mapping[str, np.ndarray], expected: Collection[str]) -> dict[str, np.ndarray]:
        state = {
            name: x for name, x in loaded.items() if name in expected or get_weight_name(name) not in self.constants
        }
        if ACCUMULATED in state:
            state[TOTAL_WEIGHT] = state[ACCUMULATED].astype(FLOAT32)
            state[UNWEIGHTED] = state[ACCUMULATED].astype(bool).astype(INT64)
        # A kind that is absent altogether means another optimiser, which remains an error.
        kinds = {_get_kind(name) for name in state}
        for name in expected:
            if name not in state and get_weight_name(name) and _get_kind(name) in kinds:
                tied_name = make_key(_get_kind(name), self.copies.get(get_weight_name(name), ""))
                state[name] = loaded[tied_name] if tied_name in loaded else self.get_initial_value(name)
        return state


def _get_kind(name: str) -> str:
    return name.removeprefix(PREFIX).partition("/")[0]


def _get_suffix(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".onnx", ".npz"):
        raise InputError(f"the checkpoint path must end in .onnx or .npz, got {os.fspath(path)!r}")
    return suffix


def write_checkpoint(path: str | os.PathLike[str], state: Mapping[str, np.ndarray], model: KernelGraph) -> None:
    """Write `state` to `path`. An .onnx file contains `model`, with the remaining state as unused initialisers."""
    state = {FORMAT: np.array(FORMAT_VERSION), **state}
    if _get_suffix(path) == ".onnx":
        replace_weights(model, {name: x for name, x in state.items() if not _is_in_model(name, x, model)}).save(path)
    else:
        with open_atomic_writer(path) as file:
            np.savez(file, allow_pickle=False, **state)


def _is_in_model(name: str, array: np.ndarray, model: KernelGraph) -> bool:
    return (
        name == make_key("weight", get_weight_name(name)) and model.weights[get_weight_name(name)].dtype == array.dtype
    )


def read_checkpoint(
    path: str | os.PathLike[str], expected: Mapping[str, np.ndarray], upgrade: Format1Upgrade
) -> dict[str, np.ndarray]:
    """Return the state in `path`. Raise ModelError unless its names, dtypes and shapes match `expected`."""
    loaded, subject = _read_tensors(path, expected), f"the checkpoint {os.fspath(path)!r}"
    if FORMAT not in loaded:
        raise ModelError(f"{os.fspath(path)!r} is not a checkpoint: it has no tensor {FORMAT!r}")
    if (version := loaded.pop(FORMAT).tolist()) == 1:
        loaded = upgrade.upgrade_state(loaded, expected)
    elif version != FORMAT_VERSION:
        raise ModelError(f"{subject} has format {version}, and this version of kernelrt reads 1 to {FORMAT_VERSION}")
    for names, verb in (expected.keys() - loaded.keys(), "lacks"), (loaded.keys() - expected.keys(), "also has"):
        if names:
            first_name = min(names).removeprefix(PREFIX)
            raise ModelError(f"{subject} {verb} {first_name!r}; it was saved with another model, optimiser or settings")
    for name, array in expected.items():
        if (loaded[name].dtype, loaded[name].shape) != (array.dtype, array.shape):
            types = [f"{x.dtype}{list(x.shape)}" for x in (loaded[name], array)]
            raise ModelError(f"{subject} has {name.removeprefix(PREFIX)!r} as {types[0]}, expected {types[1]}")
    return loaded


def _read_tensors(path: str | os.PathLike[str], expected: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    if _get_suffix(path) == ".onnx":
        weights = KernelGraph.from_onnx(path).weights
        trained = {
            make_key("weight", name): weight for name, weight in weights.items() if make_key("weight", name) in expected
        }
        return {name: x.read() for name, x in (trained | weights).items() if name.startswith(PREFIX)}
    try:
        with zipfile.ZipFile(path), np.load(path) as file:
            return dict(file)
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise ModelError(f"the checkpoint {os.fspath(path)!r} is damaged: {error}") from None
