"""Every setting that decides a run's result. The values live in configs/, never here."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

Fraction = Annotated[float, Field(ge=0, le=1)]
Overlap = Annotated[float, Field(gt=0, le=1)]
Pixels = Annotated[int, Field(ge=32, le=8192)]
Positives = Annotated[tuple[PositiveFloat, ...], Field(min_length=1, max_length=32)]
Reference = Annotated[str, Field(pattern=r"^.+:\w+$")]  # FILE.py:Class or package.module:Class
Options = dict[str, JsonValue]  # keywords for the user's class

CODE_SETTINGS = ("backbone.module", "pyramid.module", "rpn.head_module")


def _current_task_name(task: object) -> object:
    """Stored models, records and recipe files may name Faster R-CNN by how it is trained."""
    return "faster" if task == "joint" else task


Task = Annotated[Literal["rpn", "fast", "faster"], BeforeValidator(_current_task_name)]

TOP_LEVEL = 5  # the backbone's last; level 6 is every second cell of it
# Mean and deviation of the pixels that each family of ImageNet weights was trained on.
PIXEL_STATISTICS = {
    "torchvision": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),  # RGB
    "msra": ((103.53, 116.28, 123.675), (1.0, 1.0, 1.0)),  # BGR
}


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # options may hold lists


class Input(Settings):
    short_side: Pixels
    long_side: Pixels
    object_scale: PositiveFloat  # multiplies anchor sizes and the 224 of the RoI level rule
    canvas_aspects: Positives | None  # None pads each group of `images_per_loss` to its own largest
    flip_probability: Fraction
    train_images: PositiveInt | None  # a fixed sample of the split; None takes all
    val_images: PositiveInt | None


class Backbone(Settings):
    depth: Literal[18, 50, 101]
    width: PositiveInt
    weights: str  # "imagenet", "random" or a file
    style: Literal["torchvision", "msra"]  # decides pixel order, scaling and where blocks stride
    train_norms: bool  # BN's scale and shift; its statistics are always fixed
    frozen: bool = False  # no layer is trained, so an image's features can be computed once
    # In place of the ResNet
    timm: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    module: Reference | None = None
    options: Options = {}

    @property
    def is_users(self) -> bool:
        return bool(self.timm or self.module)

    def channels(self, level: int) -> int:
        return self.width * 2 ** (level - 2) * (1 if self.depth == 18 else 4)


class Pyramid(Settings):
    enabled: bool
    channels: PositiveInt
    lateral: bool
    top_down: bool
    module: Reference | None = None  # in place of the FPN
    options: Options = {}


class Anchors(Settings):
    sizes: Positives  # one per level, or all of them on a single level
    ratios: Positives  # height / width
    offset: Fraction  # of the centre within its cell
    # How sides are rounded. The default is for model files that do not state it.
    convention: Literal["continuous", "caffe", "torchvision"] = "continuous"


class Rpn(Settings):
    levels: Annotated[tuple[Literal[2, 3, 4, 5, 6], ...], Field(min_length=1)]
    shared_head: bool
    positive_iou: Overlap
    negative_iou: Overlap
    best_anchor_floor: Fraction  # the least IoU at which an object claims its best anchor
    samples: PositiveInt
    positive_fraction: Fraction
    smooth_l1_beta: NonNegativeFloat  # 0 is plain L1
    nms_iou: Overlap
    train_candidates: PositiveInt  # per level, before NMS
    train_proposals: PositiveInt  # per image, after it
    test_candidates: PositiveInt
    test_proposals: PositiveInt
    head_module: Reference | None = None  # in place of the paper's head
    head_options: Options = {}

    @property
    def head_names(self) -> list[str]:
        return ["shared"] if self.shared_head else [str(level) for level in self.levels]


class Roi(Settings):
    levels: Annotated[tuple[Literal[2, 3, 4, 5], ...], Field(min_length=1)]
    level_rule: Literal["paper", "image_relative"]
    pooling: Literal["max", "align"]
    head: Literal["2fc", "conv5"]
    fc_width: PositiveInt
    positive_iou: Overlap
    samples: PositiveInt
    positive_fraction: Fraction
    offset_scales: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]
    smooth_l1_beta: NonNegativeFloat
    score_floor: Fraction
    nms_iou: Overlap
    detections: PositiveInt

    @property
    def pooled_side(self) -> int:
        return 14 if self.head == "conv5" else 7


class Train(Settings):
    steps: NonNegativeInt
    batch: PositiveInt
    images_per_loss: PositiveInt  # losses are normalised within groups of this many, as on one GPU
    rate: PositiveFloat
    decay_at: tuple[Overlap, ...]  # shares of the schedule at which the rate falls tenfold
    warmup_steps: NonNegativeInt
    warmup_from: Overlap
    momentum: Fraction
    weight_decay: NonNegativeFloat
    bias_rate_factor: PositiveFloat
    bias_decay_factor: NonNegativeFloat
    frozen_trunk: bool  # train the heads alone
    # The defaults are for model files that do not state these.
    epochs: PositiveFloat | None = None  # in place of `steps`, which then follow from the data
    optimiser: Literal["sgd", "adamw"] = "sgd"  # AdamW takes `momentum` as its first beta
    clip_norm: PositiveFloat | None = None  # of all gradients together
    fine_tune: str | None = None  # a model file to start from, which may have other classes

    @property
    def groups(self) -> int:
        """In a step."""
        return self.batch // self.images_per_loss

    def epochs_over(self, images: int) -> float:
        return self.steps * self.batch / images

    @property
    def decay_steps(self) -> list[int]:
        return [max(1, round(share * self.steps)) for share in self.decay_at]

    @property
    def steps_at_first_rate(self) -> int:
        """Those before the first cut. A longer schedule begins with the same."""
        return min([self.steps, *self.decay_steps])

    def rate_at(self, step: int) -> float:
        rate = self.rate * 0.1 ** sum(step >= decay for decay in self.decay_steps)
        if step < self.warmup_steps - 1:
            rate *= self.warmup_from + (1 - self.warmup_from) * step / (self.warmup_steps - 1)
        return rate


class Recipe(Settings):
    task: Task  # an RPN, Fast R-CNN on stored proposals, or Faster R-CNN: both, trained jointly
    input: Input
    backbone: Backbone
    pyramid: Pyramid
    anchors: Anchors
    rpn: Rpn
    roi: Roi
    train: Train
    baselines: dict[str, Options] = {}  # a row's changes to a baseline's config, by its name

    @property
    def has_rpn(self) -> bool:
        return self.task != "fast"

    @property
    def has_roi_head(self) -> bool:
        return self.task != "rpn"

    @property
    def has_users_pyramid(self) -> bool:
        return self.pyramid.enabled and self.pyramid.module is not None

    @property
    def has_users_head(self) -> bool:
        return self.has_rpn and self.rpn.head_module is not None

    @property
    def has_users_parts(self) -> bool:
        return self.backbone.is_users or self.has_users_pyramid or self.has_users_head

    @property
    def references(self) -> list[str]:
        """To the user's classes."""
        named = self.backbone.module, self.pyramid.module, self.rpn.head_module
        return [reference for reference in named if reference]

    def with_references(self, change: Callable[[str], str]) -> Self:
        sections = self.model_dump()
        for section, name in (setting.split(".") for setting in CODE_SETTINGS):
            sections[section][name] = sections[section][name] and change(sections[section][name])
        return self.model_validate(sections)

    @property
    def has_frozen_backbone(self) -> bool:
        return self.backbone.frozen or self.train.frozen_trunk

    @property
    def levels(self) -> tuple[int, ...]:
        """The levels that some head reads."""
        rpn = self.rpn.levels if self.has_rpn else ()
        return tuple(sorted({*rpn, *(self.roi.levels if self.has_roi_head else ())}))

    @property
    def backbone_top(self) -> int:
        """The last backbone level that anything depends on."""
        if self.has_users_pyramid or (self.pyramid.enabled and self.pyramid.top_down):
            return TOP_LEVEL
        return min(self.levels[-1], TOP_LEVEL)

    @property
    def backbone_levels(self) -> tuple[int, ...]:
        """Those that the pyramid is given, or without one the heads."""
        return tuple(range(2, self.backbone_top + 1)) if self.pyramid.enabled else self.levels

    def channels_of_heads(self, of_backbone: Mapping[int, int]) -> int:
        return self.pyramid.channels if self.pyramid.enabled else of_backbone[self.levels[0]]

    @property
    def head_channels(self) -> int:
        """With our ResNet."""
        return self.channels_of_heads({k: self.backbone.channels(k) for k in self.backbone_levels})

    @property
    def anchors_per_cell(self) -> int:
        return len(self.anchors.ratios) * len(self.anchor_sizes(self.rpn.levels[0]))

    def in_steps(self, train_images: int) -> Self:
        if self.train.epochs is None:
            return self
        steps = math.ceil(self.train.epochs * train_images / self.train.batch)
        return self.with_training(steps=steps, epochs=None)

    def with_training(self, **changes: int | None) -> Self:
        return self.model_copy(update={"train": self.train.model_copy(update=changes)})

    def anchor_sizes(self, level: int) -> tuple[float, ...]:
        sizes = tuple(size * self.input.object_scale for size in self.anchors.sizes)
        return sizes if len(self.rpn.levels) == 1 else (sizes[self.rpn.levels.index(level)],)

    @model_validator(mode="after")
    def _settings_fit_together(self) -> Self:
        if broken := [rule for holds, rule in self._rules() if not holds]:
            raise ValueError("; ".join(broken))
        return self

    def _rules(self) -> Iterator[tuple[object, str]]:
        """Whether each holds, and what to say if not."""
        backbone, pyramid = self.backbone, self.pyramid
        rpn, roi, train = self.rpn, self.roi, self.train
        has_conv5_head = self.has_roi_head and roi.head == "conv5"
        yield (
            self.input.long_side >= self.input.short_side,
            "input.long_side must be at least input.short_side",
        )
        yield (
            rpn.negative_iou <= rpn.positive_iou,
            "rpn.negative_iou must not exceed rpn.positive_iou",
        )
        yield (
            train.batch % train.images_per_loss == 0,
            "train.batch must be a multiple of train.images_per_loss",
        )
        yield (
            train.optimiser == "sgd" or train.momentum < 1,
            "with adamw, train.momentum must be below 1",
        )
        yield (
            len(rpn.levels) in (1, len(self.anchors.sizes)),
            "anchors.sizes needs one size for each of rpn.levels",
        )
        yield (
            all(
                levels == tuple(range(levels[0], levels[-1] + 1))
                for levels in (rpn.levels, roi.levels)
            ),
            "rpn.levels and roi.levels must each rise in steps of one",
        )
        yield (
            pyramid.enabled or (len(self.levels) == 1 and self.levels[0] <= TOP_LEVEL),
            "without a pyramid, all heads must read one level from 2 to 5",
        )
        yield (
            pyramid.lateral or pyramid.top_down,
            "a pyramid needs pyramid.lateral or pyramid.top_down",
        )
        yield (
            not has_conv5_head or (roi.levels == (4,) and not pyramid.enabled),
            "the conv5 head reads level 4 of a backbone with no pyramid",
        )

        yield not (has_conv5_head and backbone.is_users), "the conv5 head needs our own ResNet"
        yield (
            not (backbone.timm and backbone.module),
            "give backbone.timm or backbone.module, not both",
        )
        yield (
            not backbone.timm or backbone.style == "torchvision",
            "backbone.timm needs backbone.style=torchvision",
        )
        yield backbone.module or not backbone.options, "backbone.options go with backbone.module"
        yield pyramid.module or not pyramid.options, "pyramid.options go with pyramid.module"
        yield rpn.head_module or not rpn.head_options, "rpn.head_options go with rpn.head_module"
        yield (
            not self.has_users_pyramid or (pyramid.lateral and pyramid.top_down),
            "pyramid.lateral and pyramid.top_down do not reach a pyramid.module; give it options",
        )
