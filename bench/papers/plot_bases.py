"""Plot the shipped bases, and print their cumulative energies."""

import argparse

import matplotlib.pyplot as plt
import numpy as np

from fissure.engine.basis import SHIPPED_BASIS_NAMES, Basis

COLUMN_COUNT = 15
COMPONENT_COUNTS = (1, 4, 8, 14, 54)


def render_patch_grid(basis: Basis) -> np.ndarray:
    """Arrange the patches in row-major order, each at full contrast, with white borders."""
    patches = basis.patches.transpose(0, 2, 3, 1)
    patches = 0.5 + 0.5 * patches / np.abs(patches).max(axis=(1, 2, 3), keepdims=True)
    padded = np.pad(patches, ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=1)
    return np.vstack([np.hstack(row) for row in np.split(padded, len(padded) // COLUMN_COUNT)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", default="docs/bases.png", help="the .png file to write")
    output_path = parser.parse_args().out
    figure, axes = plt.subplot_mosaic(
        [[name, "energy"] for name in SHIPPED_BASIS_NAMES],
        figsize=(10, 4.6),
        width_ratios=(3, 2),
        layout="constrained",
    )
    for name in SHIPPED_BASIS_NAMES:
        basis = Basis.load(name)
        cumulative_energy = basis.energies.cumsum()
        axes[name].imshow(render_patch_grid(basis), interpolation="nearest")
        axes[name].set_title(name)
        axes[name].set_axis_off()
        axes["energy"].plot(np.arange(len(cumulative_energy)) + 1, cumulative_energy, label=name)
        print(
            name,
            ", ".join(
                f"{cumulative_energy[component_count - 1]:.2f} after {component_count}"
                for component_count in COMPONENT_COUNTS
            ),
        )
    axes["energy"].set(xlabel="components", ylabel="cumulative energy", ylim=(0, 1))
    axes["energy"].legend()
    figure.savefig(output_path, dpi=90)


if __name__ == "__main__":
    main()
