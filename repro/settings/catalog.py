"""Recipes, profiles and rows from YAML, layered into one `Recipe` per row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from repro.errors import InputError, unknown
from repro.files import RESOURCES
from repro.settings.recipe import Recipe, Task
from repro.settings.written import AnchorSet, Layer, Profile, RecipeFile, Row, resolve_paths
from repro.settings.yaml_files import explain, parse_yaml, read_settings, read_yaml

CONFIGS = RESOURCES / "configs"


@dataclass(frozen=True)
class Catalog:
    """The user's choice of recipe, profile and overrides, ready to be applied to any row."""

    recipe_name: str
    base_name: str
    profile_name: str
    base: RecipeFile  # a built-in recipe
    custom: RecipeFile  # the user's file, or an empty one
    profile: Profile
    overrides: Layer
    rows: dict[str, Row]

    @classmethod
    def load(
        cls,
        recipe: str = "paper",
        profile: str = "demo",
        overrides: Sequence[str] = (),
        anchors: str | None = None,
    ) -> Self:
        profiles = read_yaml(CONFIGS / "profiles.yaml")
        if profile not in profiles:
            raise unknown("profile", profile, profiles)
        recipes = {path.stem: path for path in sorted((CONFIGS / "recipes").glob("*.yaml"))}
        if recipe not in recipes and (Path(recipe).suffix or Path(recipe).is_file()):
            custom = read_settings(Path(recipe), RecipeFile).with_paths_from(Path(recipe).parent)
        else:
            custom = RecipeFile(extends=recipe)
        base_name = custom.extends or "paper"
        if base_name not in recipes:
            raise unknown("recipe", base_name, recipes)
        rows = {**built_in_rows(), **custom.rows}
        _check_row_links(rows)
        catalog = cls(
            recipe_name=Path(recipe).stem,
            base_name=base_name,
            profile_name=profile,
            base=read_settings(recipes[base_name], RecipeFile),
            custom=custom,
            profile=Profile(**profiles[profile]),
            overrides=resolve_paths(Path(), _parse_overrides(overrides)),
            rows=rows,
        )
        return catalog._with_anchors(anchor_set(anchors)) if anchors else catalog

    def _with_anchors(self, anchors: AnchorSet) -> Self:
        """The set's settings go beneath those of `--set`."""
        catalog = replace(self, overrides=_merge(anchors.settings, self.overrides))
        if anchors.fitted_at is None or "sizes" in self.overrides.get("anchors", {}):
            return catalog
        shared = catalog.shared_settings("rpn")
        # Objects grow with the short side, and a recipe multiplies sizes by the object scale.
        growth = shared["input"]["short_side"] / anchors.fitted_at.short_side
        factor = growth * (anchors.fitted_at.object_scale / shared["input"]["object_scale"])
        sizes = [size * factor for size in shared["anchors"]["sizes"]]
        return replace(self, overrides=_merge(catalog.overrides, {"anchors": {"sizes": sizes}}))

    def unchanged(self) -> Self:
        """The same built-in recipe and profile, without the user's file and flags."""
        return replace(self, custom=RecipeFile(), overrides={}, rows=dict(built_in_rows()))

    def row(self, name: str) -> Row:
        if name not in self.rows:
            raise unknown("row", name, self.rows)
        return self.rows[name]

    def table_of(self, name: str) -> int | str:
        row = self.row(name)
        return self.table_of(row.against) if row.against else row.table or name

    def is_rpn(self, name: str) -> bool:
        return self.row(self.trained_as(name)).task == "rpn"

    def trained_as(self, name: str) -> str:
        """The row whose runs answer this one."""
        same_as = self.row(name).same_as
        return self.trained_as(same_as) if same_as else name

    def recipe(self, row_name: str) -> Recipe:
        """Later layers win: recipe, profile, row, the user's recipe file, `--anchors`, `--set`."""
        row_name = self.trained_as(row_name)
        row = self.row(row_name)
        # A row that the user's file adds is more specific than that file's settings.
        custom_row = row.settings if row_name in self.custom.rows else {}
        chosen = _merge(_layer(self.custom, row.task), custom_row, self.overrides)
        settings = _merge(self._built_in_layers(row.task), row.settings, chosen)
        _thaw_untrained_backbone(
            settings, is_chosen="frozen" in _merge(row.settings, chosen).get("backbone", {})
        )
        valid = list(setting_names(self.base.settings))
        for name in setting_names(settings):
            if name not in valid:
                raise unknown("setting", name, valid)
        baselines = row.model_dump(include={"mmdet"}, exclude_none=True)
        try:
            recipe = Recipe.model_validate({**settings, "task": row.task, "baselines": baselines})
        except ValidationError as error:
            raise InputError(f"Bad settings for row {row_name}: {explain(error)}") from error
        _check_weights(recipe, style_given="style" in chosen.get("backbone", {}))
        return recipe

    def shared_settings(self, task: Task) -> Layer:
        """Every layer but a row's. Only with one need the sections fit each other."""
        settings = _merge(self._built_in_layers(task), _layer(self.custom, task), self.overrides)
        sections = {}
        for name in self.base.settings:
            kind: Any = Recipe.model_fields[name].annotation
            try:
                sections[name] = kind.model_validate(settings[name]).model_dump(mode="json")
            except ValidationError as error:
                raise InputError(f"Bad settings in {name}: {explain(error)}") from error
        return sections

    def typed_settings(self) -> set[str]:
        """The names of those that the user's file or flags give to every row."""
        return set(setting_names(_merge(_layer(self.custom, "fast"), self.overrides)))

    def _built_in_layers(self, task: Task) -> Layer:
        return _merge(_layer(self.base, task), _layer(self.profile, task))


