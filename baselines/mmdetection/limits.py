"""Which recipes MMDetection can express. This module does not import it."""

from collections.abc import Mapping

from baselines.mmdetection.build_operators import library_file
from repro.backend.spec import Variant
from repro.errors import InputError, UnsupportedError, listing
from repro.settings.changes import values_of
from repro.settings.recipe import Recipe

NAME = "mmdet"
VARIANTS: Mapping[str, Variant] = frozendict(
    {"mmdet-stock": "stock", "mmdet-tuned": "tuned", "mmdet-compiled-ops": "compiled-ops"}
)
# Each of these is translated in config.py, applied by what all implementations share (the images,
# their order and canvas, and the first weights), or refused below. Any other setting is refused, so
# that a new one is never ignored in silence.
_HANDLED = {
    "input": "short_side long_side object_scale canvas_aspects flip_probability train_images "
    "val_images",
    "backbone": "depth width weights style train_norms frozen timm module options",
    "pyramid": "enabled channels lateral top_down module options",
    "anchors": "sizes ratios offset convention",
    "rpn": "levels shared_head positive_iou negative_iou best_anchor_floor samples "
    "positive_fraction smooth_l1_beta nms_iou train_candidates train_proposals test_candidates "
    "test_proposals head_module head_options",
    "roi": "levels level_rule pooling head fc_width positive_iou samples positive_fraction "
    "offset_scales smooth_l1_beta score_floor nms_iou detections",
    "train": "steps batch images_per_loss rate decay_at warmup_steps warmup_from momentum "
    "weight_decay bias_rate_factor bias_decay_factor frozen_trunk epochs optimiser "
    "clip_norm fine_tune",
}


def caveat(recipe: Recipe) -> str:
    """Which parts of the model are not stock. Refuses a recipe that MMDetection cannot express."""
    handled = {f"{section}.{name}" for section in _HANDLED for name in _HANDLED[section].split()}
    if untranslated := sorted(values_of(recipe).keys() - handled - {"task"}):
        raise UnsupportedError(
            f"There is no translation of {listing(untranslated)} for MMDetection."
        )
    if recipe.has_users_parts and NAME not in recipe.baselines:
        raise UnsupportedError(
            "MMDetection cannot run your own modules. A row's `mmdet:` can name its counterparts."
        )
    if recipe.has_rpn and not recipe.rpn.shared_head:
        raise UnsupportedError("MMDetection's RPN has one head for all levels.")
    if recipe.has_rpn and recipe.anchors.convention != "continuous":
        convention = recipe.anchors.convention
        raise UnsupportedError(f"MMDetection cannot round anchors as {convention} does.")
    if recipe.has_roi_head and recipe.roi.level_rule != "paper":
        raise UnsupportedError("MMDetection has only the paper's rule for RoI levels.")
    usual_levels = recipe.rpn.levels == recipe.levels and recipe.roi.levels[0] == recipe.levels[0]
    if recipe.task == "faster" and not usual_levels:
        raise UnsupportedError(
            "In MMDetection the RPN reads every level, and the RoI head the finest ones."
        )

    if changes := recipe.baselines.get(NAME):
        return f"with {listing([f'{path}={value}' for path, value in changes.items()])}"
    if recipe.has_roi_head and recipe.roi.head == "conv5" and recipe.backbone.width != 64:
        return "conv5 head subclassed"
    return "neck subclassed" if recipe.pyramid.enabled and not has_stock_neck(recipe) else ""


def check_variant(variant: Variant) -> None:
    if variant == "compiled-ops" and not library_file().exists():
        raise InputError("mmcv's operators are not built. Run `tox -e mmcv-ops`.")


def has_stock_neck(recipe: Recipe) -> bool:
    pyramid = recipe.pyramid
    is_whole = pyramid.lateral and pyramid.top_down and recipe.levels[:4] == (2, 3, 4, 5)
    return is_whole and not recipe.train.frozen_trunk
