"""Type names shared by every layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = Any  # Any array that follows the array API standard.
type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]
