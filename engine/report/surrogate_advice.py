"""The recommendation of surrogates, for a run in which many images held without one."""

from fissure.engine.results.summary import Summary
from fissure.engine.textures import is_small_image

_FLAGS = "--surrogate timm:resnet18.a1_in1k --surrogate timm:efficientnet_b0.ra_in1k"
_MIN_HELD_COUNT, _MIN_HELD_FRACTION = 2, 0.1


def format_surrogate_advice(summary: Summary) -> str | None:
    """Return None unless `auto` attacked colour photos, where ImageNet surrogates are known to transfer."""
    settings, held_count = summary["settings"], summary["held"]
    channel_count, height, width = settings["geometry"]["shape"]
    if (
        summary["verdict"] != "complete"
        or held_count < max(_MIN_HELD_COUNT, _MIN_HELD_FRACTION * summary["clean_correct"])
        or not settings["eps"]
        or settings.get("max_eps")  # no attack that takes surrogates supports --eps min
        or settings.get("criterion")
        or "auto" not in settings["attack"].split(" + ")
        or any("surrogates_sha256" in parameters for parameters in settings["parameters"].values())
        or channel_count != 3
        or is_small_image((channel_count, height, width))
    ):
        return None
    hint = f"Run: {summary['command']} {_FLAGS}" if summary["command"] else f"Add: {_FLAGS}"
    return (
        f"{held_count:,} images held without a surrogate. Pretrained surrogates usually fool more within "
        f"the same budget, which tightens this figure. They need not have the model's classes. {hint}"
    )
