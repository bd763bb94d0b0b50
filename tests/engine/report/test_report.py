import csv
import json
import re
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pygal.etree
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from fissure.engine import InputError, Result, compare, evaluate, load_run, write_report
from fissure.engine.report import analysis, charts

SPECIAL_NAMES = ["<script>alert(1)<\\script>", "=1+1", "../x", "<img src=x onerror=alert(1)>\x1b[2J"]


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


def load_page_text(browser, path, viewport_width):
    """Return the page's text. Assert that it has no script, console event, network request or overflow."""
    page, events = browser.new_page(viewport={"width": viewport_width, "height": 800}), []
    for event_name in ("console", "pageerror", "dialog"):
        page.on(event_name, lambda event: events.append(event))
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    page.goto(path.as_uri())
    assert events == [path.as_uri()] and page.locator("script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    return page.inner_text("body")


@pytest.fixture
def special_name_command(small_run):
    """The `attack` arguments for a run whose file and class names contain HTML, formulas and escape codes."""
    (small_run.directory / "photos").mkdir()
    stems = [name.replace("/", "") for name in SPECIAL_NAMES]
    names = [f"{stems[index % 4]}{index}.png" for index in range(len(small_run.images))]
    for name, image in zip(names, small_run.images, strict=True):
        Image.fromarray(image).save(small_run.directory / "photos" / name)
    with (small_run.directory / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "label"), *zip(names, small_run.labels, strict=True)])
    (small_run.directory / "classes.json").write_text(json.dumps(SPECIAL_NAMES))
    model = small_run.model.rename(small_run.directory / "<script>m.onnx")
    flags = ["--labels", "labels.csv", "--classes", "classes.json", "--preprocess", "unit", "--budget", "60"]
    return ["attack", model, "photos", *flags, "--eps", "3/255"]


def test_special_names_are_escaped_in_csv_terminal_and_paths(fissure, small_run, special_name_command):
    initial_paths = set(small_run.directory.rglob("*"))
    exit_status, stdout, _ = fissure(*special_name_command, "--out", "run")
    assert exit_status == 0
    assert all(
        small_run.output_directory in (path, *path.parents)
        for path in set(small_run.directory.rglob("*")) - initial_paths
    )
    with (small_run.output_directory / "results.csv").open(newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'=1+11.png" in cells and not any(cell.startswith("=") for cell in cells)
    assert "=1+11.png" in [result.image for result in load_run(small_run.output_directory).results]
    fissure(*special_name_command, "--out", "weak", "--attack", "nes")
    stdout += fissure("compare", "run", "weak")[1]
    assert "\\x1b[2J" in stdout and "\x1b" not in stdout


@pytest.mark.parametrize("width", [1280, 360])
def test_special_names_are_escaped_in_html(browser, fissure, small_run, special_name_command, width):
    fissure(*special_name_command, "--out", "run")
    fissure(*special_name_command, "--out", "<script>", "--attack", "nes")
    page_text = load_page_text(browser, small_run.output_directory / "report.html", width)
    assert all(name in page_text for name in ["<script>m.onnx", *SPECIAL_NAMES[:3], "<img src=x"])
    fissure("compare", "run", "<script>")
    assert "<script> minus run" in load_page_text(browser, small_run.directory / "comparison.html", width)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({}, "Robust accuracy, at most"),
        ({"eps": 0}, "fooled on none of the 30 images"),
        ({"eps": "1/255,2/255,4/255"}, "Robust accuracy against eps"),
        ({"target": 2}, "does not measure robust accuracy"),
        ({"time_limit": 0.01, "budget": 10**9, "eps": "1/255"}, "not finished"),
        ({"pixels": "float"}, "Perturbation ×"),
        ({"preprocess": None, "mean": 1, "std": 1e9, "trust_setup": True}, "Clean accuracy"),
    ],
    ids=str,
)
def test_report_renders_offline_for_each_run_type(browser, small_run, options, expected_text):
    small_run.run(**options)
    assert expected_text in load_page_text(browser, small_run.output_directory / "report.html", 360)


def test_report_of_run_without_correct_images_omits_robust_accuracy(browser, small_run):
    evaluate(
        small_run.victim,
        small_run.images[:1],
        labels=[(small_run.labels[0] + 2) % 4],
        out=small_run.output_directory,
    )
    page_text = load_page_text(browser, small_run.output_directory / "report.html", 1280)
    assert "none of the images correctly" in page_text and "Robust accuracy" not in page_text


@pytest.mark.parametrize("eps", ["3/255", "1/255,3/255"])
def test_report_is_regenerated_from_run_directory_only(fissure, small_run, eps):
    small_run.run(eps=eps)
    moved_directory = small_run.output_directory.rename(small_run.directory / "moved")
    html = (moved_directory / "report.html").read_text()
    for path in (moved_directory / "report.html", small_run.model, small_run.data):
        path.unlink()
    assert fissure("report", moved_directory)[0] == 0
    assert (moved_directory / "report.html").read_text() == html and html.count("data:image/png") == 24


