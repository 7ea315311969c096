"""The Lloyd-Max codebook for one coordinate of a random unit vector (the paper's Lemma 1 and Eq. 4)."""

from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, special

Array = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Codebook:
    """The 2^bits levels in rising order, how often each is chosen, and the squared error they leave."""

    centroids: Array
    probabilities: Array
    distortion: float  # This is D_mse, the expected squared error of a whole unit vector.

    @property
    def edges(self) -> Array:
        """The 2^bits - 1 boundaries between cells."""
        return _midpoints(self.centroids)


def density(x: ArrayLike, dim: int) -> Array:
    """Lemma 1: the density at x of one coordinate of a uniform point on the unit sphere in R^dim."""
    x = np.asarray(x, dtype=np.float64)
    outside = np.abs(x) >= 1
    squares = np.where(outside, 0, x) ** 2
    height = np.exp(special.xlog1py((dim - 3) / 2, -squares))  # This is (1 - x²)^((dim - 3) / 2).
    return np.where(outside, 0.0, height / special.beta(0.5, (dim - 1) / 2))


def _midpoints(levels: Array) -> Array:
    return (levels[1:] + levels[:-1]) / 2


def _cells(levels: Array, dim: int) -> tuple[Array, Array]:
    """The mass and the mean of each positive level's cell. Both integrals have closed forms."""
    edges = np.concatenate(([0.0], _midpoints(levels), [1.0]))
    # The square of a coordinate has the law Beta(1/2, (dim - 1) / 2), and betaincc is its upper tail.
    mass = -np.diff(special.betaincc(0.5, (dim - 1) / 2, edges**2)) / 2
    moment = -np.diff(density(edges, dim) * (1 - edges**2)) / (dim - 1)
    return mass, moment / mass


def _newton_step(levels: Array, dim: int) -> Array:
    """One step toward `levels = cell means`.

    Lloyd's iteration solves the same equation, but needs about 4^bits steps. A cell's mean moves only
    with its own two edges, so the Jacobian is tridiagonal, and Newton's method needs about five.
    """
    mass, means = _cells(levels, dim)
    edges = _midpoints(levels)
    # These are the derivatives of a cell's mean, through its upper edge and through its lower edge, in either
    # of the two levels beside that edge. An edge is a midpoint, so it moves half as far as the level.
    by_upper = density(edges, dim) / 2 * (edges - means[:-1]) / mass[:-1]
    by_lower = density(edges, dim) / 2 * (means[1:] - edges) / mass[1:]
    bands = np.zeros((3, len(levels)))  # Its rows are the three diagonals of the Jacobian of levels - means.
    bands[0, 1:], bands[2, :-1] = -by_upper, -by_lower
    bands[1] = 1 - np.append(by_upper, 0) - np.append(0, by_lower)
    return linalg.solve_banded((1, 1), bands, means - levels)


def companded_levels(dim: int, count: int) -> Array:
    """Where Panter and Dite put an even `count` of levels: at the quantiles of density^(1/3), a Beta law."""
    half = np.sqrt(special.betaincinv(0.5, (dim + 3) / 6, np.arange(1, count, 2) / count))
    return np.append(-half[::-1], half)


def check_size(dim: int, bits: int) -> None:
    """Refuse a dimension or a bit width for which there is no codebook."""
    if not isinstance(dim, Integral) or dim < 2:
        raise ValueError(f"dim must be a whole number of at least 2, not {dim!r}")
    if not isinstance(bits, Integral) or not 1 <= bits <= 8:
        raise ValueError(f"bits must be a whole number from 1 to 8, not {bits!r}")


@lru_cache(maxsize=256, typed=True)
def lloyd_max(dim: int, bits: int) -> Codebook:
    """The codebook of least squared error for `density(x, dim)`."""
    check_size(dim, bits)
    levels = companded_levels(dim, 2**bits)[2 ** (bits - 1) :]  # The density is even, so one half will do.
    for _ in range(50):
        step = _newton_step(levels, dim)
        levels = levels + step
        if np.abs(step).max() < 1e-9 * levels[-1]:
            break
    else:
        raise ArithmeticError(f"Lloyd-Max did not converge for dim={dim}, bits={bits}")
    mass, _ = _cells(levels, dim)
    centroids, probabilities = np.append(-levels[::-1], levels), np.append(mass[::-1], mass)
    centroids.flags.writeable = probabilities.flags.writeable = False  # Every caller shares them.
    # Each level is its cell's mean, so the error is the vector's energy, 1, less that of its levels.
    return Codebook(centroids, probabilities, float(1 - dim * probabilities @ centroids**2))
