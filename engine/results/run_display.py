"""The text and HTML representations of a `Run`, for a REPL or a notebook."""

import base64
from collections.abc import Iterable
from html import escape

from fissure.engine.core.arrays import Floats
from fissure.engine.data import image_codec
from fissure.engine.results.summary import Summary

MAX_EXAMPLE_COUNT = 6
_THUMBNAIL_SIDE = 128


def _format_fields(summary: Summary) -> dict[str, str]:
    settings, gate = summary["settings"], summary["gate"]
    eps, robust_accuracy = settings["eps"], summary["robust_accuracy"]
    is_whole_levels = abs(eps * 255 - round(eps * 255)) < 1e-4 and not settings.get("norm")
    fields = {
        "model": summary["model"],
        "verdict": summary["verdict"],
        "eps": f"{eps * 255:.0f}/255" if is_whole_levels else f"{eps:.4g}",
        **({"norm": norm} if (norm := settings.get("norm")) else {}),
        "budget": str(summary["total_budget"]),
        "images": str(summary["images"]),
        "fooled": f"{summary['fooled']} of {summary['clean_correct']}",
    }
    # The rate of an unfinished or inconclusive run is not a bound.
    if robust_accuracy is not None and summary["verdict"] == "complete":
        fields["robust_accuracy"] = f"at most {robust_accuracy:.1%}"
    if gate:
        fields["gate"] = "passed" if gate["passed"] else "not passed"
    if baseline := summary.get("baseline"):
        fields["baseline"] = baseline["outcome"]
    return fields


def format_repr(summary: Summary) -> str:
    return f"<Run {', '.join(f'{name}: {value}' for name, value in _format_fields(summary).items())}>"


def render_html(summary: Summary, examples: Iterable[tuple[Floats, str]]) -> str:
    """`examples` are adversarial images with their captions."""
    fields = _format_fields(summary)
    if "robust_accuracy" in fields and (interval := summary["robust_accuracy_interval"]):
        fields["robust_accuracy"] += f" (95% interval {interval[0]:.1%} to {interval[1]:.1%})"
    rows = (f"<tr><th>{name}</th><td>{escape(value)}</td></tr>" for name, value in fields.items())
    doubts = (f"<p><b>{escape(cause)}</b></p>" for cause in summary["doubts"])
    figures = (_render_figure(image, caption) for image, caption in examples)
    return f"<div><table>{''.join(rows)}</table>{''.join(doubts)}{''.join(figures)}</div>"


def _render_figure(image: Floats, caption: str) -> str:
    thumbnail = image_codec.to_pil_image(image)
    thumbnail.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    content = base64.b64encode(image_codec.encode_png(thumbnail)).decode()
    return (
        f'<figure style="display:inline-block;vertical-align:top;margin:4px;width:{_THUMBNAIL_SIDE}px">'
        f'<img src="data:image/png;base64,{content}" width="{_THUMBNAIL_SIDE}" alt="An adversarial image">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )
