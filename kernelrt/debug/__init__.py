"""Tools that inspect, check, compare and profile a model. Each CLI command wraps one of these functions."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported at its first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
