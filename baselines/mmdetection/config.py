"""A recipe, translated into an MMDetection config. This module does not import MMDetection.

The config is plain data. Of the user's text it holds only the paths of stored splits, and a row's
`mmdet:` changes.
"""

from pathlib import Path
from typing import Any

from baselines.mmdetection.limits import caveat, has_stock_neck
from repro.errors import InputError, unknown
from repro.settings.recipe import PIXEL_STATISTICS, TOP_LEVEL, Recipe

Config = dict[str, Any]
# With a floor of exactly 0, every anchor would tie as the best of an object that none overlaps.
_LEAST_OVERLAP = 1e-30
_CHANGEABLE = ("model", "optim_wrapper")


def model_config(recipe: Recipe, class_count: int) -> Config:
    caveat(recipe)
    mean, deviation = PIXEL_STATISTICS[recipe.backbone.style]
    model: Config = {
        "type": {"rpn": "RPN", "fast": "FastRCNN", "faster": "FasterRCNN"}[recipe.task],
        "data_preprocessor": {
            "type": "CanvasPreprocessor",
            "mean": list(mean),
            "std": list(deviation),
            "bgr_to_rgb": recipe.backbone.style == "torchvision",
            "pad_size_divisor": 32,
        },
        "backbone": _backbone(recipe),
        "neck": _neck(recipe) if recipe.pyramid.enabled else None,
        "train_cfg": {},
        "test_cfg": {},
    }
    rpn, roi = recipe.rpn, recipe.roi
    if recipe.has_rpn:
        model["rpn_head"] = _rpn_head(recipe)
        model["train_cfg"]["rpn"] = {
            "assigner": _assigner(
                rpn.positive_iou, rpn.negative_iou, max(rpn.best_anchor_floor, _LEAST_OVERLAP)
            ),
            "sampler": _sampler(rpn.samples, rpn.positive_fraction, add_objects=False),
            "allowed_border": -1,
            "pos_weight": -1,
            "debug": False,
        }
        model["train_cfg"]["rpn_proposal"] = _proposals(
            rpn.train_candidates, rpn.train_proposals, rpn.nms_iou
        )
        model["test_cfg"]["rpn"] = _proposals(rpn.test_candidates, rpn.test_proposals, rpn.nms_iou)
    if recipe.has_roi_head:
        model["roi_head"] = _roi_head(recipe, class_count)
        model["train_cfg"]["rcnn"] = {
            "assigner": _assigner(
                roi.positive_iou, roi.positive_iou, roi.positive_iou, best_matches=False
            ),
            "sampler": _sampler(roi.samples, roi.positive_fraction, add_objects=True),
            "pos_weight": -1,
            "debug": False,
        }
        nms = {"type": "nms", "iou_threshold": roi.nms_iou}
        model["test_cfg"]["rcnn"] = {
            "score_thr": roi.score_floor,
            "nms": nms,
            "max_per_img": roi.detections,
        }
    return with_rows_changes({"model": model}, recipe)["model"]


def with_rows_changes(config: Config, recipe: Recipe) -> Config:
    """Applies those of a row's `mmdet:` changes, by dotted path, that are to these sections."""
    for path, value in recipe.baselines.get("mmdet", {}).items():
        *parents, key = path.split(".")
        if not parents or parents[0] not in _CHANGEABLE:
            raise InputError(
                f"mmdet: {path} must begin with {' or '.join(f'{name}.' for name in _CHANGEABLE)}"
            )
        if parents[0] not in config:
            continue
        section = config
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                raise unknown(f"section in mmdet: {path}:", parent, section)
            section = section[parent]
        section[key] = value
    return config


