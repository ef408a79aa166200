"""Arrays, their chunk grids and views. Other packages take the main types from here."""

from fsmount.store.arrays.array import Array, Cost, Origin, Patch
from fsmount.store.arrays.chunked import ChunkIndex
from fsmount.store.arrays.description import Axis, Channel, Compass, Description, Role
from fsmount.store.arrays.selection import Box, Indices, Selection, everything, shape_of
from fsmount.store.arrays.stored import NodeArray, StoredArray
