"""Weights from and to other projects."""

from baselines.mmdetection import implementation  # noqa: F401  # isort: skip

import json

import pytest
import torch
import torchvision
from helpers import coco_file, recipe_of, share_alike, write_dataset, write_json
from mmdet.datasets import CocoDataset
from mmdet.registry import MODELS
from mmengine import ConfigDict
from stock_mmdetection import stock_config, train_and_test

from baselines.mmdetection.config import model_config
from baselines.mmdetection.config_settings import numbers_classes_by_list, settings_of
from baselines.mmdetection.config_text import parse_config
from repro.backend.card import load_card
from repro.backend.checkpoint import load_model
from repro.backend.foreign import read_foreign
from repro.errors import UnsupportedError
from repro.harness.imported_classes import listed_names
from repro.runs.imagenet import backbone_file

SMALL = {
    "model.backbone.depth": 18,
    "model.backbone.base_channels": 8,
    "model.neck.in_channels": [8, 16, 32, 64],
    "model.neck.out_channels": 16,
    "model.rpn_head.in_channels": 16,
    "model.rpn_head.feat_channels": 16,
    "model.roi_head.bbox_roi_extractor.out_channels": 16,
    "model.roi_head.bbox_head.in_channels": 16,
    "model.roi_head.bbox_head.fc_out_channels": 32,
    # Nothing below is what any recipe or profile of ours has.
    "model.rpn_head.anchor_generator.scales": [3],
    "model.rpn_head.anchor_generator.ratios": [0.7, 1.6],
    "model.rpn_head.anchor_generator.center_offset": 0.25,
    "model.roi_head.bbox_roi_extractor.finest_scale": 12,
    "model.roi_head.bbox_head.bbox_coder.target_stds": [0.2, 0.2, 0.3, 0.3],
    "model.test_cfg.rpn.nms_pre": 150,
    "model.test_cfg.rpn.nms.iou_threshold": 0.6,
    "model.test_cfg.rpn.max_per_img": 90,
    "model.test_cfg.rcnn.nms.iou_threshold": 0.45,
    "model.test_cfg.rcnn.max_per_img": 60,
}


# How configs looked in 2020: each file after its path, and test settings beside the model.
CONFIG_OF_2020 = """/home/me/configs/_base_/model.py
model = dict(type='FasterRCNN', backbone=dict(type='ResNet', depth=18, style='pytorch'),
    rpn_head=dict(anchor_generator=dict(scales=[8], ratios=[1, 2], strides=[4, 8, 16, 32, 64])))
test_cfg = dict(rpn=dict(nms_pre=500, max_num=70, nms_thr=0.6),
    rcnn=dict(score_thr=0.1, nms=dict(type='nms', iou_thr=0.4), max_per_img=50))
/home/me/configs/mine.py
_base_ = ['_base_/model.py']
model = dict(backbone=dict(style='caffe'), rpn_head=dict(anchor_generator=dict(scales=[3])))
data_root = 'data/'
norm = dict(mean=[103.530, 116.280, 123.675], std=[1.0, 1.0, 1.0], to_rgb=False)
steps = [dict(type='LoadImageFromFile'), dict(type='MultiScaleFlipAug', img_scale=(200, 120),
    flip=False, transforms=[dict(type='Resize', keep_ratio=True), dict(type='Normalize', **norm)])]
data = dict(test=dict(ann_file=data_root + 'val.json', pipeline=steps))
"""


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """The data, a checkpoint that MMDetection trained on it, and that model's results."""
    folder = tmp_path_factory.mktemp("stock")
    data = write_dataset(folder / "data")
    return data, *train_and_test(data, folder, SMALL, 112, 150, steps=3)


@pytest.fixture
def checkpoint(stock):
    """The content of that checkpoint, to be edited."""
    tensors, meta = read_foreign(stock[1])
    return {"state_dict": tensors, "meta": {key: meta[key] for key in ("cfg", "dataset_meta")}}


@pytest.fixture
def import_(command, tmp_path):
    def run(content, *flags, zipped=True):
        torch.save(content, tmp_path / "edited.pth", _use_new_zipfile_serialization=zipped)
        return command("weights import edited.pth model.safetensors", *flags)

    return run


@pytest.mark.parametrize("flags", ["", "--profile smoke --recipe paper"])
def test_an_imported_checkpoint_gives_mmdetections_predictions(flags, stock, command, tmp_path):
    data, checkpoint_file, their_results = stock
    result = command("weights import", checkpoint_file, "model.safetensors --data", data, flags)
    assert (result.status, result.err) == (0, "")
    assert command("evaluate model.safetensors --out out --data", data).status == 0

    assert share_alike(tmp_path / "out/results.json", their_results) == 1


