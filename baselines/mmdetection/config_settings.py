"""An MMDetection config, read back as our settings. This module does not import MMDetection.

Only what decides a model's predictions is read. Where a section leaves a key out, MMDetection's
default holds. Where the whole section is missing, nothing is said about its settings.
"""

import math
import reprlib
from collections.abc import Collection, Iterator
from typing import Any

from repro.errors import UnsupportedError
from repro.settings.recipe import PIXEL_STATISTICS

type Config = dict[str, Any]
type Settings = dict[str, Any]  # by the names that --set takes

_ANCHORS = "model.rpn_head.anchor_generator"
_EXTRACTOR = "model.roi_head.bbox_roi_extractor"
_BOX_HEAD = "model.roi_head.bbox_head"
_STYLES = {"pytorch": "torchvision", "caffe": "msra"}
_POOLINGS = {"RoIAlign": "align", "CaffeRoIPool": "max"}
_HARMLESS_STEPS = (
    *("LoadImageFromFile", "LoadAnnotations", "RandomFlip", "Normalize", "Pad"),
    *("ImageToTensor", "DefaultFormatBundle", "Collect", "PackDetInputs"),
)

# The only values that our model has. Another would change the boxes, though the tensors may fit.
_FIXED: dict[str, list[Any]] = {
    "model.type": ["RPN", "FasterRCNN", "MaskRCNN"],
    "model.backbone.type": ["ResNet"],
    "model.backbone.depth": [18, 50, 101],
    "model.backbone.strides": [[1, 2, 2, 2], [1, 2, 2]],
    "model.backbone.dilations": [[1, 1, 1, 1], [1, 1, 1]],
    "model.backbone.conv_cfg.type": ["Conv", "Conv2d"],
    "model.backbone.norm_cfg.type": ["BN", "BN2d", "SyncBN", "MMSyncBN", "FrozenBN"],
    "model.backbone.norm_cfg.eps": [1e-5],
    "model.neck.type": ["FPN"],
    "model.neck.start_level": [0],
    "model.neck.conv_cfg.type": ["Conv", "Conv2d"],
    "model.neck.act_cfg": [],
    "model.neck.upsample_cfg.mode": ["nearest"],
    "model.rpn_head.type": ["RPNHead"],
    f"{_ANCHORS}.type": ["AnchorGenerator"],
    f"{_ANCHORS}.scale_major": [True],
    "model.rpn_head.bbox_coder.type": ["DeltaXYWHBBoxCoder"],
    "model.rpn_head.bbox_coder.target_means": [[0, 0, 0, 0]],
    "model.rpn_head.bbox_coder.target_stds": [[1, 1, 1, 1]],
    "model.rpn_head.bbox_coder.clip_border": [True],
    "model.rpn_head.bbox_coder.add_ctr_clamp": [False],
    "model.roi_head.type": ["StandardRoIHead"],
    "model.roi_head.shared_head.stride": [2],
    "model.roi_head.shared_head.dilation": [1],
    f"{_EXTRACTOR}.type": ["SingleRoIExtractor"],
    f"{_BOX_HEAD}.cls_predictor_cfg.type": ["Linear"],
    f"{_BOX_HEAD}.reg_predictor_cfg.type": ["Linear"],
    f"{_BOX_HEAD}.reg_class_agnostic": [False],
    f"{_BOX_HEAD}.bbox_coder.type": ["DeltaXYWHBBoxCoder"],
    f"{_BOX_HEAD}.bbox_coder.target_means": [[0, 0, 0, 0]],
    f"{_BOX_HEAD}.bbox_coder.clip_border": [True],
    f"{_BOX_HEAD}.bbox_coder.add_ctr_clamp": [False],
}
# The same, for parts that a user may knowingly exchange for ours by naming the setting.
_EXCHANGEABLE: dict[str, dict[str, list[Any]]] = {
    "roi.pooling": {
        f"{_EXTRACTOR}.roi_layer.type": list(_POOLINGS),
        f"{_EXTRACTOR}.roi_layer.sampling_ratio": [0],
        f"{_EXTRACTOR}.roi_layer.sample_num": [0],
        f"{_EXTRACTOR}.roi_layer.aligned": [True],
        f"{_EXTRACTOR}.roi_layer.pool_mode": ["avg"],
    },
    "roi.nms_iou": {
        "model.test_cfg.rcnn.nms.type": ["nms"],
        "model.test_cfg.rcnn.nms.class_agnostic": [False],
    },
    "rpn.nms_iou": {
        "model.test_cfg.rpn.nms.type": ["nms"],
        "model.test_cfg.rpn.min_bbox_size": [0],
    },
    "input.canvas_aspects": {"model.data_preprocessor.pad_size_divisor": [32]},
}
# Settings that the config holds as they are. Later paths are those of older versions.
_COPIED = {
    "anchors.ratios": [f"{_ANCHORS}.ratios"],
    "roi.offset_scales": [f"{_BOX_HEAD}.bbox_coder.target_stds", f"{_BOX_HEAD}.target_stds"],
    "rpn.test_candidates": ["model.test_cfg.rpn.nms_pre"],
    "rpn.test_proposals": ["model.test_cfg.rpn.max_per_img", "model.test_cfg.rpn.max_num"],
    "rpn.nms_iou": ["model.test_cfg.rpn.nms.iou_threshold", "model.test_cfg.rpn.nms_thr"],
    "roi.score_floor": ["model.test_cfg.rcnn.score_thr"],
    "roi.nms_iou": ["model.test_cfg.rcnn.nms.iou_threshold", "model.test_cfg.rcnn.nms.iou_thr"],
    "roi.detections": ["model.test_cfg.rcnn.max_per_img"],
}


