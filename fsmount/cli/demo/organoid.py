"""A simulated confocal stack of an organoid: a hollow ball of cells with three buds."""

from dataclasses import dataclass

import numpy as np

SHAPE = (96, 256, 256)
VOXEL_MICRONS = (1.0, 0.5, 0.5)

# Centre (z, y, x) and radius of each hollow ball. All lengths are in microns.
# The first slice, which is the one that a viewer opens on, cuts through them all.
_BALLS = (((24, 66, 62), 34), ((10, 32, 94), 18), ((12, 96, 96), 17), ((8, 40, 30), 15))
_CELL_SPACING = 7.5
_CELL_REACH = 7.0
_NUCLEUS_RADIUS = 2.7
_MEMBRANE_WIDTH = 0.6
_DARK_LEVEL = 100


@dataclass(frozen=True)
class Organoid:
    image: np.ndarray
    """Nuclei and membranes: c, z, y, x."""
    labels: np.ndarray
    """Each voxel's cell, counted from 1."""


def simulate() -> Organoid:
    random = np.random.default_rng(0)
    centres = _cell_centres(random)
    labels, nearest, second = _territories(centres)
    near = labels > 0
    cell, nearest, second = labels[near] - 1, nearest[near], second[near]
    brightness = random.uniform(0.5, 1, (2, len(centres)))
    to_membrane = np.minimum((second - nearest) / 2, _CELL_REACH - nearest)
    is_inside = nearest <= _CELL_REACH
    photons = np.full((2, *SHAPE), 4, np.float32)
    photons[0, near] += 260 * brightness[0, cell] / (1 + (nearest / _NUCLEUS_RADIUS) ** 10)
    membrane = np.exp(-((to_membrane / _MEMBRANE_WIDTH) ** 2))
    photons[1, near] += 10 * is_inside + 200 * brightness[1, cell] * membrane
    photons += np.sqrt(photons) * random.standard_normal(photons.shape, np.float32)
    labels[near] *= is_inside
    return Organoid((_DARK_LEVEL + 10 * photons.clip(0)).astype(np.uint16), labels)


def _cell_centres(random: np.random.Generator) -> np.ndarray:
    """Points on the outside of the balls, none too near another."""
    centres = np.empty((0, 3))
    for middle, radius in _BALLS:
        directions = random.standard_normal((3 * radius**2, 3))
        points = middle + radius * directions / np.linalg.norm(directions, axis=1, keepdims=True)
        for other, other_radius in _BALLS:
            points = points[np.linalg.norm(points - other, axis=1) > other_radius - 0.01]
        for point in points:
            if (((centres - point) ** 2).sum(axis=1) > _CELL_SPACING**2).all():
                centres = np.vstack([centres, point])
    return centres


def _territories(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For voxels near a cell: its number, and the distances to it and to the next nearest."""
    labels = np.zeros(SHAPE, np.uint32)
    nearest, second = np.full((2, *SHAPE), np.inf, np.float32)
    reach = _CELL_REACH + 3 * _MEMBRANE_WIDTH
    for number, centre in enumerate(centres, 1):
        starts = np.maximum((centre - reach) // VOXEL_MICRONS, 0).astype(int)
        stops = np.clip((centre + reach) // VOXEL_MICRONS + 1, 0, SHAPE).astype(int)
        box = tuple(map(slice, starts, stops))
        offsets = zip(np.ogrid[box], VOXEL_MICRONS, centre, strict=True)
        distance = np.sqrt(sum((index * size - middle) ** 2 for index, size, middle in offsets))
        labels[box][distance < nearest[box]] = number
        second[box] = np.minimum(second[box], np.maximum(distance, nearest[box]))
        nearest[box] = np.minimum(nearest[box], distance)
    return labels, nearest, second
