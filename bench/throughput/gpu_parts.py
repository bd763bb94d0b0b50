"""The measurements of gpu_acceptance.py. Each prints one line of JSON per result."""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import pkgutil
import shutil
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from bench.common import WORK, create_argument_parser, get_photo_source, get_victim
from bench.throughput.race import time_peer_attack
from bench.throughput.speed import SHAPES, request_peer_rate
from fissure.engine import evaluate, load_run
from fissure.engine.api.benchmark import measure_bare_rate, measure_engine_rate
from fissure.engine.api.demo import MODEL as LENET
from fissure.engine.device.choice import open_device
from fissure.engine.device.network import Network
from fissure.engine.preflight.checks import run_preflight
from fissure.engine.scheduler.float16 import convert_to_float16
from fissure.engine.victim.onnx_file import GraphRunner

FISSURE_COMMAND = [sys.executable, "-c", "from fissure.cli.main import main; main()"]
BATCH_SIZES = {"resnet18": (128, 256, 512), "lenet": (2048, 4096, 8192)}
PROFILED_FUNCTIONS = [
    "api.evaluation:run_preflight",
    "preflight.checks:choose_model_device",
    "preflight.checks:open_model",
    "preflight.checks:probe_model",
    "preflight.checks:require_live_binding",
    "device.network:ort.InferenceSession.__init__",
    "device.network:ort.InferenceSession.run",
    "device.network:BoundNetwork._bind_and_run",
    "device.cuda:CudaDevice.launch",
    "device.cuda:CudaDevice.read",
    "device.cuda:CudaDevice.write_rows",
    "victim.victim:Victim.reserve_memory",
    "scheduler.worker:Worker.__init__",
    "scheduler.worker:Worker.warm_up",
    "scheduler.worker:Worker.run",
    "scheduler.worker:Worker._run_steps",
    "scheduler.worker:Worker._collect_finished_slots",
    "scheduler.worker:Worker._refill_slots",
    "scheduler.worker:verify_candidates",
    "scheduler.requests:RequestProcessor.prepare_requests",
    "scheduler.requests:RequestProcessor.finish_request",
    "job.job:Job._publish_results",
]


def print_record(**values: object) -> None:
    rounded_values = {
        key: round(value, 3) if isinstance(value, float) else value for key, value in values.items()
    }
    print(json.dumps(rounded_values), flush=True)


@contextlib.contextmanager
def continue_on_error() -> Iterator[None]:
    try:
        yield
    except Exception:
        traceback.print_exc(limit=-4)


def get_model(name: str) -> Path:
    return LENET if name == "lenet" else get_victim(name)


def create_jpeg_dataset(data_directory: Path, image_count: int) -> dict[str, Path]:
    """Write `image_count` JPEG files: random crops and horizontal flips of the `report` split."""
    source, directory = get_photo_source(data_directory), WORK / f"photos-{image_count}"
    labels_path = directory.with_suffix(".csv")
    if not labels_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        label_rows = [line.split(",")[:2] for line in source["labels"].read_text().splitlines()[1:]]

        def write_image(index: int) -> str:
            name, label = label_rows[index % len(label_rows)]
            rng = np.random.default_rng(index)
            with Image.open(source["data"] / name) as image:
                cropped_image = ImageOps.crop(image.convert("RGB"), tuple(rng.integers(0, 12, 4).tolist()))
            resized_image = cropped_image.resize((224, 224))
            (ImageOps.mirror(resized_image) if rng.integers(2) else resized_image).save(
                directory / f"{index}.jpg", quality=95
            )
            return f"{index}.jpg,{label}\n"

        with ThreadPoolExecutor() as executor:
            labels_path.write_text("".join(executor.map(write_image, range(image_count))))
    return {"data": directory, "labels": labels_path}


