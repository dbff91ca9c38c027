"""Trains and tests MMDetection from its stock config, with none of our code."""

from baselines.mmdetection import operators  # isort: skip

import json
from pathlib import Path

import mmdet
from mmengine import Config
from mmengine.runner import Runner


def stock_config(name="faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"):
    return Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / name)


def train_and_test(data, folder, changes, short_side, long_side, steps):
    """Returns the checkpoint that its Runner saved, and the result file of its test loop."""
    config = stock_config()
    truth = data / "annotations/instances_val2017.json"
    classes = [category["name"] for category in json.loads(truth.read_bytes())["categories"]]
    for loader in (config.train_dataloader, config.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(data_root=str(data), metainfo={"classes": classes})
        [resize] = [step for step in loader.dataset.pipeline if step["type"] == "Resize"]
        resize["scale"] = (long_side, short_side)
    config.merge_from_dict(
        {
            "work_dir": str(folder),
            "log_level": "ERROR",
            "randomness": {"seed": 0},
            "model.backbone.init_cfg": None,
            "model.roi_head.bbox_head.num_classes": len(classes),
            "model.roi_head.bbox_roi_extractor.roi_layer.use_torchvision": not operators.COMPILED,
            "train_cfg": {"_delete_": True, "type": "IterBasedTrainLoop", "max_iters": steps},
            "default_hooks.checkpoint": {"by_epoch": False, "interval": steps},
            "log_processor.by_epoch": False,
            "test_evaluator": {
                "ann_file": str(truth),
                "format_only": True,
                "outfile_prefix": str(folder / "theirs"),
            },
            **dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator"]),
            **changes,
        }
    )
    runner = Runner.from_cfg(config)
    runner.train()
    runner.test()
    return folder / f"iter_{steps}.pth", folder / "theirs.bbox.json"
