"""ONNX Runtime's exceptions. Each is a subclass of the corresponding kernelrt error."""

from kernelrt.errors import DeviceError, Error, InputError, ModelError, UnsupportedError


class Fail(Error):
    """A failure that has no more specific class, such as a terminated run."""


class InvalidArgument(InputError):
    """A feed or an output name does not match the model."""


class NoSuchFile(ModelError):
    """The model's file does not exist."""


class InvalidProtobuf(ModelError):
    """The model cannot be parsed."""


class InvalidGraph(ModelError):
    """The model's graph is malformed or inconsistent."""


class NotImplemented(UnsupportedError):
    """The model or an option needs something that kernelrt lacks."""


class RuntimeException(DeviceError):
    """The device failed, for example by running out of memory."""


class ModelLoadCanceled(Error):
    """The options' load cancellation flag is set."""


class EPFail(Error):
    """Never raised, since there is no provider to fall back from."""


class EngineError(Error):
    """Defined so that programs can import it. kernelrt never raises it."""


class NoModel(Error):
    """Defined so that programs can import it. kernelrt never raises it."""


class ModelLoaded(Error):
    """Defined so that programs can import it. kernelrt never raises it."""


class ModelRequiresCompilation(Error):
    """Defined so that programs can import it. kernelrt never raises it."""


class NotFound(Error):
    """Defined so that programs can import it. kernelrt never raises it."""


class DeviceReset(Error):
    """Defined so that programs can import it. kernelrt never raises it."""


_ORT_ERROR_CLASSES: dict[type[Error], type[Error]] = {
    InputError: InvalidArgument,
    UnsupportedError: NotImplemented,
    ModelError: InvalidGraph,
    DeviceError: RuntimeException,
}


def translate_error(error: Error) -> Error:
    """Return `error` as the exception class that ONNX Runtime would raise, with kernelrt's message."""
    if type(error).__module__ == __name__:
        return error
    return next((ort_class for base, ort_class in _ORT_ERROR_CLASSES.items() if isinstance(error, base)), Fail)(
        str(error)
    )
