"""`mpkc inspect`: its text, its JSON, its graph for Graphviz, and its page."""

import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch
from commands import fail, invoke, output_of, succeed
from models import TOLERANCE, Plain, save_pt2, worst_error
from onnx import helper, numpy_helper
from torch import nn

import mpkc

HOSTILE = (
    '</script><img src=x onerror=alert(1)>"]; 7 -> 8 [label="\\N&amp;*/\n#error ??/ ${HOME} {{7*7}} ../\x1b[2J\u540d\\'
)


def summary_of(folder, *options):
    return json.loads(succeed("inspect", folder, "--json", *options))


@pytest.fixture(scope="module")
def hostile(compile_model, tmp_path_factory):
    """Every name in it tries to leave the text that it is put into."""
    folder, weight = tmp_path_factory.mktemp("hostile"), np.eye(8, dtype=np.float32)[::-1]
    x, w, h, y = (f"{HOSTILE}{role}" for role in "xwhy")
    nodes = [helper.make_node("MatMul", [x, w], [h], HOSTILE), helper.make_node("Softmax", [h], [y], HOSTILE * 2)]
    ports = ([helper.make_tensor_value_info(name, 1, [HOSTILE, 8])] for name in (x, y))
    onnx.save(
        helper.make_model(helper.make_graph(nodes, HOSTILE, *ports, [numpy_helper.from_array(weight, w)])),
        folder / "m.onnx",
    )
    return compile_model(folder / "m.onnx", folder / "<b>out", max_batch=1, dump_ir=folder / "ir")


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver", reason="needs the [browser] extra")
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and its chromedriver")
    options = webdriver.ChromeOptions()
    for argument in ("--headless", "--no-sandbox", "--window-size=1400,1000"):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        chrome.implicitly_wait(20)
        yield chrome


