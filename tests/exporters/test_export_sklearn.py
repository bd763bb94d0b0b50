import sys
from pathlib import Path

import numpy as np
import pytest
import skops.io
from export_helpers import PIXELS, read_exported_setup, run_model
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, LinearSVC

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.export import export

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SETUP = Setup(preprocess="symmetric", size=(6, 8), layout="nhwc")
TRAINING_PIXELS = np.random.default_rng(0).random((60, 3, 6, 8), np.float32)
FACTORY = """
import numpy as np
from sklearn.linear_model import LogisticRegression

def build():
    print("factory output")
    return LogisticRegression().fit(np.eye(16), np.arange(16) % 3)
"""
ISOLATION_CHECK = """
import sys
from pathlib import Path

import fissure.exporters.loaders.jax

assert not any(Path(entry, "isolation_worker.py").exists() for entry in sys.path)
imported = {name.partition(".")[0] for name in sys.modules if not name.startswith("_")}
onnx_packages = {"onnx", "google", "ml_dtypes", "typing_extensions"}
allowed = {"fissure", "fissure_source_net", "numpy", "sitecustomize", *onnx_packages}
unexpected = imported - allowed - sys.stdlib_module_names
assert not unexpected, unexpected
"""


def extract_features(pixels):
    return pixels.transpose(0, 2, 3, 1).reshape(len(pixels), -1) * 2 - 1


@pytest.mark.parametrize("names", [("cat", "dog"), (3, 5, 8, 9)])
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (LogisticRegression(), "logits"),
        (LinearSVC(random_state=0), "logits"),
        (SGDClassifier(random_state=0), "logits"),
        (SVC(C=10), "logits"),
        (make_pipeline(StandardScaler(), PCA(30, random_state=0), LogisticRegression()), "logits"),
        (GridSearchCV(LogisticRegression(), {"C": [1, 2]}, cv=2), "logits"),
        (GradientBoostingClassifier(n_estimators=3, random_state=0), "logits"),
        (MLPClassifier([8], max_iter=50, random_state=0), None),
        (RandomForestClassifier(5, random_state=0), "probabilities"),
        (KNeighborsClassifier(1), "probabilities"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_export_preserves_predictions_and_class_names(tmp_path, model, kind, names):
    model.fit(extract_features(TRAINING_PIXELS), np.resize(names, len(TRAINING_PIXELS)))
    output_path = tmp_path / "model.onnx"
    export(model, output_path, SETUP)

    # MLPClassifier ends in a softmax, or for two classes in a sigmoid and its complement.
    kind = kind or ("probabilities" if len(names) == 2 else "logits")
    assert (
        read_exported_setup(output_path)["output_kind"],
        read_exported_setup(output_path)["class_names"],
    ) == (
        kind,
        list(map(str, names)),
    )
    predictions = run_model(output_path, TRAINING_PIXELS, "logits" if kind == "logits" else "scores").argmax(
        1
    )
    assert len(set(predictions)) == len(names)
    np.testing.assert_array_equal(
        np.array(names)[predictions], model.predict(extract_features(TRAINING_PIXELS))
    )


def test_skops_file_loads_unless_it_has_untrusted_types(tmp_path):
    model = LogisticRegression().fit(extract_features(TRAINING_PIXELS), np.arange(60) % 3)
    skops.io.dump(model, tmp_path / "model.skops")
    export(tmp_path / "model.skops", tmp_path / "model.onnx", SETUP)
    expected = model.decision_function(extract_features(PIXELS))
    np.testing.assert_allclose(run_model(tmp_path / "model.onnx", PIXELS), expected, atol=1e-5)

    skops.io.dump(make_pipeline(FunctionTransformer(extract_features), model), tmp_path / "code.skops")
    with pytest.raises(InputError, match="Untrusted"):
        export(tmp_path / "code.skops", tmp_path / "model.onnx", SETUP)


@pytest.mark.parametrize(
    ("model", "setup", "message"),
    [
        (LogisticRegression(), Setup(preprocess="unit", size=(6, 8)), "--layout"),
        (LogisticRegression(), Setup(), "--preprocess"),
        (LinearRegression(), SETUP, "not a fitted classifier"),
    ],
)
def test_incomplete_setup_or_regressor_raises_input_error(tmp_path, model, setup, message):
    with pytest.raises(InputError, match=message):
        export(
            model.fit(extract_features(TRAINING_PIXELS), np.arange(60) % 3), tmp_path / "model.onnx", setup
        )


def test_missing_converter_error_names_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "fissure.exporters.loaders.sklearn", raising=False)
    monkeypatch.setitem(sys.modules, "skl2onnx", None)
    with pytest.raises(InputError, match=r'pip install "\.\[sklearn\]"'):
        export(LogisticRegression(), tmp_path / "model.onnx", SETUP)


def test_subprocess_conversion_exports_without_console_output(tmp_path, capfd):
    (tmp_path / "digits.py").write_text(FACTORY)
    output_path = tmp_path / "model.onnx"
    export(
        f"{tmp_path / 'digits.py'}:build", output_path, Setup(preprocess="unit"), python=Path(sys.executable)
    )
    assert (
        run_model(output_path, np.eye(16, dtype=np.float32).reshape(16, 1, 4, 4)).argmax(1)[::3].tolist()
        == [0] * 6
    )
    assert read_exported_setup(output_path)["class_names"] == ["0", "1", "2"]
    assert capfd.readouterr() == ("", "")


def test_worker_imports_only_numpy_and_onnx_and_excludes_its_directory_from_sys_path(tmp_path):
    (tmp_path / "net.py").write_text(ISOLATION_CHECK + FACTORY)
    output_path = tmp_path / "model.onnx"
    export(f"{tmp_path / 'net.py'}:build", output_path, Setup(preprocess="unit"), python=Path(sys.executable))
    assert read_exported_setup(output_path)["class_names"] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("code", "python", "message"),
    [
        ("import no_such_framework", sys.executable, "cannot import no_such_framework"),
        (
            "import os; os.write(2, b'out of memory'); os._exit(1)",
            sys.executable,
            r"no response \(out of memory",
        ),
        ("", "no/such/python", "Cannot run"),
    ],
)
def test_subprocess_failure_raises_input_error(tmp_path, code, python, message):
    (tmp_path / "net.py").write_text(code)
    with pytest.raises(InputError, match=message):
        export(f"{tmp_path / 'net.py'}:build", tmp_path / "model.onnx", SETUP, python=Path(python))
