"""Which class each output of an MMDetection checkpoint stands for."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from repro.data.coco import read_records
from repro.data.layouts import find_layout
from repro.data.place import Place
from repro.data.problems import Problems
from repro.errors import InputError, listing
from repro.settings.request import DataSource


class Category(NamedTuple):
    name: str
    id: str  # as JSON text
    has_boxes: bool = True


def listed_names(meta: dict[str, Any]) -> list[str]:
    """The checkpoint's own list of classes. It is empty if there is none."""
    dataset = meta.get("dataset_meta")
    dataset = dataset if isinstance(dataset, dict) else {}
    names = dataset.get("classes") or dataset.get("CLASSES") or meta.get("CLASSES")
    if isinstance(names, str):  # `("cat")`, written for `("cat",)`
        return [names]
    if not isinstance(names, list | tuple):
        return []
    names = [str(name) for name in names if isinstance(name, str | int)]
    if len(names) == 80 and {"traffic_light", "hair_drier"} <= set(names):
        return [_spaced(name) for name in names]  # COCO's, as early versions spelled them
    return names


def output_classes(
    names: list[str], outputs: int, data: Path | None, source: Path, *, in_listed_order: bool
) -> list[Category]:
    """The class of each of the `outputs`, given the `names` that the checkpoint lists.

    For COCO data MMDetection uses the list only to choose categories. It numbers them in the
    order of the training file, whatever the order of the list or of their ids.
    """
    if data is not None:
        classes = _classes_in(data, names, outputs, source, in_listed_order)
    elif names:
        # Any number would pass for some other class's id, so results name the class instead.
        classes = [Category(name, json.dumps(name)) for name in names]
    else:
        raise InputError(
            f"{source} does not name its classes. Add --data with the data that it was trained on."
        )
    if len(classes) != outputs:
        found = listing([category.name for category in classes])
        raise InputError(
            f"{source} has outputs for {outputs} classes, but {len(classes)} are named: {found}."
        )
    return classes


def _classes_in(
    data: Path, names: list[str], outputs: int, source: Path, in_listed_order: bool
) -> list[Category]:
    layout = find_layout(DataSource(data=data))
    training_split = layout.train or layout.val or next(iter(layout.splits))
    classes = _categories(layout.splits[training_split])
    if names:
        names = _as_spelled_in(classes, names)
        if missing := sorted(set(names) - {category.name for category in classes}):
            raise InputError(f"{source} has classes that {data} does not: {listing(missing)}.")
        positions = {name: position for position, name in enumerate(names)}
        classes = [category for category in classes if category.name in positions]
        if in_listed_order or layout.splits[training_split].format != "coco":
            classes.sort(key=lambda category: positions[category.name])
    if len(classes) > outputs:  # then an empty category, such as Roboflow's parent, had no output
        classes = [category for category in classes if category.has_boxes]

    # Roboflow's parent may share the name of a real class, and classes are matched by name.
    repeats = Counter(category.name for category in classes)
    classes = [
        category._replace(name=f"{category.name} (group)")
        if repeats[category.name] > 1 and not category.has_boxes
        else category
        for category in classes
    ]
    if layout.val in (None, training_split):
        return classes
    # Results are scored against the validation file, which may number its categories otherwise.
    scored = _categories(layout.splits[layout.val])
    ids = {category.name: category.id for category in scored if category.has_boxes}
    return [category._replace(id=ids.get(category.name, category.id)) for category in classes]


def _as_spelled_in(categories: list[Category], names: list[str]) -> list[str]:
    """An underscore matches a space, unless a category has that very name."""
    exact = {category.name for category in categories}
    spellings = {_spaced(category.name): category.name for category in categories}
    return [name if name in exact else spellings.get(_spaced(name), name) for name in names]


def _categories(place: Place) -> list[Category]:
    """All of them, in the file's order. A `Split` has them sorted by id, and no parents."""
    problems = Problems()
    content = read_records(place, problems)
    problems.raise_errors()
    assert content is not None
    used = {str(annotation.category_id) for annotation in content.annotations}
    return [
        Category(
            name=str(category.id if category.name is None else category.name),
            id=json.dumps(category.id),
            has_boxes=str(category.id) in used,
        )
        for category in content.categories
    ]


def _spaced(name: str) -> str:
    return name.replace("_", " ")
