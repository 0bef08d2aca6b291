"""Allocation within a program's one block of memory, and the removal of needless copies."""

import collections
import contextlib
import dataclasses
import math
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from hotlap.compute.native.ir import ITEMSIZES, KEY, Unsupported
from hotlap.compute.native.tensors import BLOCK, Allocation, Shape, Site, View

ALIGNMENT = 64


class Memory:
    """Hands out places in the block. `constants` are to be written there before the first call."""

    def __init__(self) -> None:
        self.size = 0
        self.constants: list[tuple[View, np.ndarray]] = []
        self.clock = 0
        """The number of kernels emitted so far."""
        self._entered, self._used = 0, set[Site]()
        self._free: dict[int, list[int]] = collections.defaultdict(list)

    def allocate(
        self,
        shape: Shape,
        dtype: Any,
        order: Sequence[int] | None = None,
        lasting: bool = False,
        unused: bool = False,
    ) -> View:
        """Allocate a row-major array, or one with its axes in this `order`, outermost first.

        The bytes of a `lasting` array are never reused. An `unused` one gets bytes that no earlier
        array has had.
        """
        if str(dtype) not in ITEMSIZES or (lasting and str(dtype) == KEY):
            raise Unsupported(f"arrays of {dtype}")
        strides, size = [0] * len(shape), ITEMSIZES[str(dtype)]
        for axis in reversed(order or range(len(shape))):
            strides[axis], size = size * (shape[axis] > 1), size * shape[axis]
        free = self._free[room := math.ceil(size / ALIGNMENT) * ALIGNMENT]
        if lasting or unused or not free:
            site = Site(self.size, size, movable=not lasting)
            self.size += room
        else:
            site = Site(free.pop(), size, last=self.clock)
        allocation = Allocation(site)
        if not lasting:
            weakref.finalize(allocation, free.append, site.start)
        return View(allocation, BLOCK, 0, tuple(shape), tuple(strides), str(dtype))

    def constant(self, value: Any, dtype: Any) -> View:
        view = self.allocate(np.shape(value), dtype, lasting=True)
        self.constants.append((view, np.asarray(value, dtype)))
        return view

    def use(self, sites: Collection[Site]) -> None:
        """Record that the next kernel reads or writes these sites."""
        self.clock += 1
        self._used.update(sites)
        for site in sites:
            site.note(self.clock, self.clock)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """For a loop's body or a branch. The sites that it uses stay live until its end."""
        outer = self._entered, self._used
        self._entered, self._used = self.clock, set()
        yield
        inner, (self._entered, self._used) = self._used, outer
        self.use(inner)

    def could_begin_in(self, place: View, x: View) -> bool:
        """Whether the kernels that made `x` could have written it straight to `place`.

        The old contents of `place` must not have been read since, except elementwise to make `x`.
        """
        made, there = x.allocation.site, place.allocation.site
        is_whole = x == dataclasses.replace(
            place, allocation=x.allocation, address=BLOCK, offset=0
        ) and x.is_all_of(made)
        if not (is_whole and made.movable and place.address == BLOCK):
            return False
        in_step = made.made_from.get(there) == place.offset
        return self._entered < made.first and there.last < made.first + in_step

    def move(self, place: View, x: View) -> None:
        """Relocate `x` to `place`, so that the kernels already emitted write it there."""
        made, there = x.allocation.site, place.allocation.site
        x.allocation.inside = place.allocation
        made.inside, made.start, made.movable = there, place.offset, False
        if made.first < there.first:
            there.made_from = {}
        there.note(made.first, made.last)
