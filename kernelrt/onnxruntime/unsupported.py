"""The names of ONNX Runtime's features that kernelrt lacks.

Imports, annotations and `isinstance` work, and any attempt to use a feature raises NotImplemented.
"""

import enum
from typing import ClassVar, NoReturn

from kernelrt.onnxruntime import errors


class _UnsupportedFeature:
    feature: ClassVar[str]

    def __init__(self, *arguments: object, **keywords: object) -> None:
        self._raise_unsupported()

    @classmethod
    def _raise_unsupported(cls, *arguments: object, **keywords: object) -> NoReturn:
        """Raise NotImplemented."""
        raise errors.NotImplemented(f"{cls.__name__} is unavailable: kernelrt does not support {cls.feature}")


_unsupported_constructor = vars(_UnsupportedFeature)["_raise_unsupported"]


class SparseTensor(_UnsupportedFeature):
    """Unsupported. A model's sparse initialisers are read as dense ones."""

    feature = "sparse inputs or outputs"
    sparse_coo_from_numpy = sparse_csr_from_numpy = _unsupported_constructor


class LoraAdapter(_UnsupportedFeature):
    """Unsupported. An adapter's parameters can be fed as inputs."""

    feature = "LoRA adapter files"


class AdapterFormat(_UnsupportedFeature):
    """Unsupported. An adapter's parameters can be fed as inputs."""

    feature = "LoRA adapter files"
    read_adapter = _unsupported_constructor


class ModelCompiler(_UnsupportedFeature):
    """Unsupported. `kernelrt.load` with `cache_dir` stores a compiled model."""

    feature = "EP context models"


class OrtEpContextData(_UnsupportedFeature):
    """Unsupported, like ModelCompiler."""

    feature = ModelCompiler.feature


class OrtEpContextDataBuffer(_UnsupportedFeature):
    """Unsupported, like ModelCompiler."""

    feature = ModelCompiler.feature


class OrtExternalInitializerInfo(_UnsupportedFeature):
    """Unsupported, like ModelCompiler."""

    feature = ModelCompiler.feature


class ModelPackage(_UnsupportedFeature):
    """Unsupported. Load the package's ONNX file instead."""

    feature = "model packages"
    open = compute_directory_hash = _unsupported_constructor


class ModelPackageContext(_UnsupportedFeature):
    """Unsupported, like ModelPackage."""

    feature = ModelPackage.feature


class ModelPackageComponentContext(_UnsupportedFeature):
    """Unsupported, like ModelPackage."""

    feature = ModelPackage.feature


class ModelPackageOptions(_UnsupportedFeature):
    """Unsupported, like ModelPackage."""

    feature = ModelPackage.feature


class OrtSyncStream(_UnsupportedFeature):
    """Unsupported. ONNX Runtime has none for the CPU either."""

    feature = "device streams in this interface"


class OrtSparseFormat(enum.IntEnum):
    """The storage formats of SparseTensor."""

    ORT_SPARSE_UNDEFINED = 0
    ORT_SPARSE_COO = 1
    ORT_SPARSE_CSRC = 2
    ORT_SPARSE_BLOCK_SPARSE = 4


class OrtCompileApiFlags(enum.IntFlag):
    """The flags of ModelCompiler."""

    NONE = 0
    ERROR_IF_NO_NODES_COMPILED = 1
    ERROR_IF_OUTPUT_FILE_EXISTS = 2


class ModelPackageWriteMode(enum.IntEnum):
    """The write modes of ModelPackage."""

    PRESERVE = 0
    DENSE = 1


def register_execution_provider_library(name: str, path: str, /) -> NoReturn:
    """Raise NotImplemented, since the library at `path` is written against ONNX Runtime's C interface."""
    raise errors.NotImplemented(f"kernelrt cannot load the execution provider library {path!r}")


def unregister_execution_provider_library(name: str, /) -> NoReturn:
    """Raise Fail, since no library can have been registered as `name`."""
    raise errors.Fail(f"no execution provider library is registered as {name!r}")