def open_page(browser, folder, tmp_path):
    succeed("inspect", folder, "--html", tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    browser.find_element("css selector", "body[data-step='0']")


def test_it_lists_tasks_and_events_that_agree(arch, decoder_folder):
    summary = json.loads(succeed("inspect", decoder_folder / "graph.bin", "--json", "--full"))
    assert summary["operators"] == {"embed": 1, "linear": 9, "attention": 2, "rearm": 1, "sample": 1}
    large = [128] if arch == "host" else [128, 256, 512]  # the last holds four contexts of 80
    assert (summary["format_version"], [graph["rows"] for graph in summary["graphs"]]) == (
        5,
        [1, 2, 4, 16, 32, 64, *large],
    )
    # Two layers of Q, K, V, O and three MLP matrices, then the head, in padded 16-bit blocks.
    assert summary["weight_bytes_a_step"] == 2 * (2 * (128 * 64 + 48 * 64 + 144 * 64 + 48 * 96) + 104 * 64)
    for graph in summary["graphs"]:
        tasks = graph["tasks"]
        assert (len(tasks), len(graph["events"])) == (graph["task_count"], graph["event_count"])
        for index, event in enumerate(graph["events"]):
            waiting = [i for i, task in enumerate(tasks) if task["wait_event"] == index]
            assert waiting == (
                [] if event["first_task"] is None else [*range(event["first_task"], event["last_task"] + 1)]
            )
            assert event["trigger_count"] == sum(task["trigger_event"] == index for task in tasks)


def test_it_says_what_was_fused_and_what_each_pass_left(decoder_folder):
    text, summary = succeed("inspect", decoder_folder), summary_of(decoder_folder)
    assert re.search(r"2  linear +128x48, 3 weights as one, RMSNorm of its input\n", text)
    assert re.search(r"2  attention +4 heads of 16 on 2 KV heads", text)
    assert "not fused" not in text
    rewrites = summary["rewrites"]
    assert (rewrites["fuse_formulas"] - rewrites["fuse_norms"], rewrites["select_kernels"]) == (5, 14)
    for graph in summary["graphs"]:
        first, *_, last = graph["passes"]
        assert (first["name"], first["tasks"]) == ("tile", graph["task_count"] - graph["empty_task_count"])
        assert (last["tasks"], last["events"]) == (graph["task_count"], graph["event_count"])


def test_the_floor_is_a_steps_bytes_over_the_bandwidth(decoder_folder):
    summary = summary_of(decoder_folder, "--bandwidth", 2)
    assert summary["bandwidth_floor"]["ms"] == pytest.approx(summary["weight_bytes_a_step"] / 2e12 * 1e3)
    # Keys and values of two layers, each with two heads of 16.
    assert summary["bandwidth_floor"]["ms_for_1000_positions"] == pytest.approx(1000 * 2 * 2 * 32 * 2 / 2e12 * 1e3)
    assert "TB/s (H100)" in succeed("inspect", decoder_folder)
    assert "--bandwidth is in TB/s" in fail("inspect", decoder_folder, "--bandwidth", "nan")


def test_it_says_why_work_was_not_fused(tmp_path):
    def function(self, x):
        normed = self.norm(x)
        hidden = self.first(normed)
        return self.second(hidden) + normed, torch.tanh(hidden)

    model = Plain(function, 8, norm=nn.LayerNorm(8), first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    model.bfloat16().example = lambda: (torch.randn(3, 8).bfloat16(),)
    folder = mpkc.compile(save_pt2(model, tmp_path), tmp_path / "out", arch="host", build=False)
    reasons = {entry["kind"]: entry["not_fused"] for entry in summary_of(folder)["recognised"] if entry["not_fused"]}
    assert reasons == {
        "norm": "a linear needs its values for more than its product",
        "elementwise": "other operators read its inputs too",
    }
    assert re.search(r"with tanh; .*tanh.*\n +not fused: other operators", succeed("inspect", folder))


def test_a_blob_alone_or_beside_a_damaged_report_is_described(decoder_folder, tmp_path):
    blob, report = shutil.copy(decoder_folder / "graph.bin", tmp_path), (decoder_folder / "report.json").read_text()
    alone = succeed("inspect", blob, "--html", tmp_path / "page.html")
    assert re.search(r"9  linear\n", alone)
    for damaged in (report[:99], "[]", report.replace('id": "', 'id": "0'), report.replace('ts": [0]', 'ts": [99]')):
        (tmp_path / "report.json").write_text(damaged)
        result = invoke("inspect", blob)
        assert (result.stdout, "report.json is left out" in result.stderr) == (alone, True)
    assert "would overwrite" in fail("inspect", blob, "--dot", blob)
    assert "can't write" in fail("inspect", blob, "--html", tmp_path / "absent/page.html")


def test_the_dot_file_has_the_flow_of_the_data(decoder_folder, tmp_path):
    succeed("inspect", decoder_folder, "--dot", tmp_path / "graph.dot")
    edges = {tuple(map(int, ends)) for ends in re.findall(r"(\d+) -> (\d+)", (tmp_path / "graph.dot").read_text())}
    residuals = {(0, 3), (3, 5), (5, 8), (8, 10)}
    assert {edge for edge in edges if edge[1] < 12} == {(i, i + 1) for i in range(11)} | residuals


def test_names_stay_text_in_the_kernel_the_folder_and_the_terminal(hostile, tmp_path):
    x = torch.randn(3, 8)
    results = mpkc.load(hostile).run({HOSTILE + "x": x})
    assert worst_error(results[HOSTILE + "y"], x.flip(1).softmax(1)) < TOLERANCE["bf16"]
    assert all(
        re.fullmatch(r"[\w.-]+", path.name) for top in (hostile, hostile.parent / "ir") for path in top.rglob("*")
    )
    assert "HOME" not in (hostile / "cmake/modelConfig.cmake").read_text()
    assert r"\x1b[2J" in succeed("inspect", hostile)


def test_names_stay_text_for_graphviz(hostile, tmp_path):
    if not shutil.which("dot"):
        pytest.skip("needs Graphviz")
    succeed("inspect", hostile, "--dot", tmp_path / "graph.dot")
    drawing = ElementTree.fromstring(output_of("dot", "-Tsvg", tmp_path / "graph.dot"))
    assert len(drawing.findall(".//*[@class='node']")) == sum(summary_of(hostile)["operators"].values())
    assert HOSTILE.split("\n")[0] in "".join(drawing.itertext())


def test_names_stay_text_in_the_page(hostile, browser, tmp_path):
    open_page(browser, hostile, tmp_path)
    browser.find_element("id", "find").send_keys("MatMul")
    assert HOSTILE.split("\n")[0] in browser.find_element("css selector", "#details h2").text
    assert browser.find_element("tag name", "h1").text == "<b>out"
    assert browser.execute_script("return document.querySelectorAll('img, b').length") == 0
    assert browser.get_log("browser") == []


def test_the_page_leads_from_an_operator_to_its_tasks_events_and_queues(decoder_folder, browser, tmp_path):
    def click(text):
        browser.find_element("xpath", f"//*[@id='details']//button[text()='{text}']").click()

    def listed():
        return list(map(int, re.findall(r"^task (\d+)", browser.find_element("id", "details").text, re.MULTILINE)))

    graph = summary_of(decoder_folder, "--full")["graphs"][1]
    tasks = graph["tasks"]
    open_page(browser, decoder_folder, tmp_path)
    browser.find_elements("tag name", "option")[1].click()
    browser.find_element("css selector", "body[data-step='1']")
    browser.find_elements("css selector", "#graph g")[2].click()
    assert {tasks[index]["kind"] for index in listed()} == {"attention"}
    task = tasks[number := listed()[0]]
    click(f"task {number}")
    click(f"event {task['wait_event']}")
    producers, consumers = (
        [i for i, other in enumerate(tasks) if other[role] == task["wait_event"]]
        for role in ("trigger_event", "wait_event")
    )
    assert listed() == producers + consumers
    click(f"worker {task['worker']}")
    assert listed() == [i for i, other in enumerate(tasks) if other["worker"] == task["worker"]]
    browser.find_element("id", "workers").click()
    assert re.fullmatch(r"(Task|Worker) \d+", browser.find_element("css selector", "#details h2").text)
    assert browser.get_log("browser") == []
