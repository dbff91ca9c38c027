"""Trains and tests MMDetection from its stock config, with none of our data, config or engine code."""

from baselines.mmdetection import operators  # isort: skip

import json
from pathlib import Path

import mmdet
from mmengine import Config
from mmengine.runner import Runner


def train_and_test(data, folder, changes, short_side, long_side, steps):
    """Returns the checkpoint that its Runner saved, and the COCO result file of its own test loop."""
    config = Config.fromfile(
        Path(mmdet.__file__).parent / ".mim/configs/faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
    )
    truth = data / "annotations/instances_val2017.json"
    classes = [category["name"] for category in json.loads(truth.read_bytes())["categories"]]
    for loader in (config.train_dataloader, config.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(data_root=str(data), metainfo={"classes": classes})
        next(step for step in loader.dataset.pipeline if step["type"] == "Resize")["scale"] = (
            long_side,
            short_side,
        )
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
                "outfile_prefix": str(folder / "own"),
            },
            **dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator"]),
            **changes,
        }
    )
    runner = Runner.from_cfg(config)
    runner.train()
    runner.test()
    return folder / f"iter_{steps}.pth", folder / "own.bbox.json"
