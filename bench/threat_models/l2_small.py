"""Compare `--norm l2` with AutoAttack's Square on small victims. Needs `pip install pyautoattack`."""

import numpy as np
import onnxruntime as ort
import torch
from pyautoattack.square import SquareAttack

from bench.common import create_argument_parser, load_rows, print_table
from fissure.engine import evaluate
from fissure.engine.api.demo import MODEL as LENET

PEER_BUDGET, BUDGET = 5000, 2000
CIFAR_MEAN, CIFAR_STD = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
VICTIMS = {
    "lenet": ("mnist", 1.5, (0,), (1,)),
    "cifar10_resnet2b_adv": ("cifar10", 0.5, CIFAR_MEAN, CIFAR_STD),
}


def count_peer_failures(
    model_path: str, data: np.ndarray, labels: np.ndarray, eps: float, mean: tuple, std: tuple
) -> int:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
    (model_input,) = session.get_inputs()

    def predict(images: torch.Tensor) -> torch.Tensor:
        batch = (images.numpy() - np.float32(mean)[:, None, None]) / np.float32(std)[:, None, None]
        chunks = batch[:, None] if model_input.shape[0] == 1 else [batch]
        return torch.from_numpy(
            np.concatenate([session.run(None, {model_input.name: chunk})[0] for chunk in chunks])
        )

    torch.set_num_threads(1)
    images = torch.from_numpy(data.reshape(*data.shape[:3], -1).transpose(0, 3, 1, 2) / np.float32(255))
    label_tensor = torch.from_numpy(labels.astype(np.int64))
    attack = SquareAttack(predict, norm="L2", n_queries=PEER_BUDGET, eps=eps, device="cpu", seed=0)
    return int((predict(attack.perturb(images.contiguous(), label_tensor)).argmax(1) == label_tensor).sum())


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--victims", nargs="+", default=list(VICTIMS), choices=list(VICTIMS))
    args = parser.parse_args()

    def measure_victim(name: str) -> list:
        dataset_name, eps, mean, std = VICTIMS[name]
        model = LENET if name == "lenet" else args.data / "onnx" / f"{name}.onnx"
        dataset = load_rows(args.data / f"{dataset_name}_test.npz", args.count)
        options = {"norm": "l2", "eps": eps, "workers": 1, **dataset}
        options |= {} if name == "lenet" else {"mean": mean, "std": std}
        auto_summary = evaluate(model, budget=BUDGET, **options).summary
        square_run = evaluate(
            model, attack="square", parameters={"rescale": False}, budget=PEER_BUDGET, **options
        )
        peer_failure_count = count_peer_failures(
            str(model), dataset["data"], dataset["labels"], eps, mean, std
        )
        return [
            name,
            eps,
            auto_summary["clean_correct"],
            peer_failure_count,
            square_run.summary["held"],
            auto_summary["held"],
        ]

    header = ["Victim", "eps", "Correct", "Held: AutoAttack, 5,000", "square, 5,000", "auto, 2,000"]
    print_table(header, map(measure_victim, args.victims))


if __name__ == "__main__":
    main()
