"""The TREMBA paper's tables and sweeps. Resumable. `bench/train.sh` trains the victims and the priors."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bench.common import (
    WORK,
    Measurement,
    create_argument_parser,
    get_photo_source,
    get_small_surrogates,
    get_surrogates,
    get_trained_surrogate,
    get_victim,
    load_rows,
    measure_attack,
    print_table,
)
from fissure.engine import evaluate
from fissure.engine.attacks.registry import ATTACKS, get_parameter_names
from fissure.engine.data.image_codec import read_image, to_pil_image
from fissure.engine.report.gallery import get_clean_image_path, select_examples
from fissure.engine.results.comparison import compute_adjusted_mean

ATTACK_VARIANTS = {
    "nes": ("nes", {}),
    "trans-nes": ("trans-nes", {}),
    "trans-nes-fgsm": ("trans-nes", {"start": "fgsm"}),
    "autozoom": ("autozoom", {}),
    "prgf": ("prgf", {}),
    "trans-prgf": ("trans-prgf", {}),
    "parsimonious": ("parsimonious", {}),
    "tremba": ("tremba", {}),
    "tremba-osp": ("tremba-osp", {}),
    "mosaic": ("mosaic", {}),
    "guided": ("guided", {}),
}
"""Maps a variant name, as used in the tables and in `--attacks`, to its attack name and parameters."""
DEFAULT_VARIANTS = [variant for variant in ATTACK_VARIANTS if variant != "tremba-osp"]
PAPER_IMAGES, PAPER_BUDGET = 1000, 50_000


@dataclass(frozen=True)
class ExperimentConfig:
    name: str
    victims: list[str]
    """Victim names, in ascending order of inference cost."""
    images: int
    budget: int
    eps: float = 0.03125
    target: int | None = None
    variants: list[str] = field(default_factory=lambda: DEFAULT_VARIANTS)
    parameters: dict[str, Any] = field(default_factory=dict)
    """Attack parameters. Each is passed only to the attacks that declare it."""
    three_surrogates: bool = False


def generate_configs() -> Iterator[tuple[str, ExperimentConfig]]:
    imagenet_victims = ["mobilenetv2", "resnet34", "densenet121"]
    untargeted_config = ExperimentConfig("untargeted", imagenet_victims, 50, 5000)
    targeted_config = ExperimentConfig("targeted", imagenet_victims, 6, 20_000, target=0)
    yield "table1", ExperimentConfig("mnist", ["fcnet", "convnet1", "convnet2"], 200, PAPER_BUDGET, eps=0.2)
    yield "table2", targeted_config
    yield (
        "table3",
        ExperimentConfig(
            "cifar10", ["cifar10_mnbab_sadv8"], 200, 5000, variants=[*DEFAULT_VARIANTS, "tremba-osp"]
        ),
    )
    yield "table5", untargeted_config
    yield "table6", replace(untargeted_config, name="untargeted 0.05", eps=0.05)
    yield "table7", replace(targeted_config, name="targeted 0.05", eps=0.05)
    sampling_variants = [
        variant
        for variant in DEFAULT_VARIANTS
        if "samples" in get_parameter_names(ATTACK_VARIANTS[variant][0])
    ]
    for sample_count in (10, 30, 40, 50):
        yield (
            "samples",
            replace(
                untargeted_config,
                name=f"b={sample_count}",
                variants=sampling_variants,
                parameters={"samples": sample_count},
            ),
        )
    for eps in (0.02, 0.04):
        yield "eps", replace(targeted_config, name=f"targeted {eps}", eps=eps)
    yield "ensemble", replace(targeted_config, name="three surrogates", three_surrogates=True)
    yield (
        "latent",
        replace(
            untargeted_config, name="side 8", variants=["autozoom", "trans-prgf"], parameters={"side": 8}
        ),
    )
    for target in (20, 40, 60, 80, 100):
        yield "classes", replace(targeted_config, name=f"class {target}", target=target)


def load_inputs(
    config: ExperimentConfig, data_directory: Path, victim_name: str, variant: str
) -> dict[str, Any]:
    """Return the model, images, surrogates and prior as keyword arguments of `evaluate`."""
    takes_surrogates = ATTACKS[ATTACK_VARIANTS[variant][0]].takes_surrogates
    if config.name in ("mnist", "cifar10"):
        options = load_rows(data_directory / f"{config.name}_test.npz", config.images)
        if config.name == "mnist":
            options["model"], source = (
                WORK / f"{victim_name}.onnx",
                ("fissure.models.mnist:convnet1", "convnet1-star"),
            )
        else:
            options |= {"model": data_directory / "onnx" / f"{victim_name}.onnx", "preprocess": "cifar10"}
            source = "fissure.models.cifar:convnet", "convnet-adv"
        return options | {"surrogates": get_trained_surrogate(*source) if takes_surrogates else ()}
    options = {**get_photo_source(data_directory), "limit": config.images}
    options["model"] = Path(victim_name) if victim_name.endswith(".onnx") else get_victim(victim_name)
    if takes_surrogates:
        options["surrogates"] = get_small_surrogates() + (
            get_surrogates()[-1:] if config.three_surrogates else []
        )
    if variant == "tremba" and config.target is not None:
        options["prior"] = WORK / f"imagenet-target{config.target}{'-three' * config.three_surrogates}.npz"
    return options


def measure_variant(
    config: ExperimentConfig, data_directory: Path, victim_name: str, variant: str, workers: int | None
) -> Measurement:
    attack_name, variant_parameters = ATTACK_VARIANTS[variant]
    parameters = variant_parameters | config.parameters | {"check_probes": False}
    return measure_attack(
        f"tremba/{config.name} {config.images} {config.budget}/{Path(victim_name).stem} {variant}",
        **load_inputs(config, data_directory, victim_name, variant),
        attack=attack_name,
        parameters={
            key: value for key, value in parameters.items() if key in get_parameter_names(attack_name)
        },
        **{key: getattr(config, key) for key in ("eps", "budget", "target")},
        pixels="float",
        workers=workers,
    )


def print_results(title: str, measurements: dict[str, Measurement]) -> None:
    # As in the paper, the best success rate is taken over the paper's attacks.
    success_rates = [
        measurement.run.summary["success_rate"]
        for variant, measurement in measurements.items()
        if variant not in ("mosaic", "guided")
    ]
    table_rows = []
    for variant, measurement in measurements.items():
        adjusted_mean = compute_adjusted_mean(
            measurement.run.summary, max([*success_rates, measurement.run.summary["success_rate"]])
        )
        table_rows.append(
            [variant, "n/a" if adjusted_mean is None else f"{adjusted_mean:,.0f}", *measurement.cells]
        )
    print_table([title, "Success-adjusted mean", "Fooled", "Cost", "Median"], table_rows)


def save_perturbation_grid(measurements: dict[str, Measurement], eps: float, path: Path) -> None:
    """Draw the paper's Figures 3 and 10: one row of amplified perturbations per attack, in table order."""
    _, height, width = shape = next(iter(measurements.values())).run.summary["settings"]["geometry"]["shape"]
    grid = Image.new("RGB", (8 * width, len(measurements) * height), "white")
    for grid_row, (run, _) in enumerate(measurements.values()):
        for column, result in enumerate(select_examples(run)):
            perturbation = read_image(run.directory, result.file, shape) - read_image(
                run.directory, get_clean_image_path(result), shape
            )
            grid.paste(to_pil_image(0.5 + perturbation / (2 * eps)), (column * width, grid_row * height))
    grid.save(path)


