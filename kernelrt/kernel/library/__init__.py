"""The kernels. Importing this package imports every module in it, which registers its kernels and layout rules."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