def test_settings_that_the_user_wrote_win_over_the_config(checkpoint, import_, tmp_path):
    checkpoint["meta"]["cfg"] = checkpoint["meta"]["cfg"].replace("'RoIAlign'", "'RoIPool'")
    (tmp_path / "mine.yaml").write_text("{extends: 1x, settings: {roi: {detections: 7}}}")
    flags = "--recipe mine.yaml --set input.short_side=64 --set input.object_scale=2"

    assert "name roi.pooling with --set" in import_(checkpoint, flags).err
    assert import_(checkpoint, flags, "--set roi.pooling=max").status == 0

    recipe = load_card(tmp_path / "model.safetensors").recipe
    assert (recipe.input.short_side, recipe.input.long_side) == (64, 150)
    assert (recipe.roi.detections, recipe.roi.pooling) == (7, "max")
    assert recipe.anchor_sizes(2) == (12,)


def test_a_mistyped_setting_is_named(checkpoint, import_):
    assert "Did you mean 'input.short_side'" in import_(checkpoint, "--set inptu.short_side=9").err


def test_a_checkpoint_in_the_format_of_2020(checkpoint, import_, tmp_path):
    checkpoint["meta"] = {"CLASSES": ("cat", "dog"), "config": CONFIG_OF_2020}
    assert import_(checkpoint, zipped=False).status == 0

    card, state = load_model(tmp_path / "model.safetensors")
    recipe = card.recipe
    assert (card.classes, recipe.backbone.style) == (["cat", "dog"], "msra")
    assert (recipe.input.short_side, recipe.input.long_side) == (120, 200)
    assert (recipe.anchor_sizes(3), recipe.anchors.ratios) == ((24,), (1, 2))
    assert (recipe.rpn.test_proposals, recipe.rpn.nms_iou, recipe.roi.nms_iou) == (70, 0.6, 0.4)
    name = "backbone.conv1.weight"
    assert torch.equal(state.weights[name], checkpoint["state_dict"][name])


def test_without_a_config_the_assumptions_are_named(checkpoint, import_):
    del checkpoint["meta"]["cfg"]
    result = import_(checkpoint, "--set backbone.style=torchvision --set anchors.ratios=[1,2]")
    assert result.status == 0
    for words in ("its anchors", "its image size", "import again with --data"):
        assert words in result.err


def with_categories(folder, categories):
    """Annotations with boxes of the ids 1 and 2, and these (id, name) in this order."""
    content = coco_file([(60, 80, [(5, 5, 30, 20, 1), (40, 20, 25, 35, 2)])])
    content["categories"] = [{"id": id_, "name": name} for id_, name in categories]
    return write_json(folder / "train.json", content)


@pytest.mark.parametrize(
    ("categories", "listed"),
    [
        ([(1, "nut"), (2, "bolt")], ("bolt", "nut")),
        ([(2, "nut"), (1, "bolt")], ("bolt", "nut")),
        ([(0, "parts"), (1, "nut"), (2, "bolt")], ("nut", "bolt")),
        ([(0, "parts"), (1, "nut"), (2, "bolt")], ("nut", "parts")),
        ([(2, "hex_nut"), (1, "hex nut")], ("hex nut", "hex_nut")),
    ],
)
def test_classes_are_numbered_as_mmdetection_numbers_them(
    categories, listed, checkpoint, import_, tmp_path
):
    annotations = with_categories(tmp_path / "data", categories)
    checkpoint["meta"]["dataset_meta"] = {"classes": listed}
    assert import_(checkpoint, "--data data").status == 0

    dataset = CocoDataset(
        ann_file=str(annotations), metainfo={"classes": listed}, data_prefix={"img": ""}
    )
    their_ids = dataset.cat_ids
    card = load_card(tmp_path / "model.safetensors")
    assert [json.loads(id_) for id_ in card.class_ids] == their_ids
    assert card.classes == [dict(categories)[id_] for id_ in their_ids]


def test_underscores_stand_for_spaces(checkpoint, import_, tmp_path):
    with_categories(tmp_path / "data", [(1, "traffic light"), (2, "stop sign")])
    checkpoint["meta"]["dataset_meta"] = {"classes": ("traffic_light", "stop_sign")}
    assert import_(checkpoint, "--data data").status == 0
    assert load_card(tmp_path / "model.safetensors").classes == ["traffic light", "stop sign"]

    coco = list(CocoDataset.METAINFO["classes"])
    assert listed_names({"CLASSES": [name.replace(" ", "_") for name in coco]}) == coco


