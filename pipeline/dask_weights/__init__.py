"""Put exactly each rank's slices of a model on its device, as a Dask graph."""

import sys
from types import ModuleType

import lazy_loader

# At once, as importing the module of that name would otherwise hide the function.
from dask_weights.convert import convert as convert
from dask_weights.interpreter import guard_frame_sampling as _guard_frame_sampling

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# For that clash lazy_loader swaps in a module subclass, which cloudpickle cannot send to a worker.
sys.modules[__name__].__class__ = ModuleType
_guard_frame_sampling()