def settings_of(config: Config, chosen: Collection[str] = ()) -> Settings:
    """What `config` says. Anchor sizes are in pixels, not yet divided by `input.object_scale`.

    Raises UnsupportedError for what our model cannot do, unless the user has `chosen` the setting
    that replaces it.
    """
    try:
        config = _in_todays_layout(config, chosen)
        _refuse_other_values(config, _FIXED)
        for setting, allowed in _EXCHANGEABLE.items():
            if setting not in chosen:
                _refuse_other_values(config, allowed, setting)
        copied = {setting: _first(config, *paths) for setting, paths in _COPIED.items()}
        settings = {setting: value for setting, value in copied.items() if value is not None}
        settings |= _anchors(config) | _pooling(config)
        if "backbone.style" not in chosen:
            settings |= _style(config)
        if not {"input.short_side", "input.long_side"} <= set(chosen):
            settings |= _image_size(config)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise UnsupportedError("a value is malformed, or is computed by code.") from error
    return settings


def numbers_classes_by_list(config: Config) -> bool:
    """True for Pascal VOC's data sets. COCO's number classes as the annotation file lists them."""
    for path in ("train_dataloader.dataset", "data.train"):
        while isinstance(dataset := _dig(config, path), dict):
            if _plain(dataset.get("type")) in ("VOCDataset", "XMLDataset"):
                return True
            path += ".datasets.0" if "datasets" in dataset else ".dataset"
    return False


def _in_todays_layout(config: Config, chosen: Collection[str]) -> Config:
    """Older configs keep the test settings beside the model, and the oldest are flatter still."""
    model = dict(config.get("model", {}))
    model["test_cfg"] = model.get("test_cfg") or config.get("test_cfg")
    head = model.get("rpn_head", {})
    if "anchor_scales" in head:
        # Versions 1.x, whose boxes include their last pixel, wrote this layout. So did the
        # previews of 2.0, which had today's boxes and had changed the default loss to L1.
        if _dig(head, "loss_bbox.type") != "L1Loss" and "anchors.convention" not in chosen:
            raise UnsupportedError(
                "it looks like one of MMDetection 1.x, whose legacy anchors and boxes we do not "
                "have. If it is not, add --set anchors.convention=continuous."
            )
        keys = ("scales", "ratios", "strides", "base_sizes")
        generator = {key: head.get(f"anchor_{key}") for key in keys}
        model["rpn_head"] = head | {"anchor_generator": generator}
    if "bbox_head" in model:
        model["roi_head"] = {key: model.get(key) for key in ("bbox_roi_extractor", "bbox_head")}
    return config | {"model": model}


def _refuse_other_values(
    config: Config, allowed: dict[str, list[Any]], replacement: str | None = None
) -> None:
    for path, values in allowed.items():
        value = _dig(config, path)
        if value is not None and _plain(value) not in values:
            ours = " or ".join(map(str, values)) or "none"
            remedy = f" To use ours instead, name {replacement} with --set." if replacement else ""
            raise UnsupportedError(f"{path} is {reprlib.repr(value)}, and we have {ours}.{remedy}")


def _anchors(config: Config) -> Settings:
    generator = _dig(config, _ANCHORS)
    if generator is None:
        return {}
    strides = generator["strides"]
    scales = generator.get("scales")
    if scales is None:
        count = generator["scales_per_octave"]
        steps = range(min(count, 100))  # far past the most sizes that a recipe may have
        scales = [generator["octave_base_scale"] * 2 ** (step / count) for step in steps]
    if len(strides) > 1 and len(scales) > 1:
        raise UnsupportedError(f"it has {len(scales)} anchor sizes on each level, and we have one.")
    base_sizes = generator.get("base_sizes") or strides

    # `center_offset` is a share of the base size, and our offset is a share of the stride.
    share = float(generator.get("center_offset", 0))
    centres = generator.get("centers") or [[share * size] for size in base_sizes]
    offsets = {
        coordinate / stride
        for centre, stride in zip(centres, strides, strict=True)
        for coordinate in centre
    }
    if len(offsets) > 1:
        raise UnsupportedError("its anchors are not centred alike on every level and axis.")
    return {
        "rpn.levels": _levels(strides),
        "anchors.sizes": [float(size) * scale for size in base_sizes for scale in scales],
        "anchors.offset": offsets.pop(),
        "anchors.convention": "continuous",
    }


