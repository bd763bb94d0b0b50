"""Time one complete call of a peer's Square Attack. race.py runs this in the peers' environment."""

import argparse
import contextlib
import json
import math
import os
import sys
import time

import numpy as np
import torch
from peers import CountingModel, load_network, run_peer_attack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="lenet, resnet18 or an .onnx file")
    parser.add_argument("peer", choices=["autoattack", "torchattacks", "art"])
    parser.add_argument("variant", choices=["default", "channels_last", "float16"])
    parser.add_argument("data", help="an .npz file with NCHW pixels in x and labels in y")
    parser.add_argument("eps", type=float)
    parser.add_argument("budget", type=int)
    parser.add_argument("device")
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    torch.manual_seed(0)
    network = load_network(args.model).requires_grad_(False)
    model = CountingModel(network, args.variant, math.inf).eval().to(args.device)
    with np.load(args.data) as archive:
        images, labels = (torch.from_numpy(archive[key]).to(args.device) for key in "xy")
    model.model(images[:2]).sum().item()  # warm-up, so that library loading is not timed
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        adversarial = run_peer_attack(args.peer, model, images, labels, args.eps, 1000, args.budget)
    metrics = {"seconds": time.perf_counter() - start_time, "queries": model.row_count}
    print(json.dumps(metrics | {"fooled": int((model(adversarial).argmax(1) != labels).sum())}))


if __name__ == "__main__":
    main()
