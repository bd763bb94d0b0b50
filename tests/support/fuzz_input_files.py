"""DIRECTORY COUNT: corrupt each file that fissure reads with COUNT seeds, under memory and time limits."""

import io
import os
import random
import resource
import shutil
import signal
import sys
import time
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from run_fixture import RunFixture
from victims import get_outcomes, write_linear_generator

from fissure.engine import InputError, compare, evaluate, verify, write_report
from fissure.engine.core.prior_files import get_shipped_prior_path

MAX_EXTRA_MEMORY_BYTES, TIMEOUT_SECONDS = 2**30, 20
"""MAX_EXTRA_MEMORY_BYTES is added to the memory usage measured after reading the uncorrupted files."""


def truncate_file(path, rng):
    file_size = path.stat().st_size
    os.truncate(
        path, rng.choice([0, rng.randrange(200) % file_size, rng.randrange(file_size), file_size - 1])
    )


def corrupt_bytes(path, rng):
    content = bytearray(path.read_bytes())
    for _ in range(rng.choice([1, 3, 30])):
        offsets = [rng.randrange(min(len(content), rng.choice([300, 10**9]))) for _ in range(20)]
        content[max(offsets, key=lambda offset: content[offset] != 0)] = rng.randrange(256)
    path.write_bytes(content)


def pad_file(path, rng):
    os.truncate(path, rng.choice([3, 40]) * 2**29)


def inflate_array_header(path, rng):
    """Declare an array shape far larger than the data. Other file types get pathological content."""
    header = io.BytesIO()
    shape = rng.choice([(2**40,), (10**6, 3, 10**4, 10**4), (30, 2**14, 2**14, 3), (2**31,)])
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    if path.suffix == ".npy":
        path.write_bytes(header.getvalue())
    elif path.suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        members[rng.choice(sorted(members))] = header.getvalue()
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        path.write_bytes(rng.choice([b"[" * 10**6, b'{"format": 1e999}', b"9" * 10**6, b"," * 10**6]))


def create_test_files(directory):
    """Return {path: (reader, is_detectable)}, where `is_detectable` means any corruption is detected."""
    fixture = RunFixture(directory, 12)
    options = {"preprocess": "unit", "eps": "3/255", "budget": 20, "workers": 1, "batch_size": 4}
    np.save("x.npy", fixture.images)
    np.save("y.npy", fixture.labels)
    np.savez_compressed("packed.npz", x=fixture.images, y=fixture.labels)
    Path("labels.csv").write_text(
        "image,label\n" + "".join(f"{index},{label}\n" for index, label in enumerate(fixture.labels))
    )
    Image.fromarray(fixture.images[0]).save("one.png")
    write_linear_generator(Path("tremba.npz"), fixture.victim.shape)
    fixture.victim.save_surrogate("surrogate.onnx")
    for name in ("basis-robust", "textures-cifar10"):
        shutil.copy(get_shipped_prior_path(name), f"{name}.npz")

    def create_attack_call(data="data.npz", **overrides):
        return lambda: get_outcomes(evaluate("m.onnx", data, **options | overrides))

    def create_resume_call(out="run", **overrides):
        return create_attack_call(out=out, **overrides)

    def read_run():
        write_report("run")
        compare("run", "twin")
        return verify("run").passed or "mismatch"

    def resume_callable():
        def predict(batch):
            return fixture.victim(batch).argmax(axis=1)

        return get_outcomes(evaluate(predict, "data.npz", out="callable", **options))

    create_resume_call()(), create_resume_call("twin")(), resume_callable()
    long_options = {"eps": "1/255", "budget": 3000, "limit": 2}
    create_resume_call("paused", time_limit=1e-6, **long_options)()
    return {
        "m.onnx": (create_attack_call(), False),
        "surrogate.onnx": (create_attack_call(surrogates="surrogate.onnx"), False),
        "tremba.npz": (create_attack_call(attack="tremba", prior="tremba.npz"), True),
        "basis-robust.npz": (create_attack_call(attack="energy", prior="basis-robust.npz"), True),
        "textures-cifar10.npz": (create_attack_call(prior="textures-cifar10.npz"), True),
        "data.npz": (create_attack_call(), True),
        "packed.npz": (create_attack_call("packed.npz"), True),
        "x.npy": (create_attack_call("x.npy"), False),
        "one.png": (create_attack_call("one.png"), False),
        "y.npy": (create_attack_call("x.npy", labels="y.npy"), False),
        "labels.csv": (create_attack_call("x.npy", labels="labels.csv"), False),
        "run/run.sqlite": (create_resume_call(), True),
        "paused/run.sqlite": (create_resume_call("paused", **long_options), True),
        "callable/fingerprint-images.npz": (resume_callable, True),
        "run/summary.json": (read_run, False),
        "run/results.csv": (read_run, False),
        str(min(Path("run/adversarial").iterdir())): (read_run, False),
    }


def exit_on_timeout(*_):
    print(f"Timeout after {TIMEOUT_SECONDS} s", flush=True)
    os._exit(1)


directory, seed_count = Path(sys.argv[1]) / "work", int(sys.argv[2])
directory.mkdir()
os.chdir(directory)
readers, intact_directory = (
    create_test_files(directory),
    shutil.copytree(directory, directory.with_name("intact")),
)
expected = {name: read() for name, (read, _) in readers.items()}
used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MAX_EXTRA_MEMORY_BYTES, resource.RLIM_INFINITY))
signal.signal(signal.SIGALRM, exit_on_timeout)
outcome_counts, max_seconds = Counter(), 0.0
for name, (read, is_detectable) in readers.items():
    for corrupt_file in (truncate_file, corrupt_bytes, pad_file, inflate_array_header):
        for seed in range(
            seed_count if corrupt_file in (truncate_file, corrupt_bytes) else min(seed_count, 6)
        ):
            for path in directory.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            shutil.copytree(intact_directory, directory, dirs_exist_ok=True)
            corrupt_file(Path(name), random.Random(f"{name} {seed}"))
            signal.alarm(TIMEOUT_SECONDS)
            start_time, case_name = time.perf_counter(), f"{name} {corrupt_file.__name__} {seed}"
            try:
                actual = read()
                outcome = (
                    "unchanged" if actual == expected[name] else "WRONG" if is_detectable else "undetectable"
                )
            except InputError:
                outcome = "refused"
                expected_files = (
                    path.relative_to(intact_directory) for path in intact_directory.glob("*/adversarial/*")
                )
                outcome = outcome if all(map(Path.exists, expected_files)) else "LOST"
            except BaseException as error:
                outcome, case_name = "CRASHED", f"{case_name}: {error!r:.200} {error.__cause__!r:.200}"
            outcome_counts[outcome] += 1
            max_seconds = max(max_seconds, time.perf_counter() - start_time)
            if outcome.isupper():
                print(outcome, case_name, flush=True)
print(dict(outcome_counts), f"slowest {max_seconds:.1f} s")
sys.exit(any(map(str.isupper, outcome_counts)))