@pytest.mark.parametrize("parent", ["pets", "cat"])
def test_a_model_with_an_output_for_roboflows_parent(
    parent, checkpoint, import_, command, tmp_path
):
    for file in write_dataset(tmp_path / "data").glob("annotations/*.json"):
        content = json.loads(file.read_text())
        children = [category | {"supercategory": parent} for category in content["categories"]]
        content["categories"] = [{"id": 0, "name": parent, "supercategory": "none"}, *children]
        write_json(file, content)
    tensors = checkpoint["state_dict"]
    for layer, rows in (("fc_cls", 1), ("fc_reg", 4)):
        for name in (f"roi_head.bbox_head.{layer}.{part}" for part in ("weight", "bias")):
            tensors[name] = torch.cat([tensors[name][:rows], tensors[name]])
    checkpoint["meta"]["dataset_meta"] = {"classes": (parent, "cat", "dog")}

    assert import_(checkpoint, "--data data").status == 0
    assert load_card(tmp_path / "model.safetensors").class_ids == ["0", "1", "2"]
    assert command("evaluate model.safetensors --data data").status == 0


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ("joint", "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"),
        ("1c", "rpn/rpn_r50_fpn_1x_coco.py"),
    ],
)
def test_the_stock_configs_read_as_the_1x_recipe(row, name):
    settings = settings_of(parse_config(stock_config(name).pretty_text))
    recipe = recipe_of(row, profile="full", recipe="1x").model_dump(mode="json")
    assert len(settings) >= 12
    for setting, value in settings.items():
        section, key = setting.split(".")
        assert recipe[section][key] == value


@pytest.mark.parametrize("sizes", ["[8,16,32,64,128]", "[9,20,30,70,100]"])
def test_reading_a_config_undoes_writing_it(sizes):
    recipe = recipe_of("joint", f"anchors.sizes={sizes}", "backbone.style=msra")
    settings = settings_of(parse_config(f"model = {model_config(recipe, 2)}"))
    assert settings.pop("anchors.sizes") == [size / 4 for size in recipe.anchors.sizes]
    for setting, value in settings.items():
        section, key = setting.split(".")
        assert recipe.model_dump(mode="json")[section][key] == value


def test_voc_data_sets_number_classes_by_the_list():
    voc = stock_config("pascal_voc/faster-rcnn_r50_fpn_1x_voc0712.py")
    assert numbers_classes_by_list(parse_config(voc.pretty_text))
    assert not numbers_classes_by_list(parse_config(stock_config().pretty_text))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("model = dict(rpn_head=dict(anchor_generator=dict(type='LegacyAnchorGenerator')))", "Leg"),
        ("model = dict(rpn_head=dict(anchor_scales=[8]))", "MMDetection 1.x"),
        ("model = dict(rpn_head=dict(anchor_generator=dict(scales=[1,2], strides=[4,8])))", "2 an"),
        ("model = dict(rpn_head=dict(anchor_generator=dict(scales=f(), strides=[4])))", "by code"),
        ("model = dict(backbone=dict(dilations=(1, 1, 1, 2)))", "dilations"),
        ("model = dict(backbone=dict(), data_preprocessor=dict(bgr_to_rgb=True))", "by mean"),
        ("model = dict(neck=[dict(type='FPN'), dict(type='BFP')])", "neck"),
        ("model = dict(neck=dict(upsample_cfg=dict(mode='bilinear')))", "bilinear"),
        ("test_cfg = dict(rcnn=dict(nms=dict(type='soft_nms')))", "soft_nms"),
        ("test_pipeline = [dict(type='Resize', scale=(64, 64))]", "test pipeline has"),
        ("test_pipeline = [dict(type='LoadImageFromFile')]", "one scale"),
    ],
)
def test_what_our_model_cannot_do_is_refused(config, message):
    with pytest.raises(UnsupportedError, match=message):
        settings_of(parse_config(config))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("a = " + "[" * 5000, "nested too deeply"),
        ("a = 1\n" + "a = [a, a]\n" * 100, "more than 200,000 values"),
        ("#" * 2**21, "longer than"),
        ("model = dict()\nmodel.update(neck=None)", "line 2"),
    ],
    ids=["deep", "doubling", "long", "code"],
)
def test_a_config_that_cannot_be_known_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        parse_config(config)


