"""The baseline that the packer must beat, written the plain way."""

import numpy as np


def first_fit_decreasing(items, room):
    """Sorted by CPU share plus memory share, which are the first two resources."""
    free = np.zeros((0, len(room)), dtype=np.int64)
    for item in sorted(items, key=lambda item: -(item.size[0] / room[0] + item.size[1] / room[1])):
        size, left, row = np.array(item.size), item.pods, 0
        while left:
            fits = np.flatnonzero((free[row:] >= size).all(axis=1))
            row = row + int(fits[0]) if len(fits) else len(free)
            if row == len(free):
                free = np.vstack([free, room])
            count = 1 if item.avoids else min(left, int((free[row][size > 0] // size[size > 0]).min()))
            free[row] -= size * count
            left, row = left - count, row + 1
    return len(free)
