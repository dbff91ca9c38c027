"""Weights from and to other projects."""

from baselines.mmdetection import implementation  # noqa: F401  # isort: skip

import os

import pytest
import torch
import torchvision
from helpers import recipe_of, share_alike, write_dataset
from mmdet.registry import MODELS
from mmengine import ConfigDict
from stock_mmdetection import train_and_test

from repro.backend.checkpoint import load_model
from repro.backend.foreign import read_foreign
from repro.runs.imagenet import backbone_file

SMALL = {
    "model.backbone.depth": 18,
    "model.backbone.base_channels": 8,
    "model.neck.in_channels": [8, 16, 32, 64],
    "model.neck.out_channels": 16,
    "model.rpn_head.in_channels": 16,
    "model.rpn_head.feat_channels": 16,
    "model.rpn_head.anchor_generator.scales": [2],
    "model.roi_head.bbox_roi_extractor.out_channels": 16,
    "model.roi_head.bbox_roi_extractor.finest_scale": 14,
    "model.roi_head.bbox_head.in_channels": 16,
    "model.roi_head.bbox_head.fc_out_channels": 32,
    "model.test_cfg.rpn.max_per_img": 100,
}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    data = write_dataset(folder / "data")
    return data, *train_and_test(data, folder, SMALL, 96, 160, steps=3)


def test_an_imported_checkpoint_gives_mmdetections_own_predictions(stock, command, tmp_path):
    data, checkpoint, own_results = stock
    assert command("weights import", checkpoint, "model.safetensors --profile smoke").status == 0
    assert command("evaluate model.safetensors --out out --data", data).status == 0

    assert share_alike(tmp_path / "out/results.json", own_results) == 1


@pytest.mark.slow
def test_an_imported_resnet_18_trained_on_real_images_keeps_its_ap(real_data, command, tmp_path):
    data, imagenet = real_data / "bccd", tmp_path / "imagenet.pth"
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
    checkpoint, own_results = train_and_test(data, tmp_path, changes, 320, 533, steps=100)

    own = command("score", data / "annotations/instances_val2017.json", own_results, "--json").json[
        "AP"
    ]
    command("weights import", checkpoint, "model.safetensors --profile quick")
    imported = command("evaluate model.safetensors --json --data", data).json["AP"]
    print(f"MMDetection's own predictions: {own:.4f} AP; imported: {imported:.4f} AP")
    assert own > 5
    assert imported == pytest.approx(own, abs=0.05)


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
            "4 of the wrong shape",
        ),
        (lambda file: file["meta"].pop("cfg"), "which pixels its backbone expects"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(change, message, stock, command, tmp_path):
    tensors, meta = read_foreign(stock[1])
    content = {"state_dict": tensors, "meta": {key: meta[key] for key in ("cfg", "dataset_meta")}}
    change(content)
    torch.save(content, tmp_path / "edited.pth")
    result = command("weights import edited.pth model.safetensors --profile smoke")
    assert (result.status, (tmp_path / "model.safetensors").exists()) == (2, False)
    assert message in result.err


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_checkpoint_is_never_run(zipped, command, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save(
        {"state_dict": {}, "meta": MakesAFolder()},
        tmp_path / "a.pth",
        _use_new_zipfile_serialization=zipped,
    )
    assert command("weights import a.pth model.safetensors").status == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("row", ["1c", "joint"])
def test_exported_weights_load_into_mmdetection_and_come_back_unchanged(row, command, tmp_path):
    trained = tmp_path / command("train --profile smoke --json --row", row).json["weights"]
    assert command("weights export", trained, "theirs.pth").status == 0
    assert command("weights import theirs.pth back.safetensors").status == 0

    exported = torch.load(tmp_path / "theirs.pth", weights_only=True)
    MODELS.build(ConfigDict(exported["meta"]["model"])).load_state_dict(
        exported["state_dict"], strict=True
    )
    (card, state), (card_back, state_back) = (
        load_model(trained),
        load_model(tmp_path / "back.safetensors"),
    )
    assert card == card_back
    torch.testing.assert_close(state.weights, state_back.weights, rtol=0, atol=0)
    assert "exists already" in command("weights export", trained, "theirs.pth").err


@pytest.mark.parametrize("row", ["1a", "2a"])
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
    assert row == "1a" or torch.equal(
        weights["roi_head.layer4.0.conv1.weight"], imagenet["layer4.0.conv1.weight"]
    )
    assert "do not fit" in command(*train, "--set backbone.depth=50").err
