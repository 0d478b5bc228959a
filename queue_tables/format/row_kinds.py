"""Row kinds: the text that users see, and the number that Paimon stores."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

KIND_COLUMN = "_kind"
KINDS = ("+I", "-U", "+U", "-D")  # by number; the odd ones take a row back
INSERT, UPDATE_BEFORE, UPDATE_AFTER, DELETE = range(4)
DEFAULT_KIND = "+I"

_LETTERS = np.frombuffer("".join(KINDS).encode(), np.uint16)


def kind_texts(numbers: NDArray[Any]) -> pa.Array:
    offsets = np.arange(0, 2 * len(numbers) + 1, 2, dtype=np.int32)
    return pa.Array.from_buffers(
        pa.string(), len(numbers), [None, pa.py_buffer(offsets), pa.py_buffer(_LETTERS[numbers])]
    )