def measure_white_box_success(
    config: ExperimentConfig, data_directory: Path, measurement: Measurement
) -> None:
    """Attack the images on which TREMBA failed against ConvNet2 with the victim's own gradient."""
    is_held = np.array([result.status == "held" for result in measurement.run.results])
    images = {
        key: values[is_held]
        for key, values in load_rows(data_directory / "mnist_test.npz", config.images).items()
    }
    victim_gradient = get_trained_surrogate("fissure.models.mnist:convnet2", "convnet2")
    options = {"surrogates": victim_gradient, "eps": config.eps, "pixels": "float", "budget": 1, **images}
    for space, attack_name in (("the latent space", "tremba-osp"), ("pixels", "trans-nes")):
        run = evaluate(WORK / "convnet2.onnx", attack=attack_name, **options)
        print(f"White-box in {space}: {run.summary['fooled']} of {is_held.sum()}")


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("experiments", nargs="+", choices=list(dict(generate_configs())))
    parser.add_argument(
        "--paper", action="store_true", help="use all victims and the paper's image count and budget"
    )
    parser.add_argument(
        "--victims", nargs="+", help="victim names; the ImageNet tables also accept .onnx paths"
    )
    parser.add_argument("--attacks", nargs="+", choices=list(ATTACK_VARIANTS))
    parser.add_argument("--images", type=int)
    parser.add_argument("--budget", type=int)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    for config in (config for experiment, config in generate_configs() if experiment in args.experiments):
        image_count, budget = (PAPER_IMAGES, PAPER_BUDGET) if args.paper else (config.images, config.budget)
        config = replace(config, images=args.images or image_count, budget=args.budget or budget)
        for victim_name in args.victims or config.victims[: None if args.paper else 1]:
            measurements = {
                variant: measure_variant(config, args.data, victim_name, variant, args.workers)
                for variant in args.attacks or config.variants
            }
            title = f"{config.name}, {Path(victim_name).stem}"
            print_results(title, measurements)
            save_perturbation_grid(measurements, config.eps, WORK / "tremba" / f"{title}.png")
            if victim_name == "convnet2" and "tremba" in measurements:
                measure_white_box_success(config, args.data, measurements["tremba"])


if __name__ == "__main__":
    main()
