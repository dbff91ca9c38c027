"""A researcher's own pyramid, backbone, head and implementation."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import recipe_of, stop_after, write_dataset
from safetensors.torch import load_file

from repro import api
from repro.backend.checkpoint import load_model, save_model
from repro.engine.sparse_route import is_exact
from repro.harness.parity import check_parity
from repro.model.detector import Detector
from repro.model.fpn import FPN
from repro.runs.record import read_record
from repro.settings.request import Request
from repro.user_code.parts import own_weights
from repro.user_code.reference import by_content

EXAMPLES = Path(__file__).parent.parent / "examples"
CHANNELS = {2: 4, 3: 4, 4: 8, 5: 8}
PARTS = """
import torch
from torch import nn
from repro.api import FPN, Ours

class Noisy(FPN):
    def __init__(self, channels_in, channels, levels, gain=1.0):
        super().__init__(channels_in, channels, levels)
        self.norm = nn.BatchNorm2d(channels)
        self.drop = nn.Dropout(0.3)
        self.gain = nn.Parameter(torch.full([1], gain))
    def forward(self, features):
        maps = super().forward(features)
        return {k: self.gain * self.drop(self.norm(maps[k])) for k in maps}

class Plain(FPN):
    pass

class Stairs(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(width if k else 3, width, 3, 2, 1) for k in range(5))
    def forward(self, x):
        maps = {}
        for level, conv in enumerate(self.convs, start=1):
            maps[level] = x = conv(x).relu()
        return maps

class SameHead(nn.Module):
    def __init__(self, channels, anchors):
        super().__init__()
        self.hidden = nn.Conv2d(channels, channels, 3, padding=1)
        self.objectness = nn.Conv2d(channels, anchors, 1)
        self.offsets = nn.Conv2d(channels, 4 * anchors, 1)
    def forward(self, x):
        x = self.hidden(x).relu()
        return self.objectness(x), self.offsets(x)

class Unused(FPN):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.forgotten = nn.Linear(2, 2)

class NoP6(FPN):
    def forward(self, features):
        return {k: v for k, v in super().forward(features).items() if k < 6}

class Halved(FPN):
    def forward(self, features):
        return {k: v[..., ::2, ::2] for k, v in super().forward(features).items()}

class Raising(FPN):
    def forward(self, features):
        return torch.cat([features[2], features[3]], dim=1)

