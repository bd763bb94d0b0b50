"""Type aliases for the arrays in module interfaces."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float32]
type Integers = NDArray[np.int64]
type Shape = tuple[int, int, int]
"""Channels, height and width of one image."""
type Array = Any
"""An array in the memory of a device."""
