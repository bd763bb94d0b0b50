"""A fixture with a linear victim and its dataset on disk, and helpers that run attacks on them."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
from victims import LinearVictim

from fissure.engine import evaluate

FISSURE_COMMAND = [sys.executable, "-c", "from fissure.cli.main import main; main()"]


def restore_sigint():
    """Restore the default handler, since a shell's background process inherits SIGINT as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class RunFixture:
    def __init__(self, directory, image_count=30):
        self.victim, self.directory, self.output_directory = (
            LinearVictim.create_random(),
            directory,
            directory / "run",
        )
        self.images, self.labels = self.victim.generate_images(image_count)
        self.model, self.data = self.victim.save(directory / "m.onnx"), directory / "data.npz"
        np.savez(self.data, x=self.images, y=self.labels)

    def run(self, **options):
        defaults = {"out": self.output_directory, "preprocess": "unit", "eps": "3/255", "budget": 100}
        return evaluate(self.model, self.data, **defaults | options)

    @property
    def command(self):
        return [
            "attack",
            self.model,
            self.data,
            "--out",
            self.output_directory,
            "--preprocess",
            "unit",
            "--budget",
            "100",
        ]

    def start_process(self, *flags, **popen_options):
        return subprocess.Popen(
            [*FISSURE_COMMAND, *map(str, self.command), "--eps", "3/255", *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=popen_options.pop("preexec_fn", restore_sigint if os.name == "posix" else None),
            **popen_options,
        )

    def read_adversarial_images(self, run_directory=None):
        return {
            path.name: path.read_bytes()
            for path in (run_directory or self.output_directory).glob("adversarial/*")
        }

    def wait_for_adversarial_images(self, image_count, process):
        while len(list(self.output_directory.glob("adversarial/*"))) < image_count:
            assert process.poll() is None, process.communicate()
            time.sleep(0.002)

    def assert_resumes(self, **options):
        reference_run = self.run(out=self.directory / "uninterrupted", **options)
        assert self.run(**options).results == reference_run.results
        assert self.read_adversarial_images() == self.read_adversarial_images(reference_run.directory)
        assert (self.output_directory / "results.csv").read_text() == (
            reference_run.directory / "results.csv"
        ).read_text()