def _pooling(config: Config) -> Settings:
    extractor = _dig(config, _EXTRACTOR)
    if extractor is None:
        return {}
    levels = _levels(extractor["featmap_strides"])
    # The paper sends a box of 224 pixels to level 4. `finest_scale` is that side for the finest.
    side_on_level_4 = float(extractor.get("finest_scale", 56)) * 2.0 ** (4 - levels[0])
    settings: Settings = {"roi.levels": levels, "roi.level_rule": "paper"}
    if pooling := _POOLINGS.get(_plain(_dig(extractor, "roi_layer.type"))):
        settings["roi.pooling"] = pooling
    side = _first(extractor, "roi_layer.output_size", "roi_layer.out_size")
    our_side = 14 if _dig(config, "model.roi_head.shared_head") else 7
    if side not in (None, our_side, [our_side, our_side]):
        raise UnsupportedError(f"it pools to {reprlib.repr(side)} cells, and we to {our_side}.")
    return settings | {"input.object_scale": side_on_level_4 / 224 if len(levels) > 1 else 1}


def _levels(strides: list[int]) -> list[int]:
    levels = [round(math.log2(stride)) for stride in strides]
    if strides != [2**level for level in levels]:
        raise UnsupportedError(f"its strides {reprlib.repr(strides)} are not powers of two.")
    return levels


def _style(config: Config) -> Settings:
    """Our style is both where a block strides and which pixels it expects, so they must agree."""
    backbone = _dig(config, "model.backbone")
    if backbone is None:
        return {}
    style = _STYLES[backbone.get("style", "pytorch")]
    normalising = [step for step in _test_steps(config) if _plain(step["type"]) == "Normalize"]
    pixels = _dig(config, "model.data_preprocessor") or next(iter(normalising), None)
    if pixels is not None:
        is_rgb = pixels.get("bgr_to_rgb", False)
        if normalising:
            is_rgb = pixels.get("to_rgb", True)
        theirs = [*(pixels.get("mean") or [0, 0, 0]), *(pixels.get("std") or [1, 1, 1])]
        mean, deviation = PIXEL_STATISTICS[style]
        pairs = zip(theirs, [*mean, *deviation], strict=True)
        same_numbers = all(math.isclose(their, our, abs_tol=0.01) for their, our in pairs)
        if not same_numbers or is_rgb != (style == "torchvision"):
            raise UnsupportedError(
                f"it scales {'RGB' if is_rgb else 'BGR'} pixels by mean {theirs[:3]} and std "
                f"{theirs[3:]}, which are not those of its backbone's style. To use ours "
                "instead, name backbone.style with --set."
            )
    return {"backbone.style": style}


def _image_size(config: Config) -> Settings:
    remedy = "To resize as we do, name input.short_side and input.long_side with --set."
    steps = list(_test_steps(config))
    if not steps:
        return {}
    scales: list[list[int]] = []
    for step in steps:
        kind = _plain(step["type"])
        scale = _first(step, "scale", "img_scale", "scales")
        if kind == "Resize":
            # Only versions before 3.0, which have no `scale`, keep the ratio by default.
            is_ours = step.get("keep_ratio", "scale" not in step)
        elif kind == "MultiScaleFlipAug":
            is_ours = not _first(step, "flip", "allow_flip")
        else:
            is_ours = kind in _HARMLESS_STEPS and step.get("size") is None
        if not is_ours:
            raise UnsupportedError(f"its test pipeline has {reprlib.repr(step)}. {remedy}")
        if scale is not None:
            scale = scale if isinstance(scale, list) else [scale, scale]
            scales += scale if isinstance(scale[0], list) else [scale]
    if len(scales) != 1:
        raise UnsupportedError(f"its test pipeline does not resize to one scale. {remedy}")
    return {
        "input.short_side": min(scales[0]),
        "input.long_side": max(scales[0]),
        "input.canvas_aspects": None,
    }


def _test_steps(config: Config) -> Iterator[Config]:
    """The loader's pipeline is what ran. The variable `test_pipeline` may be a base config's."""
    loaders = ("test_dataloader.dataset", "val_dataloader.dataset", "data.test", "data.val")
    paths = [f"{loader}.pipeline" for loader in loaders]
    for step in _first(config, *paths, "test_pipeline") or []:
        yield step
        yield from step.get("transforms", [])


def _first(config: Config, *paths: str) -> Any:
    return next((value for path in paths if (value := _dig(config, path)) is not None), None)


def _dig(config: Config, path: str) -> Any:
    """The value at a dotted path, or None if there is none."""
    value: Any = config
    for key in path.split("."):
        if isinstance(value, list) and key == "0" and value:
            value = value[0]
        elif isinstance(value, dict):
            value = value.get(key)
        else:
            # A computed section, or a list of them, stands for each of its keys.
            return value or None
    return value


def _plain(value: Any) -> Any:
    """A type's name without its package, as in `mmdet.FPN`. Other values stay as they are."""
    return value.rpartition(".")[2] if isinstance(value, str) else value
