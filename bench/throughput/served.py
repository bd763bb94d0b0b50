"""Served models, on a real Triton or MLServer on loopback. First run `make servers`."""

import asyncio
import logging
import multiprocessing
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from bench.common import (
    create_argument_parser,
    get_photo_source,
    get_small_surrogates,
    get_victim,
    load_rows,
    measure_attack,
    print_table,
)
from bench.papers.tremba import ATTACK_VARIANTS
from fissure.engine import evaluate
from fissure.engine.api.benchmark import measure_engine_rate
from fissure.engine.api.demo import MODEL as LENET
from fissure.engine.attacks.registry import ATTACKS

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
from real_servers import find_free_ports, start_server

LATENCY_SECONDS = 0.05


def run_delay_proxy(port: int, upstream_port: int, latency: float) -> None:
    """Delay each chunk by half of `latency` in each direction, without limiting the bandwidth."""

    async def forward_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        with suppress(ConnectionError):
            while chunk := await reader.read(2**22):
                loop.call_later(latency / 2, writer.write, chunk)
        loop.call_later(latency / 2, writer.close)

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        upstream_reader, upstream_writer = await asyncio.open_connection(
            "127.0.0.1", upstream_port, limit=2**22
        )
        await asyncio.gather(forward_stream(reader, upstream_writer), forward_stream(upstream_reader, writer))

    async def serve_connections() -> None:
        await (await asyncio.start_server(handle_connection, "127.0.0.1", port, limit=2**22)).serve_forever()

    asyncio.run(serve_connections())


@contextmanager
def start_delay_proxy(url: str, latency: float) -> Iterator[str]:
    (port,), upstream_port = find_free_ports(1), url.split(":")[2].partition("/")[0]
    process = multiprocessing.Process(target=run_delay_proxy, args=(port, int(upstream_port), latency))
    process.start()
    try:
        time.sleep(3)
        yield url.replace(upstream_port, str(port))
    finally:
        process.kill()


def measure_latency_effect(args: Namespace) -> None:
    mnist_data = load_rows(args.data / "mnist_test.npz", 5000)
    workloads = {
        "LeNet": (LENET, "1,28,28", mnist_data),
        "ResNet-18": (get_victim("resnet18"), "3,224,224", get_photo_source(args.data)),
    }
    table_rows = []
    for server in ("triton", "mlserver"):
        for name, (model, shape, data) in workloads.items():
            options = {"input": f"pixels:FP32:N,{shape}", "preprocess": "unit", "trust_setup": True, **data}
            options |= {"attack": "square", "eps": "1/255", "max_queries": 10**9, "workers": args.workers}
            with (
                start_server(server, model) as url,
                start_delay_proxy(url, 0) as direct_url,
                start_delay_proxy(url, LATENCY_SECONDS) as delayed_url,
            ):

                def run_attack(url: str, progress: object, options: dict = options) -> None:
                    evaluate(url, progress=progress, **options)

                rate_pairs = [
                    [
                        measure_engine_rate(partial(run_attack, url), args.seconds)
                        for url in (direct_url, delayed_url)
                    ]
                    for _ in range(3)
                ]
            throughput_ratio = statistics.median(
                delayed_rate / direct_rate for direct_rate, delayed_rate in rate_pairs
            )
            table_rows.append(
                [
                    server,
                    name,
                    *(f"{rate:,.0f}" for rate in np.median(rate_pairs, axis=0)),
                    f"{throughput_ratio:.0%}",
                ]
            )
    print_table(["Server", "Model", "Queries a second", "With 50 ms", "Kept"], table_rows)


def measure_top5_attacks(args: Namespace) -> None:
    """Reproduce the TREMBA paper's Table 4. There are no labels: success is a changed top-1 class name."""
    options = {"data": get_photo_source(args.data)["data"], "limit": args.images, "eps": 0.05, "budget": 500}
    options |= {"preprocess": "unit", "crop_fraction": 0.875, "interpolation": "bicubic"}
    table_rows = []
    with start_server("triton", get_victim("mobilenetv2"), top_k=5) as url:
        variants = {
            name: {"attack": ATTACK_VARIANTS[name][0]}
            for name in ("nes", "autozoom", "trans-nes", "prgf", "trans-prgf", "tremba", "mosaic", "guided")
        }
        variants |= {
            f"auto, {feedback}": {"attack": "auto", "feedback": feedback} for feedback in ("top1", "label")
        }
        for name, variant in variants.items():
            takes_surrogates = variant["attack"] in ATTACKS and ATTACKS[variant["attack"]].takes_surrogates
            measurement = measure_attack(
                f"served/{args.images} {name}",
                url,
                surrogates=get_small_surrogates() * takes_surrogates,
                **options | variant,
            )
            table_rows.append([name, *measurement.cells])
    print_table(["Attack", "Fooled", "Cost", "Median"], table_rows)


def main() -> None:
    experiments = {"latency": measure_latency_effect, "top5": measure_top5_attacks}
    parser = create_argument_parser(__doc__)
    parser.add_argument("experiments", nargs="+", choices=list(experiments))
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--images", type=int, default=20)
    args = parser.parse_args()
    logging.getLogger("fissure").setLevel(logging.ERROR)
    for name in args.experiments:
        experiments[name](args)


if __name__ == "__main__":
    main()
