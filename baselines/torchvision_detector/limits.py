"""Which recipes torchvision's detector is near enough to. This module does not import it."""

from repro.errors import UnsupportedError
from repro.settings.recipe import Recipe


def caveat(recipe: Recipe) -> str:
    pyramid, backbone = recipe.pyramid, recipe.backbone
    whole_pyramid = (
        pyramid.enabled
        and pyramid.lateral
        and pyramid.top_down
        and recipe.levels == (2, 3, 4, 5, 6)
    )
    usual_size = (backbone.width, backbone.style, pyramid.channels, recipe.roi.fc_width) == (
        64,
        "torchvision",
        256,
        1024,
    )
    is_changed = recipe.has_users_parts or backbone.frozen or recipe.train.optimiser != "sgd"
    if is_changed or not (
        recipe.task == "faster" and recipe.roi.pooling == "align" and whole_pyramid and usual_size
    ):
        raise UnsupportedError(
            "torchvision has only the usual Faster R-CNN with RoIAlign: --task faster --recipe 1x."
        )
    return "its own conventions"
