"""Which anchors cover my objects? Answered from the annotations, and on request by training."""

import shlex
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import yaml

from repro.data.dataset import read_splits
from repro.data.layouts import find_layout
from repro.data.split import Split
from repro.data.survey import Survey
from repro.errors import InputError, UnsupportedError
from repro.files import write_text
from repro.metrics.coverage import Placed, cover, place_objects
from repro.model.anchors import cell_anchors
from repro.report.anchor_tables import SetResult, coverage_tables, csv_lines
from repro.report.finding import Finding
from repro.report.grid import Grid, csv_text
from repro.runs.progress import messages
from repro.settings.catalog import anchor_set, named_anchor_sets
from repro.settings.recipe import Recipe
from repro.settings.request import DataSource, Request
from repro.settings.written import AnchorSet, ImageScale
lazy from repro.metrics.anchor_search import fit_anchors
lazy from repro.report.anchor_plots import coverage_plots, first_cell
lazy from repro.report.style import save
lazy from repro.runs.executor import Executor
lazy from repro.runs.planner import Planner

USUAL_OUT = Path("outputs/anchors")
_ROW = "1c"
_HELD_OUT = 0.3  # of a lone split, for a search
_MOST_RATIOS = 9


def show(request: Request, name: str) -> tuple[list[list[float]], Grid]:
    """The corners of the first cell's anchors, and a table of them."""
    recipe = _recipe(request, name)
    inclusive = recipe.anchors.convention == "caffe"
    boxes = []
    lines = []
    for level in recipe.rpn.levels:
        for box in cell_anchors(recipe, level).astype(np.float64):
            sides = box[2:] - box[:2]
            if inclusive:
                box[2:] -= 1
            corners = np.round(box, 5).tolist()
            boxes.append(corners)
            lines.append([str(level), *(f"{number:.5g}" for number in (*corners, *sides))])

    drawing = (request.out or USUAL_OUT) / f"{Path(name).stem}.png"
    save(first_cell(Path(name).stem, recipe), drawing)
    notes = [f"The drawing is {drawing}"]
    if inclusive:
        notes.insert(0, "Corners are inclusive: a width is x2 - x1 + 1.")
    title = f"{name}: {anchor_set(name).title}"
    header = ["level", "x1", "y1", "x2", "y2", "width", "height"]
    return boxes, Grid(title, header, [lines], notes, range(len(header)))


def compare(
    request: Request, names: Sequence[str], trained_by: Sequence[str], seeds: int, plots: bool
) -> Finding:
    """`trained_by` are the implementations that train an RPN with each set, if any do."""
    if not trained_by:  # nothing is trained, so the real scale costs nothing
        request = replace(request, profile=request.profile or "full")
    recipes = {name: _recipe(request, name) for name in names or named_anchor_sets()}
    layout = find_layout(request, _recipe(request, "fpn").input.short_side)
    split_name = layout.train or next(iter(layout.splits))
    survey = Survey(layout, [split_name])
    survey.problems.raise_errors()
    split = _sized(survey, split_name, survey.splits[split_name])

    results = []
    placements = {}  # sets with the same image size share one
    for name, recipe in recipes.items():
        if recipe.input not in placements:
            placements[recipe.input] = _placed(split, recipe)
        placed = placements[recipe.input]
        results.append(SetResult(name, recipe, split, placed, cover(placed, recipe)))
    if trained_by:
        for result in results:
            training = replace(request, anchors=result.name, out=request.out or USUAL_OUT)
            _train(training, result, trained_by, seeds)

    best = max(results, key=_mean_best_iou)
    answer = (
        f"On {layout.name}, {best.name} fits best of {len(results)}: "
        f"mean best IoU {_mean_best_iou(best):.3f}."
    )
    return _conclude(request, "anchors", results, f"Anchors on {layout.name}", answer, plots=plots)


def search(request: Request, start: str, budget: int | None, plots: bool) -> Finding:
    """Fit anchors at the profile that `train` would take, and write them as a set."""
    if len(find_layout(request).splits) == 1:
        request = replace(request, val_share=request.val_share or _HELD_OUT)
    recipe = _recipe(request, start)
    survey, (train_name, val_name), train, val = read_splits(
        request, _recipe(request, "fpn").input.short_side
    )
    train = _sized(survey, train_name, train)
    val = _sized(survey, val_name, val)
    held_out = _placed(val, recipe)
    before = SetResult(start, recipe, val, held_out, cover(held_out, recipe))

    anchors = fit_anchors(_placed(train, recipe), recipe, _ratio_count(before, budget))
    fitted = recipe.model_copy(update={"anchors": anchors})
    after = SetResult("searched", fitted, val, held_out, cover(held_out, fitted))

    data = survey.layout.name
    origin = f"fitted to {len(train)} images of {data}, at short side {recipe.input.short_side}"
    file = (request.out or USUAL_OUT) / "searched.yaml"
    _write_set(file, origin, anchor_set(start), fitted)
    command = _train_command(request, file, fitted)
    messages.print(f"To train with it: {command}")
    answer = (
        f"Sizes {list(anchors.sizes)} and ratios {list(anchors.ratios)}, {origin}, take mean best "
        f"IoU on held-out images from {_mean_best_iou(before):.3f} to {_mean_best_iou(after):.3f}."
    )
    title = f"Anchors on held-out images of {data}"
    return _conclude(request, "search", [before, after], title, answer, plots=plots)


