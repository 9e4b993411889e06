"""The exceptions that kernelrt raises."""


class Error(Exception):
    """The base class of all kernelrt errors."""


class ModelError(Error):
    """The model cannot be read, or is inconsistent."""


class UnsupportedError(Error):
    """The model may be valid, but needs something that kernelrt or the device lacks."""


class InputError(Error):
    """A feed or an argument is invalid for the model."""


class DeviceError(Error):
    """A device is absent, has failed, or was used out of order."""


class OutOfMemoryError(DeviceError):
    """A device has too little free memory for an allocation."""


class RaceError(DeviceError):
    """Two streams access one buffer without synchronisation between them."""


class NodeError(Exception):
    """An internal error whose message continues "node 'N' ...". Whatever runs or lowers the node raises an Error."""