def time_command(source: dict[str, Path], device: str, budget: int) -> tuple[float, dict[str, Any]]:
    shutil.rmtree(WORK / "gpu-run", ignore_errors=True)
    command = [
        *FISSURE_COMMAND,
        "attack",
        get_victim("resnet18"),
        source["data"],
        "--labels",
        source["labels"],
    ]
    flags = ["--device", device, "--budget", str(budget), "--out", WORK / "gpu-run", "--json"]
    start_time = time.perf_counter()
    summary = json.loads(subprocess.check_output([*command, *flags]))
    return time.perf_counter() - start_time, summary


def select_metrics(summary: dict[str, Any]) -> dict[str, Any]:
    keys = ("verdict", "clean_correct", "fooled", "total_queries", "other_queries", "batch_size", "seconds")
    return {key: summary[key] for key in keys}


def run_main_job(args: argparse.Namespace) -> None:
    for _ in range(2):  # the first call may compile kernels
        seconds, summary = time_command(get_photo_source(args.data), args.device, 5000)
        print_record(command_seconds=seconds, **select_metrics(summary))
    print_record(report_bytes=(WORK / "gpu-run" / "report.html").stat().st_size)
    subprocess.run([*FISSURE_COMMAND, "verify", WORK / "gpu-run", "--device", "cpu"], check=True)


def time_settings(args: argparse.Namespace) -> None:
    """Measure onnxruntime's throughput for each precision, memory format and batch size."""
    for name, batch_sizes in BATCH_SIZES.items():
        model = run_preflight(get_model(name), device=args.device).victim
        assert isinstance(model.runner, GraphRunner)
        start_time = time.perf_counter()
        graphs = {
            "float32": model.runner.network.model,
            "float16": convert_to_float16(model.runner.network.model),
        }
        print_record(model=name, conversion_seconds=time.perf_counter() - start_time)
        for precision, channels_last, batch_size in itertools.product(graphs, (False, True), batch_sizes):
            with continue_on_error():
                model.runner.network = Network(graphs[precision], model.device, channels_last=channels_last)
                rate = measure_bare_rate(model, batch_size, 1, 0.1)
                print_record(
                    model=name, precision=precision, nhwc=channels_last, batch=batch_size, rate=round(rate)
                )


def time_throughput(args: argparse.Namespace) -> None:
    """Measure the engine's throughput at eps 1/255, where few attacks succeed, in float16 and float32."""
    device_class = type(open_device(args.device))
    sources = {
        "resnet18": create_jpeg_dataset(args.data, 1000),
        "lenet": {"data": args.data / "mnist_test.npz"},
    }
    for (name, source), float16_delay, attack in itertools.product(
        sources.items(), (0.0, None), ("mosaic", "square")
    ):
        device_class.float16_delay_seconds = float16_delay
        options = {"attack": attack, "eps": "1/255", "budget": 10**6, "device": args.device, **source}
        with continue_on_error():
            run_attack = functools.partial(evaluate, get_model(name), **options)
            rate = measure_engine_rate(
                lambda progress, run_attack=run_attack: run_attack(progress=progress),
                1.5,
                warm_up_seconds=4.5,
            )
            print_record(model=name, attack=attack, float16=float16_delay is not None, rate=round(rate))