def test_a_config_is_never_run(checkpoint, import_, tmp_path):
    checkpoint["meta"]["cfg"] += "\nimport os\nwork_dir = os.makedirs('ran')"
    assert import_(checkpoint).status == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_an_imported_resnet_18_trained_on_real_images_keeps_its_ap(real_data, command, tmp_path):
    data = real_data / "bccd"
    imagenet = tmp_path / "imagenet.pth"
    torch.save(read_foreign(backbone_file(recipe_of("1c", profile="quick").backbone))[0], imagenet)
    changes = {
        "model.backbone.depth": 18,
        "model.backbone.init_cfg": {"type": "Pretrained", "checkpoint": str(imagenet)},
        "model.neck.in_channels": [64, 128, 256, 512],
        "model.rpn_head.anchor_generator.scales": [4],
        "model.roi_head.bbox_roi_extractor.finest_scale": 28,
        "model.train_cfg.rcnn.sampler.num": 128,
        "model.test_cfg.rpn.max_per_img": 300,
        "optim_wrapper.optimizer.lr": 0.005,
        "param_scheduler": [
            {"type": "LinearLR", "start_factor": 0.001, "by_epoch": False, "end": 30}
        ],
    }
    checkpoint, their_results = train_and_test(data, tmp_path, changes, 320, 533, steps=100)

    truth = data / "annotations/instances_val2017.json"
    their_ap = command("score", truth, their_results, "--json").json["AP"]
    command("weights import", checkpoint, "model.safetensors")
    imported = command("evaluate model.safetensors --json --data", data).json["AP"]
    print(f"MMDetection's own predictions: {their_ap:.4f} AP; imported: {imported:.4f} AP")
    assert their_ap > 5
    assert imported == pytest.approx(their_ap, abs=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda file: file["state_dict"].pop("neck.fpn_convs.0.conv.bias"),
            "1 missing: pyramid.output.2.bias",
        ),
        (
            lambda file: file["state_dict"].update({"roi_head.mask_head.w": torch.ones(1)}),
            "1 unexpected: roi_head.mask",
        ),
        (
            lambda file: file["meta"].update(dataset_meta={"classes": ["cat"]}),
            "outputs for 2 classes, but 1 are named",
        ),
        (lambda file: file["meta"].pop("cfg"), "which pixels its backbone expects"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(change, message, checkpoint, import_, tmp_path):
    change(checkpoint)
    result = import_(checkpoint)
    assert result.status == 2
    assert message in result.err
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("arguments", ["export a.safetensors m.onnx", "import a.pth m.onnx"])
def test_a_suffix_that_we_do_not_write_is_refused(arguments, command, tmp_path):
    result = command("weights", arguments)
    assert result.status == 2
    assert "writes only" in result.err
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize("row", ["1c", "joint"])
def test_exported_weights_load_into_mmdetection_and_come_back_unchanged(row, command, tmp_path):
    trained = tmp_path / command("train --profile smoke --json --row", row).json["weights"]
    assert command("weights export", trained, "theirs.pth").status == 0
    assert command("weights import theirs.pth back.safetensors").status == 0

    exported = torch.load(tmp_path / "theirs.pth", weights_only=True)
    MODELS.build(ConfigDict(exported["meta"]["model"])).load_state_dict(
        exported["state_dict"], strict=True
    )
    card, state = load_model(trained)
    card_back, state_back = load_model(tmp_path / "back.safetensors")
    assert card == card_back
    torch.testing.assert_close(state.weights, state_back.weights, rtol=0, atol=0)
    assert "exists already" in command("weights export", trained, "theirs.pth").err

    command("weights import theirs.pth changed.safetensors --set rpn.test_proposals=5")
    assert load_card(tmp_path / "changed.safetensors").recipe.rpn.test_proposals == 5


@pytest.mark.parametrize("row", ["1a", pytest.param("2a", marks=pytest.mark.slow)])
def test_imagenet_weights_from_a_file_reach_the_backbone_and_the_conv5_head(row, command, tmp_path):
    imagenet = torchvision.models.resnet18().state_dict()
    torch.save(imagenet, tmp_path / "r18.pth", _use_new_zipfile_serialization=False)
    settings = (
        "backbone.weights=r18.pth",
        "backbone.style=msra",
        "backbone.width=64",
        "train.steps=0",
    )
    train = "train --profile smoke --json --row", row, *(f"--set {setting}" for setting in settings)

    weights = load_model(command(*train).json["weights"])[1].weights

    assert torch.equal(weights["backbone.layer3.1.conv2.weight"], imagenet["layer3.1.conv2.weight"])
    if row == "2a":
        name = "layer4.0.conv1.weight"
        assert torch.equal(weights[f"roi_head.{name}"], imagenet[name])
    assert "do not fit" in command(*train, "--set backbone.depth=50").err
