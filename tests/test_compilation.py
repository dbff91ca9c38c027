"""The training step under torch.compile. Tests marked `gpu` use one, or else the CPU."""

import subprocess
import sys
from itertools import chain

import pytest
import torch
from helpers import recipe_of, stop_after, write_split
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from repro.backend.checkpoint import load_model
from repro.backend.device import Device, forbid_tf32
from repro.backend.live_state import copy_into
from repro.backend.source import Source
from repro.backend.weights import starting_weights
from repro.data.coco import read_annotations
from repro.data.plan import Plan
from repro.engine.feed import on_device
from repro.engine.loader import Batches
from repro.engine.predict import build_model
from repro.harness.parity import check_parity
from repro.runs.record import read_log
from repro.settings.request import Request

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGES = [
    (60, 80, [(5, 5, 30, 20, 1), (40, 20, 25, 35, 2)]),
    (60, 80, []),
    (60, 80, [(3 * k, k, 9, 30) for k in range(20)]),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def steps_of(row, split, folder, count, *, compiled, device="cpu", precision="fp32"):
    """The seeded model, and the passes of its first steps."""
    forbid_tf32()
    recipe = recipe_of(row)
    model = build_model(recipe, len(split.classes), Device(device, precision))
    tensors = model.state_dict()
    copy_into(tensors, starting_weights({name: tensors[name].shape for name in tensors}, 0, None))
    source = Source(split.stored_in(folder, "a"))
    batches = Batches(recipe, source, Device(device, precision), training=True, compiled=compiled)
    plan = Plan(split, recipe, seed=0)
    steps = (batches[[*chain(*plan.groups(step))]] for step in range(count))
    return model, (on_device(batch, device) for passes in steps for batch in passes)


def traced(model, graphs, **options):
    def keep(graph, _):
        graphs.append(graph)
        return graph.forward

    return torch.compile(model, backend=keep, dynamic=False, **options)


def assert_fixed_shapes_and_no_host_reads(graphs):
    for node in (node for graph in graphs for node in graph.graph.nodes):
        value = node.meta.get("example_value")
        assert not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool), node
        assert not isinstance(value, torch.Tensor) or all(
            type(side) is int for side in value.shape
        ), node
        assert not any(
            word in str(node.target) for word in ("nms", "nonzero", "unique", "tolist")
        ), node


@pytest.mark.parametrize("row", ["1c", "1a", "1e"])
def test_the_rpn_step_is_one_graph_whatever_the_images_hold(row, tmp_path):
    model, batches = steps_of(row, write_split(tmp_path, IMAGES), tmp_path, 4, compiled=True)
    compiled = traced(model, graphs := [], fullgraph=True)
    for batch in batches:
        sum(compiled(batch).values()).backward()
    assert len(graphs) == 1
    assert_fixed_shapes_and_no_host_reads(graphs)


def test_faster_r_cnn_breaks_only_at_the_nms_of_its_proposals(tmp_path):
    model, batches = steps_of("joint", write_split(tmp_path, IMAGES), tmp_path, 4, compiled=True)
    compiled = traced(model, graphs := [])
    counts = [len(graphs) for batch in batches if sum(compiled(batch).values()).backward() is None]
    assert len(set(counts)) == 1
    assert counts[0] <= 3
    assert ["suppress" in reason for reason in counters["graph_break"]] == [True]
    assert_fixed_shapes_and_no_host_reads(graphs)


def test_real_images_give_at_most_seven_sets_of_shapes(real_data):
    split = read_annotations(real_data / "coco-val2017-boxes/instances_val2017_intboxes.json")
    for batch in (2, 16):
        plan = Plan(split, recipe_of("1c", f"train.batch={batch}", profile="full"), seed=0)
        assert (
            2
            < len(
                {
                    view.canvas
                    for step in range(1000)
                    for group in plan.groups(step)
                    for view in group
                }
            )
            <= 7
        )


@pytest.mark.parametrize("row", ["1c", pytest.param("joint", marks=pytest.mark.slow)])
def test_real_images_cause_one_compilation_for_each_canvas(row, real_data, tmp_path):
    root = real_data / "coco-sample"
    split = read_annotations(root / "annotations/instances_train2017.json", root / "train2017")
    model, batches = steps_of(row, split, tmp_path, 30, compiled=True)
    compiled, canvases = traced(model, graphs := []), set()
    for batch in batches:
        compiled(batch)
        canvases.add(batch.images.shape)
    assert 2 < len(canvases) <= len(graphs) <= len(canvases) * (1 if row == "1c" else 3)


