"""Inline SVG charts. They contain only numbers: the HTML page supplies the series names and the CSS."""

import math
from collections.abc import Sequence
from itertools import pairwise
from xml.etree import ElementTree

import pygal
from markupsafe import Markup
from pygal.style import Style

Points = Sequence[tuple[float, float]]

_PERCENT_LABELS = [{"value": fraction, "label": f"{fraction:.0%}"} for fraction in (0, 0.25, 0.5, 0.75, 1)]
_MAX_LABELS = 8
_SVG_NAMESPACE = "{http://www.w3.org/2000/svg}"


def plot_success_by_queries(curves: Sequence[Points], budget: int) -> Markup:
    return _render_chart(
        [_create_step_points(curve) for curve in curves],
        _create_log_labels(budget),
        "Queries",
        has_markers=False,
    )


def plot_cumulative_energy(spectra: Sequence[Sequence[float]]) -> Markup:
    curves = [
        [(math.log10(rank), min(fraction, 1)) for rank, fraction in enumerate(cumulative_energies, start=1)]
        for cumulative_energies in spectra
    ]
    return _render_chart(curves, _create_log_labels(max(map(len, spectra))), "Components", has_markers=False)


def _create_log_labels(max_value: int) -> dict[float, str]:
    ticks = [10**power for power in range(10) if power < math.log10(max(max_value, 2)) * 0.88] + [
        max(max_value, 2)
    ]
    return {math.log10(tick): f"{tick:,}" for tick in ticks}


def _create_step_points(curve: Points) -> Points:
    points = [(math.log10(queries), fraction) for queries, fraction in curve]
    return [
        points[0],
        *(corner for (_, previous_y), (x, y) in pairwise(points) for corner in ((x, previous_y), (x, y))),
    ]


def plot_by_eps(labels: dict[float, str], curves: Sequence[Points]) -> Markup:
    eps_range, spaced_labels = max(labels) - min(labels), {max(labels): labels[max(labels)]}
    for eps in sorted(labels, reverse=True):
        if min(spaced_labels) - eps >= eps_range / _MAX_LABELS:
            spaced_labels[eps] = labels[eps]
    return _render_chart(curves, dict(sorted(spaced_labels.items())), "eps", has_markers=True)


def _render_chart(
    series: Sequence[Points], labels: dict[float, str], title: str, has_markers: bool
) -> Markup:
    # The font sizes affect only the margins.
    style = Style(label_font_size=20, major_label_font_size=20, title_font_size=20)
    chart = pygal.XY(
        xrange=(min(*labels, *(points[0][0] for points in series)), max(labels)), range=(0, 1), x_title=title,
        y_labels=_PERCENT_LABELS,
        x_labels=[{"value": x, "label": text} for x, text in labels.items()], truncate_label=-1,
        width=720, height=300, margin=8, margin_right=30, style=style, css=[], js=[], show_legend=False,
    )  # fmt: skip
    for series_index, points in enumerate(series):
        chart.add("", list(points), show_dots=has_markers and not series_index, dots_size=4)
    # pygal builds its tree with lxml where that is installed, so only the SVG text is a stable interface.
    root = ElementTree.fromstring(chart.render())
    for element in root.iter():
        element.tag = element.tag.removeprefix(_SVG_NAMESPACE)
    for parent in list(root.iter()):
        for child in [child for child in parent if child.tag in ("script", "style", "title", "desc")]:
            parent.remove(child)
    root.attrib = {"viewBox": root.attrib["viewBox"], "aria-hidden": "true"}
    return Markup(ElementTree.tostring(root, "unicode"))
