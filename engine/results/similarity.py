"""Similarity of the patch bases of different models: the Energy paper's predictor of transferability."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fissure.engine.basis import Basis
from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError

MAX_BASES = 64
_MIN_ENERGY = 1e-7  # components below this energy are rounding noise


@dataclass(frozen=True)
class Similarity:
    """Three-channel bases with a patch size of `side`."""

    side: int
    bases: dict[str, Basis]
    references: dict[str, Basis]

    @property
    def sources(self) -> dict[str, Basis]:
        return self.bases | self.references

    def compute_scores(self) -> dict[str, dict[str, float | None]]:
        """Return the transferability scores, keyed by source name and then by target name."""
        return {
            name: {
                target_name: compute_transferability(source, target)
                for target_name, target in self.bases.items()
            }
            for name, source in self.sources.items()
        }


def get_leading_components(basis: Basis) -> Floats:
    """Return the first third of the components as rows, excluding those with zero energy."""
    component_count = min(
        max(len(basis.patches) // 3, 1), int(np.count_nonzero(basis.energies > _MIN_ENERGY))
    )
    return basis.patches[:component_count].reshape(component_count, -1)


def compute_cosines(source: Basis, target: Basis) -> Floats:
    return np.asarray(np.abs(get_leading_components(source) @ get_leading_components(target).T))


def compute_transferability(source: Basis, target: Basis) -> float | None:
    """Return the normalised energy of `target` in the leading components of `source`.

    Random directions score 0, and the leading components of `target` 1. None if both capture equal energy.
    """
    directions = get_leading_components(source)
    captured_energy = (
        np.square(directions @ target.patches.reshape(len(target.patches), -1).T).sum(0) @ target.energies
    )
    random_energy, max_energy = (
        len(directions) / directions.shape[1],
        target.energies[: len(directions)].sum(),
    )
    return (
        float((captured_energy - random_energy) / (max_energy - random_energy))
        if max_energy - random_energy > 1e-4
        else None
    )


def create_reference_bases(patch_size: int) -> dict[str, Basis]:
    """Return the principal components of uniform noise, and of Square Attack's constant-colour patches."""
    dimension = 3 * patch_size**2
    noise = np.random.default_rng(0).uniform(-1, 1, (2 * dimension, dimension))
    colours = np.eye(3).repeat(patch_size**2, 0).repeat(patch_size**2, 1)
    return {
        "(random)": Basis.from_covariance(noise.T @ noise, 3, {}),
        "(plain squares)": Basis.from_covariance(colours, 3, {}),
    }


def compute_similarities(*sources: str | Path) -> list[Similarity]:
    """Return one `Similarity` per patch size. A source is a basis file, or the name of a shipped basis."""
    if not 1 <= len(sources) <= MAX_BASES:
        raise InputError(f"Pass from 1 to {MAX_BASES} bases, not {len(sources)}.")
    bases: Mapping[str, Basis] = {str(source): Basis.load(source).convert_channels(3) for source in sources}
    return [
        Similarity(
            patch_size,
            {name: basis for name, basis in bases.items() if basis.side == patch_size},
            create_reference_bases(patch_size),
        )
        for patch_size in sorted({basis.side for basis in bases.values()})
    ]