@pytest.mark.parametrize(
    ("name", "corrupt_text"),
    [
        ("summary.json", lambda text: text[:100]),
        ("summary.json", lambda text: "[]"),
        ("summary.json", lambda text: text.replace('"total_budget"', '"other"')),
        ("results.csv", lambda text: text[:-30]),
        ("results.csv", lambda text: "".join(text.splitlines(keepends=True)[:-3])),
        ("results.csv", lambda text: text.replace("status", "state")),
        ("results.csv", lambda text: text.replace("held", "won")),
    ],
)
def test_corrupt_run_raises_input_error_and_rerun_repairs_it(small_run, name, corrupt_text):
    run = small_run.run()
    (small_run.output_directory / name).write_text(
        corrupt_text((small_run.output_directory / name).read_text())
    )
    for read_run in (write_report, lambda directory: compare(directory, run)):
        with pytest.raises(InputError, match="is corrupt"):
            read_run(small_run.output_directory)
    small_run.run()
    assert load_run(small_run.output_directory).results == run.results


@pytest.mark.parametrize("separator", ",;\t")
def test_reordered_csv_with_any_separator_loads_same_results(small_run, separator):
    run, path = small_run.run(), small_run.output_directory / "results.csv"
    header, *rows = csv.reader(path.read_text().splitlines())
    rows = [[name.title() for name in header], *reversed(rows), [""] * len(header)]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(["", *reversed(row)] for row in rows)
    assert load_run(small_run.output_directory).results == run.results


def replace_results(run, results):
    status_counts = {
        exit_status: sum(row.status == exit_status for row in results) for exit_status in ("fooled", "held")
    }
    return replace(
        run, results=results, summary=run.summary | status_counts | {"clean_correct": len(results)}
    )


def test_success_curve_is_cumulative_and_late_successes_are_counted(small_run):
    results = [Result("", 0, "fooled", queries, 1) for queries in (1, 3, 3, 80)] + [
        Result("", 0, "held", 100)
    ]
    run = replace_results(small_run.run(), results)
    assert analysis.compute_success_curve(run) == [(1, 0.2), (3, 0.6), (80, 0.8), (100, 0.8)]
    assert analysis.count_late_successes(run) == 1
    assert analysis.count_late_successes(replace_results(run, [*results[:3], results[4]])) == 0


def test_single_image_class_is_not_ranked_weakest(small_run):
    results = [
        Result("", 0, "fooled", 1, 3),
        *[Result("", 1, "fooled", 9, 2)] * 9,
        Result("", 1, "held", 100),
    ]
    weakest_classes = analysis.find_weakest_classes(replace_results(small_run.run(), results))
    assert weakest_classes == [
        ("class 1", 9, 10, 9, [("class 2", 9)]),
        ("class 0", 1, 1, 1, [("class 3", 1)]),
    ]


def test_report_of_50000_noise_images_is_under_10_mb(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (8, 300, 300, 3), np.uint8)
    clean_first_pixels = images[:, 0, 0, 0] / np.float32(255)

    def predict_by_first_pixel(batch):
        is_clean = np.isin(batch[:, 0, 0, 0], clean_first_pixels)
        return np.stack([is_clean, ~is_clean], axis=1) * np.float32(3.14159)

    run = evaluate(predict_by_first_pixel, images, labels=[0] * 8, budget=5, out=tmp_path)
    results = [
        run.results[index % 8]._replace(image=f"{index}.jpg", label=index % 1000, queries=index % 5000 + 1)
        for index in range(50_000)
    ]
    html = write_report(replace_results(run, results)).read_text()
    assert len(re.findall("data:image/png", html)) == 24 and len(html) < 10**7


def test_imagenet_class_name_omits_synset_id_and_synonyms(small_run):
    run = small_run.run(out=None, class_names=["n01440764 tench, Tinca tinca", "cat, small", "c", "d"])
    assert [run.get_class_name(index) for index in (0, 1, 4)] == ["tench", "cat, small", "class 4"]


def test_chart_is_identical_with_lxml_and_etree():
    pytest.importorskip("lxml")
    plots = []
    for select_library in (pygal.etree.etree.to_lxml, pygal.etree.etree.to_etree):
        select_library()
        svg = charts.plot_success_by_queries([[(1, 0.5), (100, 1)]], 100)
        plots.append(re.sub(r"[0-9a-f]{8}-[0-9a-f-]{27}", "", svg))
    assert plots[0] == plots[1] and plots[0].startswith("<svg viewBox") and "<path" in plots[0]


def test_report_failure_keeps_results_and_deletes_stale_page(small_run, monkeypatch, caplog):
    expected = small_run.run().results
    monkeypatch.setattr(charts, "plot_success_by_queries", mock.Mock(side_effect=AttributeError("attrib")))
    run = small_run.run(min_robust_accuracy=0)
    assert run.summary["gate"]["passed"] and load_run(small_run.output_directory).results == expected
    assert not (small_run.output_directory / "report.html").exists()
    assert "report.html could not be written: AttributeError: attrib" in caplog.text
