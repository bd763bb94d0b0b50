"""Text about mitigations, shared by the terminal and the HTML pages."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fissure.engine.report.formatting import format_eps, format_percent, format_title, get_metric_key
from fissure.engine.results.summary import Summary

if TYPE_CHECKING:  # `fissure --help` imports this module
    from fissure.engine.results.mitigations import Mitigation

UNSUPPORTED_OPTIONS = {
    "attack": "--attack", "parameters": "--set", "prior": "--prior", "restarts": "--restarts",
    "max_eps": "--max-eps", "min_robust_accuracy": "--min-robust-accuracy", "baseline": "--baseline",
    "baseline_model": "--baseline-model", "max_drop": "--max-drop",
}  # fmt: skip
"""The options of `evaluate` that `measure_mitigations` rejects, with their flags."""
CAVEAT = (
    "None of these is a guarantee: at best each raises the attacker's cost. A client with several "
    "accounts has several caps, and a perturbation made on another model needs no queries."
)


def format_command(summary: Summary) -> str | None:
    """Convert the command of a run to that of `fissure mitigations`."""
    if not summary["command"]:
        return None
    settings, tokens = summary["settings"], iter(shlex.split(summary["command"])[2:])
    argv = ["fissure", "mitigations"]
    for token in tokens:
        if token == "--out":
            eps = repr(settings["eps"]) if settings.get("norm") else format_eps(settings["eps"], settings)
            argv += ["--eps", eps, token, next(tokens, "").removesuffix("-again") + "-mitigations"]
        elif token == "--eps" or token in UNSUPPORTED_OPTIONS.values():
            next(tokens, None)
        else:
            argv.append(token)
    return shlex.join(argv)


def format_table(mitigations: Sequence[Mitigation]) -> list[list[str]]:
    assert mitigations[0].run
    key = get_metric_key(mitigations[0].run.summary)
    header = ["Measure", format_title(key), "Change (95% interval)", "Effect", "Clean accuracy"]
    return [header, *(_format_row(mitigation, key) for mitigation in mitigations)]


def _format_row(mitigation: Mitigation, key: str) -> list[str]:
    if not mitigation.run:
        return [mitigation.title, "", "", "does not apply" if mitigation.reason else "not started", ""]
    summary, rate, change, effect = mitigation.run.summary, "", "", ""
    if summary["verdict"] != "complete":
        effect = summary["verdict"]
    else:
        rate = format_percent(summary["robust_accuracy" if key == "robust_accuracy" else "success_rate"])
    if difference := mitigation.differences.get(key):
        value, low, high = (f"{estimate * 100:+.1f}" for estimate in difference[:3])
        change, is_safer = f"{value} ({low} to {high})", (difference.value > 0) == (key == "robust_accuracy")
        effect = ("helps" if is_safer else "harms") if difference.is_significant else "not significant"
    return [mitigation.title, rate, change, effect, format_percent(summary["clean_accuracy"])]


def list_notes(mitigations: Sequence[Mitigation]) -> list[str]:
    notes = []
    for mitigation in mitigations:
        if mitigation.reason:
            notes.append(f"{mitigation.title}: {mitigation.reason}")
        elif mitigation.run and mitigation.run.summary["doubts"]:
            notes.append(f"{mitigation.title}: {mitigation.run.summary['doubts'][0]}")
        elif mitigation.differences and mitigation.reference not in (None, mitigations[0]):
            notes.append(f"{mitigation.title} is compared with the row above it.")
    if any(not m.reason and (not m.run or m.run.summary["unfinished"]) for m in mitigations):
        notes.append("Rerun the command to resume.")
    return notes
