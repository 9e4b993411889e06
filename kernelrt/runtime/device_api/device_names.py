"""The default device, and the aliases of device kinds."""

DEFAULT_DEVICE = "cpu"
ALIASES = {"auto": DEFAULT_DEVICE, "ipu": "ipu-gc200", "npu": "npu-910"}


def get_short_name(kind: str, device_id: int) -> str:
    """Return the shortest usual name of a device: its alias if it has one, and without an index of 0."""
    kind = next((alias for alias, target in ALIASES.items() if target == kind != DEFAULT_DEVICE), kind)
    return f"{kind}:{device_id}" if device_id else kind