class HostReads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            masks = operator is not torch.ops.aten.index.Tensor or any(
                index is not None and index.dtype == torch.bool for index in arguments[1]
            )
            self.seen += [operator] * masks
        return operator(*arguments, **(keywords or {}))


@pytest.mark.parametrize(("row", "reads"), [("1c", False), ("joint", True)])
def test_forward_and_backward_of_the_rpn_read_nothing_back(row, reads, monkeypatch, tmp_path):
    for module in list(sys.modules.values()):  # the routes that a GPU takes
        if module.__name__.startswith("repro.") and "eager_on_cpu" in vars(module):
            monkeypatch.setattr(module, "eager_on_cpu", lambda _: False)
    model, [batch] = steps_of(row, write_split(tmp_path, IMAGES), tmp_path, 1, compiled=True)
    with HostReads() as watched:
        sum(model(batch).values()).backward()
    assert bool(watched.seen) == reads


@pytest.mark.parametrize(
    ("row", "backend"),
    [
        ("joint", "aot_eager"),
        pytest.param("1c", "inductor", marks=[pytest.mark.slow, pytest.mark.gpu]),
        pytest.param("joint", "inductor", marks=[pytest.mark.slow, pytest.mark.gpu]),
    ],
)
def test_compiled_equals_eager(row, backend, tmp_path):
    split, results = write_split(tmp_path, IMAGES), []
    for compiled in (False, True):
        model, [batch] = steps_of(
            row,
            split,
            tmp_path,
            1,
            compiled=compiled,
            device=DEVICE,
            precision="fp64" if backend == "aot_eager" else "fp32",
        )
        network = model
        if compiled and backend == "inductor":
            network = Device(DEVICE).compile(model)
        elif compiled:
            network = torch.compile(model, backend=backend, dynamic=False)
        losses = network(batch)
        sum(losses.values()).backward()
        results.append(
            {name: tensor.grad for name, tensor in model.named_parameters() if tensor.requires_grad}
            | losses
        )
    for name, expected in results[0].items():
        assert (results[1][name] - expected).abs().max() <= (
            1e-9 if backend == "aot_eager" else 1e-3
        ) * expected.abs().max(), name


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("impl", ["repro", "mmdet"])
def test_a_compiled_run_that_is_resumed_ends_as_an_eager_one(impl, command, monkeypatch, tmp_path):
    """Two passes a step, so that gradients are accumulated across replays of a CUDA graph."""
    for name in ("train2017", "val2017"):
        write_split(tmp_path / "data", IMAGES, name)
    monkeypatch.setattr(Device, "pixels_per_pass", 2 * 96 * 128)
    flags = f"train --data data --profile smoke --recipe paper --row 1c --impl {impl} --json"
    flags += " --set train.batch=4 --set train.steps=8"
    eager = command(flags, "--compile off --out eager").json
    stop_after(3, monkeypatch)
    assert command(flags, "--compile on").status == 130
    compiled = command(flags, "--compile on").json
    assert counters["stats"]["unique_graphs"] > 0
    torch.testing.assert_close(
        *(load_model(run["weights"])[1].weights for run in (eager, compiled)), rtol=0, atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.gpu
def test_parity_on_this_device(launched):
    results = check_parity(Request(profile="smoke", device=DEVICE), ["1c", "2c", "joint"])
    assert [result.first_failure for result in results] == [None] * 3


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_two_compiled_ranks_follow_one_eager_one(tmp_path):
    for name in ("train2017", "val2017"):
        write_split(tmp_path / "data", IMAGES, name)
    flags = "-m repro train --data data --profile smoke --recipe paper --row 1c"
    flags += " --set train.batch=4 --set train.steps=6"
    losses = []
    for out, more in {"one": "--compile off", "two": "--compile on --nproc 2"}.items():
        subprocess.run(
            [sys.executable, *flags.split(), *more.split(), "--out", out], cwd=tmp_path, check=True
        )
        losses.append(
            [
                sum(entry["losses"].values())
                for entry in read_log(next(tmp_path.glob(f"{out}/runs/*")))
            ]
        )
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
