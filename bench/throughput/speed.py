"""Queries per second of fissure, onnxruntime and peers, in interleaved rounds. Needs `make peers`."""

import functools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.common import WORK, create_argument_parser, get_victim, print_table
from fissure.engine import evaluate
from fissure.engine.api.benchmark import measure_bare_rate, measure_engine_rate
from fissure.engine.api.demo import MODEL as LENET
from fissure.engine.data.images import open_images
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.device.cpu import count_cores
from fissure.engine.preflight.checks import run_preflight

MIN_EPS = 1 / 255
TYPICAL_EPS = {"lenet": 0.3, "resnet18": 8 / 255}
SHAPES = {"lenet": (1, 28, 28), "resnet18": (3, 224, 224)}
DEFAULT_PEER_BATCH_SIZE = 250  # AutoAttack's default. torchattacks does not split its input.
# Each implementation is also timed at the fastest of these batch sizes.
BARE_BATCH_SIZES = {
    "cpu": {"lenet": (32, 128), "resnet18": (1, 4)},
    "cuda": {"lenet": (1024, 4096), "resnet18": (64, 128)},
}
PEER_BATCH_SIZES = {
    "cpu": {"lenet": (250, 1000), "resnet18": (4, 16)},
    "cuda": {"lenet": (1000, 5000), "resnet18": (64, 150)},
}


def measure_bare_cpu_rate(model: Path, images: np.ndarray, seconds: float) -> float:
    """Time the unmodified model, with one single-threaded session per core."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [
        ort.InferenceSession(model, options, providers=["CPUExecutionProvider"]) for _ in range(count_cores())
    ]

    def measure_session_rate(session: ort.InferenceSession) -> float:
        session.run(None, {"pixels": images})
        start_time, call_count = time.perf_counter(), 0
        while time.perf_counter() - start_time < seconds:
            session.run(None, {"pixels": images})
            call_count += 1
        return call_count * len(images) / (time.perf_counter() - start_time)

    with ThreadPoolExecutor(len(sessions)) as executor:
        return sum(executor.map(measure_session_rate, sessions))


def measure_attack_rate(
    model: Path, data: Path, attack: str, eps: float, device: str, seconds: float
) -> float:
    """Use a run directory, so that decoding, the clean pass, verification and saving are all timed."""
    with tempfile.TemporaryDirectory() as output_directory:
        run_attack = functools.partial(
            evaluate, model, data, out=output_directory, attack=attack, eps=eps, device=device
        )
        return measure_engine_rate(lambda progress: run_attack(progress=progress), seconds)


def request_peer_rate(process: subprocess.Popen[str], request: str) -> float:
    assert process.stdin and process.stdout
    print(request, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def benchmark_model(
    name: str, data_directory: Path, device: str, peer_python: Path, seconds: float, round_count: int
) -> None:
    model = LENET if name == "lenet" else get_victim("resnet18")
    source = data_directory / ("mnist_test.npz" if name == "lenet" else "nips17/report")
    dataset = open_images(source)
    images = np.stack(
        [
            dataset.load(index, ResizeConfig(SHAPES[name], crop_fraction=0.875))
            for index in range(len(dataset))
        ]
    )
    np.save(WORK / "peer-images.npy", images)

    benchmarks: dict[tuple[str, int], Callable[[], float]] = {}
    for batch_size in BARE_BATCH_SIZES[device][name]:
        if device == "cpu":
            benchmarks["bare onnxruntime", batch_size] = functools.partial(
                measure_bare_cpu_rate, model, images[:batch_size], seconds
            )
        else:
            victim = run_preflight(model, device=device).victim
            benchmarks["bare onnxruntime", batch_size] = functools.partial(
                measure_bare_rate, victim, batch_size, 1, seconds
            )
    for attack, eps in (("energy", MIN_EPS), ("square", MIN_EPS), ("energy", TYPICAL_EPS[name])):
        benchmarks[f"fissure {attack}, eps {eps:.3g}", 0] = functools.partial(
            measure_attack_rate, model, source, attack, eps, device, seconds
        )

    variants = {
        "as shipped": ("default", (min(len(images), DEFAULT_PEER_BATCH_SIZE),)),
        "best batch": ("default", PEER_BATCH_SIZES[device][name]),
        "channels_last": ("channels_last", PEER_BATCH_SIZES[device][name]),
    }
    command = [
        peer_python,
        Path(__file__).parents[1] / "peers" / "peers.py",
        name,
        WORK / "peer-images.npy",
        device,
        "1e-5",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout and process.stdout.readline() == "ready\n"
        for library in ("autoattack", "torchattacks", "art"):
            for variant, (memory_format, batch_sizes) in variants.items():
                for batch_size in batch_sizes:
                    request = f"{library} {memory_format} {batch_size} {seconds}"
                    benchmarks[f"{library}, {variant}", batch_size] = functools.partial(
                        request_peer_rate, process, request
                    )
        fastest_keys = {}
        for label in dict.fromkeys(label for label, _ in benchmarks):
            keys = [key for key in benchmarks if key[0] == label]
            fastest_keys[label] = max(keys, key=lambda key: benchmarks[key]()) if len(keys) > 1 else keys[0]
        round_rates = [
            {label: benchmarks[key]() for label, key in fastest_keys.items()} for _ in range(round_count)
        ]

    def compute_ratio(label: str, kind: str) -> float:
        """Return the median per-round ratio of `label` to the fastest benchmark of `kind`."""
        return statistics.median(
            rates[label] / max(rates[other_label] for other_label in rates if other_label.endswith(kind))
            for rates in round_rates
        )

    table_rows = [
        [
            label,
            batch_size or "its own",
            f"{statistics.median(rates[label] for rates in round_rates):,.0f}",
            f"{compute_ratio(label, 'onnxruntime'):.0%}",
            *(f"{compute_ratio(label, variant):.2f}" for variant in variants),
        ]
        for label, batch_size in fastest_keys.values()
    ]
    print_table(
        [name, "Batch", "Images/s", "Of bare", *(f"× peer, {variant}" for variant in variants)], table_rows
    )


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--models", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument(
        "--peers", type=Path, default=Path(".venv-peers/bin/python"), help="the peers' Python"
    )
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    for name in args.models:
        benchmark_model(name, args.data, args.device, args.peers, args.seconds, args.rounds)


if __name__ == "__main__":
    main()
