"""Loads a model according to its SessionOptions."""

import os
from pathlib import Path

import attrs
import numpy as np

from kernelrt.debug.inputs.model_files import check_not_overwritten, find_external_locations
from kernelrt.errors import Error, ModelError
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.graph.weights import Weight
from kernelrt.lazy_imports import onnx, protobuf
from kernelrt.onnxruntime import errors
from kernelrt.onnxruntime.environment import settings
from kernelrt.onnxruntime.options import SessionOptions
from kernelrt.runtime import Session

DATA_DIRECTORY_ENTRY = "session.model_external_initializers_file_folder_path"

UNSUPPORTED_ENTRIES = {
    ("session.load_model_format", "ORT"): "kernelrt reads ONNX, and not the ORT format",
    ("session.save_model_format", "ORT"): "kernelrt writes ONNX, and not the ORT format",
    ("session.disable_cpu_ep_fallback", "1"): "the CPU's provider is the only one",
    ("ep.context_enable", "1"): "kernelrt writes no EP context model",
}


def load_session(model: str | bytes, options: SessionOptions) -> Session:
    _reject_unsupported_options(model, options)
    thread_count = options.intra_op_num_threads if options.use_per_session_threads else settings.thread_count
    _check_not_cancelled(options)
    try:
        source = _apply_model_options(model, options) if _has_model_options(options) else model
        session = Session(source, None, max(thread_count, 0) or None, seed=settings.seed)
    except (Error, protobuf.DecodeError, OSError) as error:
        raise _translate_load_error(error, model) from None
    _check_not_cancelled(options)
    return session


def _check_not_cancelled(options: SessionOptions) -> None:
    if options.is_load_cancelled:
        raise errors.ModelLoadCanceled("the load was cancelled by set_load_cancellation_flag(True)")


def _translate_load_error(error: Exception, model: str | bytes) -> Error:
    if isinstance(model, str) and not Path(model).exists():
        return errors.NoSuchFile(f"{model} does not exist")
    if isinstance(error, protobuf.DecodeError) or isinstance(error.__context__, protobuf.DecodeError | IndexError):
        return errors.InvalidProtobuf(str(error))
    return errors.translate_error(error) if isinstance(error, Error) else errors.Fail(str(error))


def _reject_unsupported_options(model: str | bytes, options: SessionOptions) -> None:
    for key, value in options.entries.items():
        if reason := UNSUPPORTED_ENTRIES.get((key, value)):
            raise errors.NotImplemented(f"{key} cannot be {value}: {reason}")
    for path in model, options.optimized_model_filepath:
        if isinstance(path, str) and path.endswith(".ort"):
            raise errors.NotImplemented(f"{path} names a file in the ORT format; kernelrt reads and writes ONNX")


def _has_external_data_options(options: SessionOptions) -> bool:
    return bool(options.external_initializers or options.external_files or DATA_DIRECTORY_ENTRY in options.entries)


def _has_model_options(options: SessionOptions) -> bool:
    """Return whether `options` modify or save the model, which then has to be imported before it is loaded."""
    overrides = (
        options.sizes_by_name,
        options.sizes_by_denotation,
        options.initializers,
        options.optimized_model_filepath,
    )
    return any(overrides) or _has_external_data_options(options)


def _apply_model_options(model: str | bytes, options: SessionOptions) -> KernelGraph:
    if _has_external_data_options(options):
        proto = onnx.ModelProto.FromString(model if isinstance(model, bytes) else Path(model).read_bytes())
        source_paths = _list_source_paths(proto, model, options)
        graph = KernelGraph.from_onnx(_inline_external_data(proto, model, options))
    else:
        graph = KernelGraph.from_onnx(model)
        source_paths = list(graph.files)
    graph.inputs = [_apply_size_overrides(spec, options) for spec in graph.inputs]
    for subgraph in graph.walk():
        # One set of options may serve several models, so an initialiser that this model lacks is no error.
        for name in options.initializers.keys() & subgraph.weights:
            weight, array = subgraph.weights[name], options.initializers[name]
            _check_replacement(name, weight.dtype, weight.shape, array)
            subgraph.weights[name] = Weight.from_array(array.copy())
    if output_path := options.optimized_model_filepath:
        check_not_overwritten(source_paths, output_path)
        check_not_overwritten(source_paths, f"{output_path}.data")  # `save` writes weights over 2 GB there.
        graph.save(output_path)
    return graph


def _get_data_directory(model: str | bytes, options: SessionOptions) -> str | None:
    return options.entries.get(DATA_DIRECTORY_ENTRY, str(Path(model).parent) if isinstance(model, str) else None)


def _list_source_paths(proto: onnx.ModelProto, model: str | bytes, options: SessionOptions) -> list[Path]:
    """Return the model's file and its external data files, including those that `options` replace."""
    paths = [Path(model)] if isinstance(model, str) else []
    directories = {_get_data_directory(model, options), *(str(path.parent) for path in paths)}
    locations = set(find_external_locations(proto))
    return paths + [Path(directory, name) for directory in directories if directory is not None for name in locations]


def _apply_size_overrides(spec: TensorSpec, options: SessionOptions) -> TensorSpec:
    if not spec.shape:
        return spec
    sizes: list[int | str | None] = []
    for size, denotation in zip(spec.shape, spec.denotations, strict=True):
        fixed = {size} if isinstance(size, int) else set()
        fixed |= {n for name, n in options.sizes_by_name.items() if name == size}
        fixed |= {n for name, n in options.sizes_by_denotation.items() if name == denotation.lower()}
        if len(fixed) > 1:
            raise errors.InvalidArgument(
                f"the model and the free dimension overrides give axis {len(sizes)} of input {spec.name!r} "
                f"conflicting sizes {sorted(fixed)}"
            )
        sizes.append(fixed.pop() if fixed else size)
    return attrs.evolve(spec, shape=tuple(sizes))


def _inline_external_data(proto: onnx.ModelProto, model: str | bytes, options: SessionOptions) -> onnx.ModelProto:
    """Return `proto` with all external initialisers inlined, from `options` if supplied there, or else from files."""
    tensors = {tensor.name: tensor for tensor in proto.graph.initializer}
    for name, array in options.external_initializers.items():
        if name not in tensors:
            raise errors.InvalidArgument(f"the model has no initialiser {name!r} to replace")
        _check_replacement(name, to_numpy_dtype(tensors[name].data_type), tuple(tensors[name].dims), array)
        tensors[name].CopyFrom(onnx.numpy_helper.from_array(array, name))
    for tensor in filter(onnx.external_data_helper.uses_external_data, tensors.values()):
        extent = onnx.external_data_helper.ExternalDataInfo(tensor)
        if (content := options.external_files.get(os.path.normpath(extent.location))) is not None:
            tensor.raw_data = bytes(content[extent.offset :][: extent.length])
            tensor.data_location = onnx.TensorProto.DEFAULT
    if (directory := _get_data_directory(model, options)) is not None:
        try:
            onnx.load_external_data_for_model(proto, directory)
        except (onnx.checker.ValidationError, ValueError) as error:
            raise ModelError(f"the model's external data cannot be read: {error}") from None
    return proto


def _check_replacement(name: str, dtype: np.dtype, shape: tuple[int, ...], array: np.ndarray) -> None:
    if (array.dtype, array.shape) != (dtype, shape):
        provided = f"{array.dtype}{list(array.shape)}"
        raise errors.InvalidArgument(f"initialiser {name!r} is {dtype}{list(shape)}, but the options give {provided}")
