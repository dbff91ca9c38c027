import math
from importlib import util
from pathlib import Path

import mmengine
import pytest
from helpers import recipe_of
from hypothesis import example, given
from hypothesis import strategies as st

from baselines.mmdetection.config import dataset_config, model_config, optimiser_config
from baselines.mmdetection.limits import caveat
from repro.errors import InputError, UnsupportedError
from repro.settings.catalog import Catalog, setting_names
from repro.settings.changes import differences, is_whole_protocol, model_changes, values_of
from repro.settings.recipe import Recipe, Train

STOCK = Path(util.find_spec("mmdet").origin).parent / ".mim" / "configs"


def test_the_papers_schedules():
    rpn, detector = (recipe_of(row, profile="full").train for row in ("1c", "2c"))
    assert (rpn.steps, rpn.decay_steps, detector.steps, detector.decay_steps) == (
        40_000,
        [30_000],
        80_000,
        [60_000],
    )
    assert (rpn.batch, rpn.momentum, rpn.weight_decay) == (16, 0.9, 0.0001)
    assert [rpn.rate_at(step) for step in (0, 499, 29_999, 30_000)] == pytest.approx(
        [0.02 / 3, 0.02, 0.02, 0.002]
    )


def test_every_setting_of_the_paper_recipe_says_where_it_comes_from():
    paper = Catalog.load().base
    assert sorted([*paper.stated, *paper.inferred, *paper.departures]) == sorted(
        setting_names(paper.settings)
    )


@pytest.mark.parametrize("profile", ["smoke", "tiny", "small", "demo", "quick", "full"])
@pytest.mark.parametrize("recipe", ["paper", "1x"])
def test_every_row_resolves(recipe, profile):
    catalog = Catalog.load(recipe, profile)
    assert {catalog.recipe(row).task for row in catalog.rows} == {"rpn", "fast", "faster"}


@pytest.mark.parametrize(
    ("row", "stock_file"),
    [("joint", "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"), ("1c", "rpn/rpn_r50_fpn_1x_coco.py")],
)
def test_1x_is_mmdetections_stock_config(row, stock_file):
    stock, recipe = (
        mmengine.Config.fromfile(STOCK / stock_file).to_dict(),
        recipe_of(row, recipe="1x", profile="full"),
    )
    model = model_config(recipe, 80)

    # We spell out some defaults, and the run spec supplies the ImageNet weights.
    assert model["backbone"].pop("base_channels") == 64
    assert (model["backbone"].pop("strides"), model["backbone"].pop("dilations")) == (
        (1, 2, 2, 2),
        (1, 1, 1, 1),
    )
    assert model["rpn_head"]["anchor_generator"].pop("center_offset") == 0
    assert stock["model"]["backbone"].pop("init_cfg")["checkpoint"] == "torchvision://resnet50"
    if row == "joint":
        assert model["roi_head"]["bbox_roi_extractor"].pop("finest_scale") == 56
    else:
        del model["train_cfg"]["rpn_proposal"]  # only for storing proposals
        assert model["train_cfg"]["rpn"]["assigner"].pop("match_low_quality") is True
    # Without canvas aspects, our preprocessor adds no padding to the stock one's.
    assert (model["data_preprocessor"].pop("type"), recipe.input.canvas_aspects) == (
        "CanvasPreprocessor",
        None,
    )
    del stock["model"]["data_preprocessor"]["type"]
    assert model == stock["model"]

    loader = stock["train_dataloader"]
    assert (loader["batch_size"], stock["auto_scale_lr"]["base_batch_size"]) == (
        recipe.train.images_per_loss,
        16,
    )
    assert loader["dataset"]["filter_cfg"]["filter_empty_gt"]
    load, annotations, resize, flip, _ = loader["dataset"]["pipeline"]
    ours = dataset_config(recipe, Path(), None, training=True)["pipeline"]
    assert (ours[0] | {"backend_args": None, "type": "LoadImageFromFile"}, ours[1:3]) == (
        load,
        [annotations, resize],
    )
    assert flip["prob"] == recipe.input.flip_probability
    assert stock["test_dataloader"]["dataset"]["pipeline"][1] == resize

    # The stock schedule is in epochs, on eight GPUs.
    per_epoch, (warm_up, decay) = math.ceil(117_266 / 16), stock["param_scheduler"]
    assert optimiser_config(recipe)["optim_wrapper"] == stock["optim_wrapper"] | {
        "accumulative_counts": 8
    }
    assert (recipe.train.batch, recipe.train.steps) == (
        16,
        stock["train_cfg"]["max_epochs"] * per_epoch,
    )
    assert recipe.train.decay_steps == [epoch * per_epoch for epoch in decay["milestones"]]
    assert optimiser_config(recipe)["param_scheduler"][1]["gamma"] == decay["gamma"]
    assert (recipe.train.warmup_from, recipe.train.warmup_steps) == (
        warm_up["start_factor"],
        warm_up["end"],
    )


