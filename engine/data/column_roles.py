"""Identification of the image and label columns of a Parquet file or a dataset of records."""

from collections.abc import Collection, Sequence

from fissure.engine.core.errors import InputError
from fissure.engine.data.tables import LABEL_HEADINGS, TARGET_HEADINGS, normalise_heading
from fissure.engine.data.text import format_first_items

_IMAGE_COLUMNS = ("image", "img", "pixelvalues", "x", "input", "jpg", "png")


def _find_column(columns: Collection[str], headings: Sequence[str]) -> str | None:
    return next(
        (name for heading in headings for name in columns if normalise_heading(name) == heading), None
    )


def find_image_column(columns: Collection[str], candidates: Sequence[str]) -> str:
    """`candidates` are the columns whose type can hold an image."""
    column = candidates[0] if len(candidates) == 1 else _find_column(candidates, _IMAGE_COLUMNS)
    if column is None:
        cause = (
            "several columns contain images, and none is named image"
            if candidates
            else "no column contains images"
        )
        raise InputError(f"{cause}. The columns are {format_first_items(columns, 20)}")
    return column


def find_label_column(
    columns: Collection[str], class_columns: Sequence[str], requested_column: str | None
) -> str | None:
    """`columns` excludes the images. `class_columns` are those that declare class names."""
    if requested_column is not None:
        if requested_column not in columns:
            raise InputError(
                f"--label-column is {requested_column!r}, but the other columns are "
                f"{format_first_items(columns, 20) or 'none'}"
            )
        return requested_column
    if column := _find_column(columns, (*LABEL_HEADINGS, "cls", *TARGET_HEADINGS)):
        return column
    if len(class_columns) == 1:
        return class_columns[0]
    if columns:
        raise InputError(
            f"cannot infer which of the columns {format_first_items(columns, 20)} contains the labels. "
            "Choose one with --label-column, or give --labels none"
        )
    return None