def iterations_per_step(recipe: Recipe, ranks: int) -> int:
    return -(-recipe.train.groups // ranks)


def optimiser_config(recipe: Recipe, ranks: int = 1) -> Config:
    """MMEngine's iteration is one group of images. A step accumulates the gradients of several."""
    train, per_step = recipe.train, iterations_per_step(recipe, ranks)
    decay = {
        "type": "MultiStepLR",
        "milestones": [step * per_step for step in train.decay_steps],
        "gamma": 0.1,
    }
    schedulers: list[Config] = [{**decay, "by_epoch": False, "end": max(train.steps, 1) * per_step}]
    if train.warmup_steps > 1:
        # Only the rate at a step's last iteration is used, so the ramp runs between those.
        span = {"begin": per_step - 1, "end": train.warmup_steps * per_step}
        schedulers.insert(
            0, {"type": "LinearLR", "start_factor": train.warmup_from, "by_epoch": False, **span}
        )
    kinds: dict[str, Config] = {
        "sgd": {"type": "SGD", "momentum": train.momentum},
        "adamw": {"type": "AdamW", "betas": (train.momentum, 0.999)},
    }
    optimiser = {**kinds[train.optimiser], "lr": train.rate, "weight_decay": train.weight_decay}
    wrapper: Config = {
        "type": "OptimWrapper",
        "optimizer": optimiser,
        "accumulative_counts": per_step,
    }
    if train.clip_norm:
        wrapper["clip_grad"] = {"max_norm": train.clip_norm}
    if (train.bias_rate_factor, train.bias_decay_factor) != (1, 1):
        factors = {
            "bias_lr_mult": train.bias_rate_factor,
            "bias_decay_mult": train.bias_decay_factor,
        }
        wrapper["paramwise_cfg"] = {**factors, "norm_decay_mult": 1.0}
    loop = {"type": "IterBasedTrainLoop", "max_iters": train.steps * per_step}
    config = {"optim_wrapper": wrapper, "param_scheduler": schedulers, "train_cfg": loop}
    return with_rows_changes(config, recipe)


def dataset_config(
    recipe: Recipe, split: Path, proposals: Path | None, *, training: bool
) -> Config:
    scale = (recipe.input.long_side, recipe.input.short_side)
    geometry: list[Config] = [{"type": "Resize", "scale": scale, "keep_ratio": True}]
    loading: list[Config] = [{"type": "LoadAnnotatedImage"}]
    if training:
        loading.append({"type": "LoadAnnotations", "with_bbox": True})
        geometry.append({"type": "PlannedFlip"})
    if proposals:
        loading.append({"type": "LoadProposals"})
        geometry = [{"type": "ProposalBroadcaster", "transforms": geometry}]
    packing = {
        "type": "PackDetInputs",
        "meta_keys": ("img_id", "ori_shape", "img_shape", "scale_factor", "canvas"),
    }
    return {
        "type": "StoredSplit",
        "ann_file": str(split),
        "stored_proposals": proposals and str(proposals),
        "proposal_count": recipe.rpn.train_proposals if training else recipe.rpn.test_proposals,
        "pipeline": [*loading, *geometry, packing],
    }


def _resnet(recipe: Recipe) -> Config:
    backbone = recipe.backbone
    return {
        "depth": backbone.depth,
        "style": "caffe" if backbone.style == "msra" else "pytorch",
        "norm_cfg": {"type": "BN", "requires_grad": backbone.train_norms},
        "norm_eval": True,
    }


def _backbone(recipe: Recipe) -> Config:
    stages = recipe.backbone_top - 1
    return {
        "type": "ResNet",
        **_resnet(recipe),
        "base_channels": recipe.backbone.width,
        "num_stages": stages,
        "strides": (1, 2, 2, 2)[:stages],
        "dilations": (1,) * stages,
        "out_indices": tuple(range(stages)) if recipe.pyramid.enabled else (stages - 1,),
        "frozen_stages": stages if recipe.has_frozen_backbone else 1,
    }


def _neck(recipe: Recipe) -> Config:
    channels = {
        "in_channels": [
            recipe.backbone.channels(level) for level in range(2, recipe.backbone_top + 1)
        ],
        "out_channels": recipe.pyramid.channels,
    }
    if has_stock_neck(recipe):
        return {"type": "FPN", **channels, "num_outs": len(recipe.levels)}
    return {
        "type": "AblatedFPN",
        **channels,
        "outputs": [level - 2 for level in recipe.levels],
        "top_down": recipe.pyramid.top_down,
        "lateral": recipe.pyramid.lateral,
        "frozen": recipe.train.frozen_trunk,
    }


def _rpn_head(recipe: Recipe) -> Config:
    strides = [2**level for level in recipe.rpn.levels]
    sizes = [recipe.anchor_sizes(level) for level in recipe.rpn.levels]
    scales = [
        [size / stride for size in on_level]
        for on_level, stride in zip(sizes, strides, strict=True)
    ]
    if all(on_level == scales[0] for on_level in scales):
        shapes: Config = {"scales": scales[0], "center_offset": recipe.anchors.offset}
    else:
        centres = [(recipe.anchors.offset * stride,) * 2 for stride in strides]
        shapes = {"scales": [1], "base_sizes": [size for [size] in sizes], "centers": centres}
    return {
        "type": "RPNHead",
        "in_channels": recipe.head_channels,
        "feat_channels": recipe.head_channels,
        "anchor_generator": {
            "type": "AnchorGenerator",
            "ratios": list(recipe.anchors.ratios),
            "strides": strides,
            **shapes,
        },
        "bbox_coder": _coder((1, 1, 1, 1)),
        "loss_cls": {"type": "CrossEntropyLoss", "use_sigmoid": True, "loss_weight": 1.0},
        "loss_bbox": _box_loss(recipe.rpn.smooth_l1_beta),
    }


def _roi_head(recipe: Recipe, class_count: int) -> Config:
    roi = recipe.roi
    pooling = (
        {"type": "RoIAlign", "sampling_ratio": 0}
        if roi.pooling == "align"
        else {"type": "CaffeRoIPool"}
    )
    head: Config = {
        "type": "StandardRoIHead",
        "bbox_roi_extractor": {
            "type": "SingleRoIExtractor",
            "roi_layer": {**pooling, "output_size": roi.pooled_side},
            "out_channels": recipe.head_channels,
            "featmap_strides": [2**level for level in roi.levels],
            "finest_scale": 224 * recipe.input.object_scale * 2.0 ** (roi.levels[0] - 4),
        },
    }
    predictor = {
        "roi_feat_size": 7,
        "num_classes": class_count,
        "bbox_coder": _coder(roi.offset_scales),
        "reg_class_agnostic": False,
        "loss_cls": {"type": "CrossEntropyLoss", "use_sigmoid": False, "loss_weight": 1.0},
        "loss_bbox": _box_loss(roi.smooth_l1_beta),
    }
    if roi.head == "2fc":
        layers = {
            "type": "Shared2FCBBoxHead",
            "in_channels": recipe.head_channels,
            "fc_out_channels": roi.fc_width,
        }
        return {**head, "bbox_head": {**layers, **predictor}}
    width = recipe.backbone.width
    conv5 = (
        {"type": "ResLayer"} if width == 64 else {"type": "NarrowResLayer", "base_channels": width}
    )
    layers = {
        "type": "BBoxHead",
        "with_avg_pool": True,
        "in_channels": recipe.backbone.channels(TOP_LEVEL),
    }
    return {
        **head,
        "shared_head": {**conv5, **_resnet(recipe)},
        "bbox_head": {**layers, **predictor},
    }


def _assigner(positive: float, negative: float, floor: float, best_matches: bool = True) -> Config:
    thresholds = {"pos_iou_thr": positive, "neg_iou_thr": negative, "min_pos_iou": floor}
    return {
        "type": "MaxIoUAssigner",
        **thresholds,
        "match_low_quality": best_matches,
        "ignore_iof_thr": -1,
    }


def _sampler(count: int, positive_fraction: float, add_objects: bool) -> Config:
    quota = {"num": count, "pos_fraction": positive_fraction, "neg_pos_ub": -1}
    return {"type": "RandomSampler", **quota, "add_gt_as_proposals": add_objects}


def _proposals(candidates: int, kept: int, iou: float) -> Config:
    return {
        "nms_pre": candidates,
        "max_per_img": kept,
        "nms": {"type": "nms", "iou_threshold": iou},
        "min_bbox_size": 0,
    }


def _coder(scales: tuple[float, ...]) -> Config:
    return {
        "type": "DeltaXYWHBBoxCoder",
        "target_means": [0.0] * 4,
        "target_stds": [float(scale) for scale in scales],
    }


def _box_loss(beta: float) -> Config:
    return {
        **({"type": "SmoothL1Loss", "beta": beta} if beta else {"type": "L1Loss"}),
        "loss_weight": 1.0,
    }
