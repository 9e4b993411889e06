"""The base class of devices, their registry, and the selection of a device."""
