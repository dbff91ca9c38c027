"""MMDetection's names for weights, and ours. Shapes and layouts are the same in both."""

import re

_PREFIXES = {
    "rpn_head.rpn_conv.": "rpn.heads.shared.hidden.",
    "rpn_head.rpn_cls.": "rpn.heads.shared.objectness.",
    "rpn_head.rpn_reg.": "rpn.heads.shared.offsets.",
    "roi_head.shared_head.layer4.": "roi_head.layer4.",
    "roi_head.bbox_head.shared_fcs.0.": "roi_head.fc1.",
    "roi_head.bbox_head.shared_fcs.1.": "roi_head.fc2.",
    "roi_head.bbox_head.fc_cls.": "roi_head.classes.",
    "roi_head.bbox_head.fc_reg.": "roi_head.offsets.",
    **{
        f"neck.lateral_convs.{level - 2}.conv.": f"pyramid.lateral.{level}."
        for level in range(2, 6)
    },
    **{f"neck.fpn_convs.{level - 2}.conv.": f"pyramid.output.{level}." for level in range(2, 6)},
}
LOSSES = {
    "loss_rpn_cls": "rpn_class",
    "loss_rpn_bbox": "rpn_box",
    "loss_cls": "roi_class",
    "loss_bbox": "roi_box",
}


def our_name(name: str) -> str:
    """A name with no counterpart comes back unchanged, for the caller to refuse."""
    # A model that is only an RPN calls its head `bbox_head`.
    name = re.sub(r"^bbox_head\.rpn_", "rpn_head.rpn_", name)
    for theirs, ours in _PREFIXES.items():
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    if name.startswith("neck."):  # a further layer, which a user's pyramid may have too
        return "pyramid." + name.removeprefix("neck.").replace(".conv.", ".")
    return name


def their_name(name: str, rpn_only: bool) -> str:
    for theirs, ours in _PREFIXES.items():
        if name.startswith(ours):
            renamed = theirs + name.removeprefix(ours)
            return renamed.replace("rpn_head.", "bbox_head.") if rpn_only else renamed
    return name
