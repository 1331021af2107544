"""These records say what a page is, and where in the pages each part's arrays lie. They need no device.

A page is one block of every array that is kept for all positions. The first of these is the *main* array. Other stores
have no memory of their own: they overlay the main array, in several pages of the same pool. So memory goes to long
contexts, to windows or to states as the traffic needs.
"""

from dataclasses import dataclass, replace

from ..api import Geometry
from .memory import ArraySpec, DType, Need

MAIN = 0  # This is the main array's index in `Paging.arrays`.


@dataclass(frozen=True, slots=True, kw_only=True)
class Place:
    """Says where one array of a `Need` lies. Its part sees a tensor of the shape [slab, page, *shape]."""

    array: int  # This is an index into `Paging.arrays`.
    slabs: range | None = None  # The part has these slabs to itself. With None it shares them all with other parts.
    shape: tuple[int, ...]  # One slab of one page is read in this shape. A -1 stands for as many as fit.
    dtype: DType
    first: int = 0  # Among the parts that share the slabs, its heads or rows are numbered from this one on.


@dataclass(frozen=True, slots=True, kw_only=True)
class Paging:
    geometry: Geometry
    arrays: tuple[ArraySpec, ...]  # A page holds one block of each.
    needs: tuple[Need | None, ...]  # These are as `ModelSpec.needs` gave them.
    places: dict[Need, tuple[Place, ...]]


class PagePlanner:
    """Collects a page's arrays, and the places that each kind of store gives to its needs."""

    def __init__(self, main: ArraySpec, block_size: int) -> None:
        self.block_size = block_size
        self.arrays = [main]
        self.places: dict[Need, tuple[Place, ...]] = {}

    @property
    def main(self) -> ArraySpec:
        return self.arrays[MAIN]

    def stack(self, array: ArraySpec) -> Place:
        """Adds an array to every page. Arrays that are alike become one, slab after slab."""
        own_slabs, heads, dim = array.shape
        slabless = without_slabs(array)
        alike = [without_slabs(stacked) for stacked in self.arrays]
        index = alike.index(slabless) if slabless in alike else self.find_or_add(slabless)
        slabs = range(self.arrays[index].shape[0], self.arrays[index].shape[0] + own_slabs)
        self.arrays[index] = replace(array, shape=(slabs.stop, heads, dim))
        return Place(array=index, slabs=slabs, shape=(heads, self.block_size, dim), dtype=array.dtype)

    def find_or_add(self, array: ArraySpec) -> int:
        """Returns the index of an array to overlay, which is added if pages have none like it."""
        if array not in self.arrays:
            self.arrays.append(array)
        return self.arrays.index(array)


def without_slabs(array: ArraySpec) -> ArraySpec:
    return replace(array, shape=(0, *array.shape[1:]))