@cache
def named_anchor_sets() -> frozendict[str, AnchorSet]:
    sets = read_yaml(CONFIGS / "anchors.yaml")
    return frozendict({name: AnchorSet(**entry) for name, entry in sets.items()})


def anchor_set(name: str) -> AnchorSet:
    """A named set, or the one in a file."""
    if name in named_anchor_sets():
        return named_anchor_sets()[name]
    if not Path(name).suffix and not Path(name).is_file():
        raise unknown("anchor set", name, named_anchor_sets())
    return read_settings(Path(name), AnchorSet)


def setting_names(layer: Layer) -> Iterator[str]:
    return (f"{section}.{key}" for section, settings in layer.items() for key in settings)


def _thaw_untrained_backbone(settings: Layer, is_chosen: bool) -> None:
    """A profile freezes pretrained weights. It must not keep a user's idea from being trained."""
    backbone = settings["backbone"]
    if not is_chosen and (backbone["module"] or backbone["weights"] == "random"):
        backbone["frozen"] = False


def _check_weights(recipe: Recipe, style_given: bool) -> None:
    backbone = recipe.backbone
    if backbone.module and backbone.weights not in ("imagenet", "random"):
        raise InputError("backbone.module loads its own weights. Give it the file as an option.")
    if backbone.is_users:
        return
    if backbone.weights == "imagenet" and (backbone.style != "torchvision" or backbone.width != 64):
        raise InputError(
            "The downloaded ImageNet weights need backbone.style=torchvision and "
            "backbone.width=64. For others, set backbone.weights to a file, or to `random`."
        )
    if backbone.weights not in ("imagenet", "random") and not style_given:
        raise InputError(
            "Weights from a file need backbone.style too: `torchvision` or `msra` (caffe-style). "
            "The two have the same shapes but expect different pixels, and a mix-up costs much AP."
        )


def _check_row_links(rows: Mapping[str, Row]) -> None:
    """A row may lean only on rows above it, which also rules out cycles."""
    earlier: dict[str, Row] = {}
    for name, row in rows.items():
        if not name.replace("-", "").replace("_", "").isalnum():
            raise InputError(f"Row {name!r} names a folder, so use only letters, digits, - and _.")
        for link in (row.proposals_from, row.start_from, row.same_as, row.against):
            if link is not None and link not in earlier:
                raise unknown(f"row, needed by {name} and so listed before it,", link, earlier)
        proposer = earlier.get(row.proposals_from or "")
        if not row.same_as and (row.task == "fast") != (
            proposer is not None and proposer.task == "rpn"
        ):
            raise InputError(
                f"Row {name}: `task: fast` and `proposals_from: <an RPN row>` go together."
            )
        rival = earlier.get(row.against or "")
        if rival and _makes_proposals(rival, earlier) != _makes_proposals(row, earlier):
            raise InputError(
                f"Row {name} cannot be set against {row.against}: one is an RPN, and the other a "
                "detector. Give it the same `task`."
            )
        earlier[name] = row


def _makes_proposals(row: Row, rows: Mapping[str, Row]) -> bool:
    return _makes_proposals(rows[row.same_as], rows) if row.same_as else row.task == "rpn"


def _layer(source: RecipeFile | Profile, task: Task) -> Layer:
    return source.settings if task == "rpn" else _merge(source.settings, source.detector_settings)


def _merge(*layers: Layer) -> Layer:
    merged: Layer = {}
    for layer in layers:
        for section, settings in layer.items():
            merged[section] = merged.get(section, {}) | settings
            if "steps" in settings and "epochs" not in settings and "epochs" in merged[section]:
                merged[section]["epochs"] = None  # the later way of giving the length counts
    return merged


def _parse_overrides(assignments: Sequence[str]) -> Layer:
    layer: Layer = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        section, dot, key = name.strip().partition(".")
        if not (equals and dot):
            raise InputError(
                f"--set takes section.setting=value, such as train.steps=100, not {assignment!r}."
            )
        # A path is text, whatever YAML would make of its colons and hashes.
        is_path = key in ("weights", "fine_tune") and text != "null"
        value = text if is_path else parse_yaml(text, f"--set {name}")
        layer.setdefault(section, {})[key] = value
    return layer


@cache
def built_in_rows() -> frozendict[str, Row]:
    rows = read_yaml(CONFIGS / "rows.yaml")
    return frozendict({name: Row(**row) for name, row in rows.items()})
