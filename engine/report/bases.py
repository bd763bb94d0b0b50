"""Rendering of patch bases as images, charts and tables."""

import numpy as np
from markupsafe import Markup
from PIL import Image

from fissure.engine.basis import Basis
from fissure.engine.report import charts
from fissure.engine.report.gallery import encode_data_url
from fissure.engine.results.similarity import Similarity, compute_cosines

_ROW_COUNT, _COLUMN_COUNT = 3, 25
_MAX_HEAT_MAP_SIDE = 100


def render_patches(basis: Basis) -> str:
    """Return a data URL of the leading components in a grid, each normalised to full contrast."""
    patches, stride = basis.patches[: _ROW_COUNT * _COLUMN_COUNT], basis.side + 1
    grid = np.ones((3, -(-len(patches) // _COLUMN_COUNT) * stride, _COLUMN_COUNT * stride), np.float32)
    for patch_index, patch in enumerate(patches):
        top, left = (stride * grid_index for grid_index in divmod(patch_index, _COLUMN_COUNT))
        grid[:, top : top + basis.side, left : left + basis.side] = 0.5 + patch / (
            2 * np.abs(patch).max() + 1e-9
        )
    return encode_data_url(grid, max_side=grid.shape[2])


def render_heat_map(source: Basis, target: Basis) -> str:
    """Return a data URL of the cosines, with 1 as black. Max pooling preserves a one-pixel diagonal."""
    cosines = compute_cosines(source, target)
    for axis in (0, 1):
        bin_starts = np.arange(0, cosines.shape[axis], -(-cosines.shape[axis] // _MAX_HEAT_MAP_SIDE))
        cosines = np.maximum.reduceat(cosines, bin_starts, axis)
    return encode_data_url(1 - cosines[None], Image.Resampling.NEAREST)


def plot_spectra(similarity: Similarity) -> Markup:
    return charts.plot_cumulative_energy(
        [np.cumsum(basis.energies).tolist() for basis in similarity.bases.values()]
    )


def format_score_table(similarity: Similarity) -> list[list[str]]:
    rows = [
        [name, *("n/a" if score is None else f"{score:.2f}" for score in scores.values())]
        for name, scores in similarity.compute_scores().items()
    ]
    return [[f"{similarity.side} px: from, to", *similarity.bases], *rows]
