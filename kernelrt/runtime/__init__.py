"""Runs graphs: the life cycle that devices share, their registry, programs, streams and sessions."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported at its first use, since Program imports the compiler.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