def time_peer(args: argparse.Namespace) -> None:
    for name, batch_sizes in {"resnet18": (250, 500), "lenet": (250, 5000)}.items():
        images = np.random.default_rng(0).random((max(batch_sizes), *SHAPES[name]), np.float32)
        np.save(path := WORK / "peer-images.npy", images)
        command = [
            args.peers,
            Path(__file__).parents[1] / "peers" / "peers.py",
            name,
            path,
            args.device,
            "1e-7",
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout and process.stdout.readline() == "ready\n"
            for variant, batch_size in itertools.product(("default", "float16"), batch_sizes):
                request = f"autoattack {variant} {batch_size}"
                request_peer_rate(process, f"{request} 0.3")  # warm-up: cuDNN selects its algorithms
                print_record(
                    model=name,
                    peer=variant,
                    batch=batch_size,
                    rate=round(request_peer_rate(process, f"{request} 1")),
                )


def race_peer(args: argparse.Namespace) -> None:
    """Time AutoAttack's Square, and `fissure attack` at the minimum budget with an equal success count."""
    for image_count, repeat_count in ((500, 3), (5000, 1)):
        source = create_jpeg_dataset(args.data, image_count)
        seconds, summary = time_command(source, args.device, 1000)
        print_record(photos=image_count, budget=1000, command_seconds=seconds, **select_metrics(summary))
        run = load_run(WORK / "gpu-run")
        peer_metrics = time_peer_attack(args.peers, "resnet18", "autoattack", "default", run, args.device)
        print_record(photos=image_count, peer=peer_metrics)
        costs = sorted(result.queries for result in run.results if result.status == "fooled")
        budget = costs[min(peer_metrics["fooled"], len(costs)) - 1]
        durations, summaries = zip(
            *(time_command(source, args.device, budget) for _ in range(repeat_count)), strict=True
        )
        print_record(
            photos=image_count,
            budget=budget,
            command_seconds=statistics.median(durations),
            **select_metrics(summaries[0]),
        )


def profile_phases(args: argparse.Namespace) -> None:
    """Print the first call time, call count and total duration over all threads of each profiled function."""
    source, profile_start = create_jpeg_dataset(args.data, 500), time.perf_counter()
    calls = collections.defaultdict(list)

    def instrument_function(target: str) -> None:
        module, _, path = target.partition(":")
        owner_path, _, attribute = path.rpartition(".")
        owner = pkgutil.resolve_name(f"fissure.engine.{module}:{owner_path}")
        function = getattr(owner, attribute)

        def time_call(*positional: Any, **kwargs: Any) -> Any:
            start_time = time.perf_counter()
            try:
                return function(*positional, **kwargs)
            finally:
                calls[path].append((start_time - profile_start, time.perf_counter() - start_time))

        setattr(owner, attribute, time_call)

    for target in PROFILED_FUNCTIONS:
        with continue_on_error():
            instrument_function(target)
    print_record(cuda_import_seconds=time.perf_counter() - profile_start)
    shutil.rmtree(WORK / "gpu-run", ignore_errors=True)
    evaluate(get_victim("resnet18"), out=WORK / "gpu-run", budget=1000, device=args.device, **source)
    for path, timings in sorted(calls.items(), key=lambda item: min(item[1])):
        top_durations = sorted((round(seconds, 2) for _, seconds in timings), reverse=True)[:6]
        total_seconds = sum(seconds for _, seconds in timings)
        print_record(
            function=path,
            first=min(timings)[0],
            calls=len(timings),
            seconds=total_seconds,
            longest=top_durations,
        )
    print_record(total_seconds=time.perf_counter() - profile_start)


def count_padding(args: argparse.Namespace) -> None:
    """Print the query counts of complete runs. Runs at eps 1/255 compare float16 and float32 successes."""
    device_class, source = type(open_device(args.device)), create_jpeg_dataset(args.data, 500)
    mnist_source = {"data": args.data / "mnist_test.npz"}
    for name, data, eps, float16_delay in (
        ("resnet18", source, "1/255", 0.0),
        ("resnet18", source, "1/255", None),
        ("lenet", mnist_source, "51/255", None),
    ):
        device_class.float16_delay_seconds = float16_delay
        with continue_on_error():
            run = evaluate(get_model(name), eps=eps, budget=1000, device=args.device, **data)
            print_record(
                model=name, eps=eps, float16=float16_delay is not None, **select_metrics(run.summary)
            )


def main() -> None:
    stages = (
        run_main_job,
        time_settings,
        time_throughput,
        time_peer,
        race_peer,
        profile_phases,
        count_padding,
    )
    parser = create_argument_parser(__doc__)
    parser.add_argument("part", choices=[stage.__name__ for stage in stages])
    parser.add_argument(
        "--peers", type=Path, default=Path(".venv-peers/bin/python"), help="the peers' interpreter"
    )
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    globals()[args.part](args)


if __name__ == "__main__":
    main()
