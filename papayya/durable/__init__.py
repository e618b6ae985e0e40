"""Items, their steps and their checkpoint stores. Calling this package is the same as calling `agent`."""

import sys
from types import ModuleType
from typing import Any

import lazy_loader

import papayya as _root

# The exports are listed in `__init__.pyi`. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["papayya"]


class _CallablePackage(ModuleType):
    """Offers `@papayya.durable` and `papayya.durable.papayya`, which come from the client."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _root.agent(*args, **kwargs)

    @property
    def papayya(self) -> Any:
        return _root.papayya


sys.modules[__name__].__class__ = _CallablePackage