class TwoArguments(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()

class LogitsOnly(SameHead):
    def forward(self, x):
        return super().forward(x)[0]

class Blind(Ours):
    def predict(self, *arguments):
        for answer in super().predict(*arguments):
            yield answer._replace(boxes=0 * answer.boxes)
"""
TRAIN = "train --data data --profile smoke --recipe paper --json"


@pytest.fixture
def parts(command, tmp_path):
    write_dataset(tmp_path / "data")
    (tmp_path / "parts.py").write_text(PARTS)
    return tmp_path / "parts.py"


def test_the_example_is_short_and_is_mmdetections_pafpn(launched):
    assert len((EXAMPLES / "necks.py").read_text().splitlines()) < 40
    request = Request(recipe=str(EXAMPLES / "pafpn.yaml"), profile="smoke")
    [result] = check_parity(request, ["pafpn"])
    assert {"P3", "gradients", "weights"} <= {stage for stage, *_ in result.differences}
    assert result.first_failure is None


@pytest.mark.parametrize("row", ["1c", "2c", "joint"])
def test_own_parts_train_from_their_own_weights_and_predict_alike_twice(row, parts, command):
    settings = ["pyramid.module=parts.py:Noisy", "pyramid.options={gain: 3.0}"]
    settings += ["backbone.module=parts.py:Stairs", "rpn.head_module=parts.py:SameHead"]
    trained = api.train("data", row=row, recipe="paper", profile="smoke", settings=settings)
    weights = load_file(trained.weights)
    start = own_weights(recipe_of(row, *settings), seed=0, imagenet=None)
    assert start["pyramid.gain"] == 3
    for name in ("pyramid.gain", "pyramid.norm.running_mean", "backbone.convs.0.weight"):
        assert 0 < (weights[name] - start[name]).abs().max() < 1, name
    assert (weights["backbone.convs.0.weight"] - start["backbone.convs.0.weight"]).std() < 0.01

    predictor = api.Predictor(trained.weights, trained.proposer, trust_code=True)
    first, second = predictor(["data/val2017/1.png"] * 2)
    assert len(first.boxes)
    assert (first.boxes == second.boxes).all()
    scores = api.evaluate(trained.weights, "data", proposer=trained.proposer, trust_code=True)
    assert scores == trained.scores


def test_dropout_and_batch_norm_resume_exactly(parts, command, monkeypatch):
    flags = f"{TRAIN} --row 1c --set pyramid.module=parts.py:Noisy --set train.optimiser=adamw"
    whole = command(flags, "--out whole").json
    stop_after(0, monkeypatch)
    assert command(flags).status == 130
    torch.testing.assert_close(
        load_file(command(flags).json["weights"]), load_file(whole["weights"]), rtol=0, atol=0
    )


def test_an_own_head_that_is_the_papers_trains_as_ours_does(parts, command):
    start = command(TRAIN, "--row 1c --set train.steps=0").json["weights"]
    flags = f"{TRAIN} --row 1c --set train.fine_tune={start}"
    ours = command(flags).json
    users = command(flags, "--set rpn.head_module=parts.py:SameHead").json
    assert ours["weights"] != users["weights"]
    torch.testing.assert_close(load_file(users["weights"]), load_file(ours["weights"]))


def test_the_route_is_sparse_only_where_that_is_exact(monkeypatch):
    class Gated(FPN):  # equal to the FPN at first, and only at first
        def forward(self, features):
            return {k: maps.clamp(max=1e6) for k, maps in super().forward(features).items()}

    assert is_exact(FPN(CHANNELS, 4), CHANNELS)
    assert is_exact(type("Plain", (FPN,), {})(CHANNELS, 4, lateral=False), CHANNELS)
    assert not is_exact(Gated(CHANNELS, 4), CHANNELS)

    replaced = FPN(CHANNELS, 4)
    replaced.output["3"] = torch.nn.Sequential(replaced.output["3"], torch.nn.ReLU())
    assert not is_exact(replaced, CHANNELS)

    # As if our own source were edited, with a branch that starts at zero.
    edited, forward = FPN(CHANNELS, 4), FPN.forward
    edited.gate = torch.nn.Parameter(torch.zeros(1))
    monkeypatch.setattr(
        FPN, "forward", lambda fpn, x: {k: p + fpn.gate for k, p in forward(fpn, x).items()}
    )
    assert not is_exact(edited, CHANNELS)


@pytest.mark.parametrize(("name", "is_dense"), [("Noisy", True), ("Plain", False)])
def test_dense_training_is_announced(name, is_dense, parts, command):
    result = command(TRAIN, f"--row 1c --set pyramid.module=parts.py:{name} --set train.steps=1")
    assert result.status == 0
    assert result.err.count("trains densely") == is_dense


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("pyramid.module=none.py:Noisy", "There is no file"),
        ("pyramid.module=no_such_package.necks:Noisy", "installed package"),
        ("pyramid.module=parts.py", "pyramid.module"),
        ("pyramid.module=parts.py:Noisey", "Did you mean 'Noisy'"),
        ("pyramid.module=parts.py:TwoArguments", "cannot be called as TwoArguments({2: 8"),
        ("pyramid.module=parts.py:Unused", "No gradient reaches pyramid.forgotten.weight"),
        ("pyramid.module=parts.py:NoP6", "levels [2, 3, 4, 5, 6], not [2, 3, 4, 5]"),
        ("pyramid.module=parts.py:Halved", "stride of 4 needs [2, 16, 56, 72]"),
        ("pyramid.module=parts.py:Raising", "return torch.cat([features[2], features[3]], dim=1)"),
        ("pyramid.module=broken.py:Neck", "line 2"),
        ("pyramid.module=failing.py:Neck", "ZeroDivisionError"),
        ("backbone.module=parts.py:Plain", "cannot be called as Plain()"),
        ("backbone.timm=resnet_18", "Did you mean 'resnet18'"),
        ("backbone.timm=vit_tiny_patch16_224", "no map of stride 4"),
        ("rpn.head_module=parts.py:LogitsOnly", "must return logits [N, A, H, W] and offsets"),
    ],
)
def test_bad_code_is_refused_before_any_run(setting, message, parts, command, launched):
    Path("broken.py").write_text("import torch\nclass Neck(\n")
    Path("failing.py").write_text("1 / 0\n")
    result = command(TRAIN, "--row 1c --set", setting)
    assert (result.status, launched) == (2, [])
    assert message in result.err
    assert "/repro/" not in result.err
    assert "site-packages" not in result.err


def test_an_edit_starts_a_new_run_and_a_comment_does_not(parts, command):
    Path("gain.py").write_text("GAIN = 1.0\n")
    parts.write_text("from gain import GAIN\n" + PARTS.replace("gain=1.0", "gain=GAIN"))
    flags = f"{TRAIN} --row 1c --set pyramid.module=parts.py:Noisy --set train.steps=0"
    first = command(flags).json["weights"]
    parts.write_text('"""My necks."""\n# a remark\n' + parts.read_text())
    assert command(flags).json["weights"] == first
    Path("gain.py").write_text("GAIN = 2.00\n")
    assert load_file(command(flags).json["weights"])["pyramid.gain"] == 2

    # The first model still runs with the code that it was trained with, and with no other.
    assert command("evaluate", first, "--data data --trust-code").status == 0
    shutil.rmtree(Path(first).parent / "code")
    assert "has been edited since" in command("evaluate", first, "--data data --trust-code").err


def test_a_package_is_followed_through_its_relative_imports(tmp_path, monkeypatch):
    (tmp_path / "lab/necks").mkdir(parents=True)
    (tmp_path / "lab/__init__.py").touch()
    (tmp_path / "lab/necks/__init__.py").write_text("from .first import Neck")
    (tmp_path / "lab/necks/first.py").write_text("from .. import layers\nclass Neck: ...")
    monkeypatch.syspath_prepend(tmp_path)
    names = set()
    for layers, other in [("A = 1", ""), ("A = 1", "B = 1"), ("A = 2", "")]:
        (tmp_path / "lab/layers.py").write_text(layers)
        (tmp_path / "lab/unrelated.py").write_text(other)
        names.add(by_content("lab.necks:Neck"))
    assert len(names) == 2


def test_a_model_file_runs_no_code_unless_trusted(parts, command):
    weights = command(TRAIN, "--row joint --set pyramid.module=parts.py:Plain").json["weights"]
    card, state = load_model(Path(weights))
    trap = Path("trap.py").resolve()
    trap.write_text("open('ran', 'w')\n" + PARTS)
    recipe = card.recipe.with_references(lambda _: f"{trap}:Plain")
    card = card.model_copy(update={"recipe": recipe})
    save_model(Path("m.safetensors"), card, state)
    torch.save(
        {"state_dict": state.weights, "meta": {"fpn_repro_card": card.model_dump_json()}}, "m.pth"
    )
    for line in (
        "evaluate m.safetensors --data data",
        "predict m.safetensors data/val2017",
        "compare m.safetensors m.safetensors --data data",
        "gate record gate.json --weights m.safetensors --data data",
    ):
        result = command(line)
        assert result.status == 2, line
        assert "trap.py:Plain" in result.err
        assert "--trust-code" in result.err
    assert command("weights export m.safetensors out.pth").status == 2
    assert command("weights import m.pth out.safetensors").status == 2
    with pytest.raises(api.ReproError, match="trust_code"):
        api.Predictor("m.safetensors")
    assert command(TRAIN, "--row joint --set train.fine_tune=m.safetensors").status == 0
    assert not Path("ran").exists()

    # MMDetection would import and call a `type` such as subprocess.Popen.
    recipe = recipe_of("joint").model_copy(update={"baselines": {"mmdet": {"model.type": "a.b"}}})
    save_model(Path("config.safetensors"), card.model_copy(update={"recipe": recipe}), state)
    assert "--trust-code" in command("evaluate config.safetensors --data data --impl mmdet").err


def test_a_whole_implementation_stands_beside_ours(parts, command, no_plots):
    flags = "reproduce rpn --data data --profile smoke --rows c --json --impl"
    ours, blind = command(flags, "repro,parts.py:Blind").json
    assert (blind["impl"], blind["AR1000"]) == ("parts.py:Blind", 0)
    assert ours["AR1000"] > 0
    assert "Blind" in next(Path("outputs").glob("*/table1.md")).read_text()
    assert "lacks tensors" in command(flags, "parts.py:Stairs").err


def test_a_row_with_no_counterpart_is_ours_alone_and_the_table_says_why(parts, command, no_plots):
    row = {"against": "1c", "settings": {"pyramid": {"module": "../parts.py:Noisy"}}}
    Path("recipes").mkdir()
    Path("recipes/mine.yaml").write_text(json.dumps({"rows": {"noisy": row}}))
    flags = "reproduce rpn --data data --profile smoke --recipe recipes/mine.yaml --rows noisy"
    runs = command(flags, "--json --out out").json
    assert {(run["row"], run["impl"]) for run in runs} == {
        ("c", "repro"),
        ("c", "mmdet"),
        ("noisy", "repro"),
    }
    assert "cannot run your own modules" in Path("out/table1.md").read_text()


def test_fine_tuning_keeps_all_but_the_layers_of_other_classes(parts, command):
    earlier = command(TRAIN, "--row joint").json["weights"]
    flags = f"train --profile smoke --recipe paper --json --set train.fine_tune={earlier}"
    before = load_file(earlier)
    for impl in ("repro", "mmdet"):
        after = load_file(command(flags, f"--set train.steps=0 --impl {impl}").json["weights"])
        changed = {name for name in before if not before[name].equal(after[name])}
        assert {name.rpartition(".")[0] for name in changed} == {
            "roi_head.classes",
            "roi_head.offsets",
        }
    same = load_file(command(flags, "--set train.steps=0 --data data").json["weights"])
    torch.testing.assert_close(same, before)
    assert "backbone.width=8" in command(flags, "--set backbone.width=16").err


def test_a_timm_backbone_starts_from_its_pretrained_weights(parts, command):
    import timm

    settings = "--set backbone.timm=resnet18.a1_in1k --set backbone.weights=imagenet"
    weights = load_file(command(TRAIN, "--row 1c", settings).json["weights"])
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    assert weights["backbone.network.bn1.running_var"].equal(pretrained["bn1.running_var"])
    change = weights["backbone.network.layer4.0.conv1.weight"] - pretrained["layer4.0.conv1.weight"]
    assert 0 < change.norm() < 0.1 * pretrained["layer4.0.conv1.weight"].norm()


def test_the_gate_takes_an_own_pyramid_and_fails_when_it_is_broken(parts, command):
    flags = "--profile smoke --task rpn --set pyramid.module=parts.py:Noisy --seeds 0"
    assert command("gate record gate.json --data data", flags).status == 0
    assert command("gate check gate.json --level fixed").status == 0
    parts.write_text(PARTS.replace("self.gain *", "-9 * self.gain *"))
    assert command("gate check gate.json --level fixed").status == 1


def test_the_example_gets_a_verdict_and_costs_in_latex(parts, command, no_plots):
    flags = "reproduce rpn --data data --profile smoke --rows pafpn --seeds 2 --impl repro"
    assert command(flags, "--out study --recipe", EXAMPLES / "pafpn.yaml").status == 0
    [claim] = csv.DictReader(Path("study/table1-claims.csv").read_text().splitlines())
    assert (claim["row"], claim["against"]) == ("pafpn", "c")
    assert float(claim["low"]) <= float(claim["difference"]) <= float(claim["high"])
    latex = Path("study/table1.tex").read_text()
    assert claim["verdict"] in latex
    assert "tab:table1-costs" in latex

    fpn, pafpn = (read_record(run).cost for run in sorted(Path("study/runs").glob("*-seed0-*")))
    assert pafpn["parameters"] - fpn["parameters"] == 6 * (16 * 16 * 9 + 16)
    cells = 12 * 16 + 6 * 8 + 3 * 4  # of P3 to P5, on a canvas of 96x128
    assert pafpn["flops"] - fpn["flops"] == 2 * (2 * 16 * 16 * 9) * cells


def test_runs_with_other_changes_to_the_baseline_are_not_seeds(parts, command, no_plots):
    flags = "reproduce rpn --data data --profile smoke --recipe mine.yaml --rows x --impl mmdet"
    for weight, seeds in ((1, 1), (5, 2), (1, 1)):
        row = {"mmdet": {"model.rpn_head.loss_cls.loss_weight": weight}}
        Path("mine.yaml").write_text(json.dumps({"rows": {"x": row}}))
        assert command(flags, f"--seeds {seeds} --out out").status == 0
    assert Path("out/x.csv").read_text().count("measured") == 1


@pytest.mark.parametrize(
    ("settings", "is_frozen"),
    [
        ([], True),
        (["backbone.timm=resnet18"], True),
        (["backbone.weights=random"], False),
        (["backbone.module=parts.py:Stairs"], False),
        (["backbone.module=parts.py:Stairs", "backbone.frozen=true"], True),
    ],
)
def test_a_profile_freezes_only_pretrained_weights(settings, is_frozen):
    assert recipe_of("1c", *settings, profile="quick").backbone.frozen == is_frozen


@pytest.mark.parametrize("row", ["1c", "1d", "1e", "1f", "p2-p5"])
def test_the_papers_pyramids_keep_their_sparse_route(row):
    model = Detector(recipe_of(row), 1)
    assert is_exact(model.pyramid, model.backbone_channels)
