"""Chunked stores as ordinary files, and as arrays and tables in Python.

The names in `__init__.pyi` are the whole public interface. Each is imported at its first use.
"""

import lazy_loader

__version__ = "0.7.0"

__getattr__, __dir__, _public = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _public if name != "open"]  # `import *` must not hide the built-in