def test_a_recipe_file_wins_over_the_profile_and_can_add_rows(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: 1x\nsettings: {train: {steps: 7, rate: 1e-3}}\n"
        "rows: {square: {table: mine, settings: {anchors: {ratios: [1]}}}}",
        encoding="utf-8-sig",
    )
    recipe = Catalog.load(str(tmp_path / "mine.yaml"), "demo", ["train.steps=9"]).recipe("square")
    assert (recipe.train.steps, recipe.train.rate, recipe.anchors.ratios, recipe.roi.pooling) == (
        9,
        1e-3,
        (1,),
        "align",
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set train.step=3", "Did you mean 'train.steps'"),
        ("--set steps=3", "section.setting=value"),
        ("--set train.steps=-1", "train.steps: Input should be greater"),
        ("--set train.rate=.nan", "finite"),
        ("--set train.batch=3", "multiple of train.images_per_loss"),
        ("--set anchors.sizes=[1", "not valid YAML"),
        ("--set backbone.weights=r50.pth", "need backbone.style too"),
        ("--set backbone.weights=r50.pth --set backbone.style=msra", "there is no file"),
        ("--set backbone.weights=imagenet", "backbone.width=64"),
        ("--rows g", "Unknown row 'g'"),
        ("--impl mmdetection", "Did you mean 'mmdet'"),
        ("--recipe papr", "Did you mean 'paper'"),
        ("--recipe twice.yaml", "'train' is repeated"),
        ("--profile ful", "Did you mean 'full'"),
        ("--device gpu", "auto, cpu, cuda"),
        ("--data nowhere", "nowhere does not exist"),
    ],
)
def test_bad_settings_are_refused_before_any_work(flags, message, command, launched, tmp_path):
    (tmp_path / "twice.yaml").write_text("settings:\n  train: {steps: 1}\n  train: {rate: 1}")
    result = command("reproduce rpn --profile smoke", flags)
    assert (result.status, launched) == (2, [])
    assert message in result.err


@pytest.mark.parametrize(
    ("profile", "overrides", "whole"),
    [
        ("full", [], True),
        ("full", ["backbone.weights=msra.pth", "backbone.style=msra"], True),
        ("full", ["train.steps=3"], False),
        ("full", ["backbone.weights=random"], False),
        ("full", ["rpn.nms_iou=0.7"], True),
        ("quick", [], False),
    ],
)
def test_only_the_whole_protocol_compares_with_published_numbers(profile, overrides, whole):
    assert is_whole_protocol(Catalog.load("paper", profile, overrides), "2c") == whole


def test_a_new_setting_passes_neither_as_the_papers_nor_as_translated():
    class NewTrain(Train):
        gradient_clip: float = 1.0

    class NewRecipe(Recipe):
        train: NewTrain

    usual = recipe_of("1c")
    recipe = NewRecipe.model_validate(usual.model_dump())
    changes = differences(values_of(recipe), values_of(usual))
    assert model_changes(changes) == {"train.gradient_clip": 1.0}
    with pytest.raises(UnsupportedError, match=r"no translation of train\.gradient_clip"):
        caveat(recipe)


@pytest.mark.parametrize("link", ["[*{0}, *{0}]", "{{<<: [*{0}, *{0}]}}"])
@pytest.mark.parametrize("flag", ["--recipe", "--anchors"])
def test_aliases_that_multiply_are_refused(flag, link, command, tmp_path):
    lines = [f"a{n}: &a{n} {link.format(f'a{n - 1}')}" for n in range(1, 60)]
    (tmp_path / "bomb.yaml").write_text("\n".join(["a0: &a0 {k: 1}", *lines]))
    result = command("reproduce rpn --profile smoke", flag, "bomb.yaml")
    assert (result.status, "over 100,000 values" in result.err) == (2, True)


@given(st.text("0123456789-+_.:bxoe!&*[]{}, ", max_size=12))
@example("2026-13-45")
@example("0b_")
@example("0100")
@example("1:30")
@example("!!bool maybe")
@example("&a [*a]")
def test_a_number_of_steps_is_read_as_written_or_refused(text):
    try:
        steps = recipe_of("1c", f"train.steps={text}").train.steps
    except InputError:
        return
    assert set(text) & set("!&") or steps == float(text.replace("_", ""))
