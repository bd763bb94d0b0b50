"""The custom attack from the 0.1.0 guide, verbatim, as a backward compatibility fixture."""

from dataclasses import dataclass

from fissure.engine import compare, evaluate
from fissure.engine.attacks.generators import PerImage
from fissure.engine.attacks.registry import ATTACKS


@dataclass
class Rows(PerImage):
    rows: int = 2  # a field is a parameter

    def search(self, clean, goal, random):
        change = self.task.eps * random.choice([-1, 1], clean.shape)
        lowest, _ = yield change
        while True:
            trial = change.copy()
            trial[:, random.choice(clean.shape[1], self.rows)] *= -1
            loss, _ = yield trial
            if loss < lowest:
                change, lowest = trial, loss


ATTACKS["rows"] = Rows
setting = {"labels": "labels.csv", "eps": "64/255", "budget": 300}
mine = evaluate("model.onnx", "images", attack="rows", parameters={"rows": 1}, **setting)
square = evaluate("model.onnx", "images", attack="square", **setting)
print(compare(square, mine)[1].differences["success_rate"])
