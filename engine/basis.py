"""Energy Attack's prior: the principal components of adversarial patches, and their energies."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fissure.engine.core.arrays import Floats
from fissure.engine.core.prior_files import get_shipped_prior_path, open_prior, write_prior

SHIPPED_BASIS_NAMES = ("robust", "non-robust")
MAX_PATCH_SIDE = 64
_MAX_BYTES = 4 * (3 * MAX_PATCH_SIDE**2) ** 2 + 2**20


@dataclass(frozen=True)
class Basis:
    patches: Floats
    """Unit vectors as [component, channel, row, column], in descending order of energy."""
    energies: Floats
    """Each component's fraction of the total energy."""
    provenance: dict[str, Any]

    @classmethod
    def from_covariance(
        cls, covariance: NDArray[np.float64], channel_count: int, provenance: dict[str, Any]
    ) -> Basis:
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        energies, components = eigenvalues[::-1].clip(0), eigenvectors.T[::-1]
        # An eigenvector's sign is arbitrary, and would otherwise depend on the LAPACK build.
        components = components * np.where(components[:, :1] < 0, -1, 1)
        patch_side = round((len(energies) / channel_count) ** 0.5)
        patches = components.reshape(-1, channel_count, patch_side, patch_side)
        return cls(patches.astype(np.float32), (energies / energies.sum()).astype(np.float32), provenance)

    @property
    def side(self) -> int:
        return int(self.patches.shape[-1])

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.patches.tobytes() + self.energies.tobytes()).hexdigest()

    def convert_channels(self, channel_count: int) -> Basis:
        """Replicate a greyscale basis across channels, or compute a colour basis's luminance PCA."""
        if self.patches.shape[1] == channel_count:
            return self
        grey_patches = self.patches.mean(axis=1, keepdims=True, dtype=np.float64)
        if channel_count > 1:
            repeated_patches = grey_patches.repeat(channel_count, axis=1) / np.sqrt(channel_count)
            return Basis(repeated_patches.astype(np.float32), self.energies, self.provenance)
        flat_patches = grey_patches.reshape(len(grey_patches), -1)
        return Basis.from_covariance(flat_patches.T * self.energies @ flat_patches, 1, self.provenance)

    def save(self, path: Path) -> None:
        header = {"kind": "basis", "provenance": self.provenance}
        write_prior(path, header, patches=self.patches, energies=self.energies)

    @classmethod
    def load(cls, source: str | Path) -> Basis:
        """Load a file written by `fissure prepare basis`, or a shipped basis by name."""
        path = get_shipped_prior_path(f"basis-{source}") if source in SHIPPED_BASIS_NAMES else Path(source)
        error_prefix = f"Cannot read the basis {source}"
        hint = f"Give a file from `fissure prepare basis`, or one of: {', '.join(SHIPPED_BASIS_NAMES)}."
        with open_prior(path, ["basis"], _MAX_BYTES, error_prefix, hint) as (header, arrays):
            patches, energies = (arrays[name].astype(np.float32) for name in ("patches", "energies"))
            if patches.ndim != 4 or patches.shape[2] != patches.shape[3] or not patches.size:
                raise ValueError(f"its patches are not square images (shape {patches.shape})")
            if not (np.isfinite(patches).all() and np.isfinite(energies).all()):
                raise ValueError("its patches or energies contain values that are not finite")
            if energies.shape != patches.shape[:1] or not energies.min() >= 0 < energies.sum():
                raise ValueError("its energies must be one non-negative value per patch, with a positive sum")
            return cls(patches, energies, header["provenance"])