def _ratio_count(start: SetResult, budget: int | None) -> int:
    """The most ratios that `budget` anchors per image allow on the levels of `start`."""
    usual_count = len(start.recipe.anchors.ratios)
    if budget is None:
        return usual_count
    per_ratio = start.of_anchors()["anchors_per_image"] / usual_count
    count = int((budget + 0.5) / per_ratio)  # the half allows for the rounding of a printed mean
    if not count:
        raise InputError(
            f"On the levels of {start.name}, a single ratio takes {per_ratio:,.0f} anchors. "
            "Raise --budget."
        )
    return min(count, _MOST_RATIOS)


def _write_set(file: Path, title: str, start: AnchorSet, fitted: Recipe) -> None:
    scale = ImageScale(short_side=fitted.input.short_side, object_scale=fitted.input.object_scale)
    settings = start.settings | {"anchors": fitted.anchors.model_dump(mode="json")}
    content = AnchorSet(title=title, fitted_at=scale, settings=settings).model_dump(mode="json")
    write_text(file, yaml.safe_dump(content, sort_keys=False, default_flow_style=None))


def _train_command(request: Request, anchors_file: Path, fitted: Recipe) -> str:
    """It trains on the data and at the image size of the search."""
    words = ["fpn-repro", "train"]
    for field in fields(DataSource):
        flag = "--" + field.name.replace("_", "-")
        value = getattr(request, field.name)
        if value is True:
            words.append(flag)
        elif value:
            words += [flag, str(value)]
    if "recipe" in request.typed:
        words += ["--recipe", request.recipe]
    words += ["--profile", request.catalog().profile_name]
    for override in request.overrides:
        if not override.strip().startswith("anchors."):  # it would replace what was fitted
            words += ["--set", override]
    if not fitted.pyramid.enabled:  # the usual row's RoI head needs a pyramid
        words += ["--row", _ROW]
    return shlex.join([*words, "--anchors", str(anchors_file)])


def _mean_best_iou(result: SetResult) -> float:
    return float(result.coverage.best_iou.mean())


def _recipe(request: Request, name: str) -> Recipe:
    return replace(request, anchors=name).catalog().recipe(_ROW)


def _sized(survey: Survey, name: str, split: Split) -> Split:
    """Images are opened only if the annotations do not give their sizes."""
    if not split.sizes.all():
        split = survey.check_images(name, split, rescale=True).split
    survey.check_boxes(name, split)
    survey.problems.raise_errors()
    for note in survey.problems.notes():
        messages.print(note)
    survey.problems.found.clear()  # so that the next split does not repeat them
    return split


def _placed(split: Split, recipe: Recipe) -> Placed:
    if not split.trainable.any():
        raise InputError("There is no box to cover: a split has none, or all are crowds or empty.")
    return place_objects(split, recipe.input)


def _train(request: Request, result: SetResult, impls: Sequence[str], seeds: int) -> None:
    planner = Planner(request, [_ROW])
    for impl in impls:
        try:
            runs = [planner.row_spec(_ROW, impl, seed) for seed in range(seeds)]
        except UnsupportedError as error:
            messages.print(f"{result.name} is ours only. {error}")
            continue
        with Executor(planner) as executor:
            executor.announce(runs)
            result.trained[impl] = [
                summary.scores for run in runs if (summary := executor.complete(run).summary)
            ]


def _conclude(
    request: Request, name: str, results: list[SetResult], title: str, answer: str, *, plots: bool
) -> Finding:
    out = request.out or USUAL_OUT
    tables = coverage_tables(results, title)
    tables[0] = tables[0]._replace(notes=[answer, *tables[0].notes])
    data = [result.as_json() for result in results]
    finding = Finding(topic="anchors", answer=answer, tables=tables, data=data)
    figures = coverage_plots(results, title) if plots else {}
    finding.save(out, name, figures)
    write_text(out / f"{name}.csv", csv_text(*csv_lines(results)))
    messages.print(f"Tables, with the figures by class in {name}.csv, are in {out}")
    return finding
