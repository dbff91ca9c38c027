"""Which anchors cover my objects? Answered from the annotations alone, and on request by training."""

from collections.abc import Sequence
from dataclasses import replace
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
from repro.settings.request import Request
lazy from repro.metrics.anchor_search import fit_anchors
lazy from repro.report.anchor_plots import coverage_plots, first_cell
lazy from repro.report.style import save
lazy from repro.runs.executor import Executor
lazy from repro.runs.planner import Planner

USUAL_OUT = Path("outputs/anchors")
_ROW = "1c"
_HELD_OUT = 0.3  # of a lone split, for a search


def show(request: Request, name: str) -> tuple[list[list[float]], Grid]:

    recipe, boxes, lines = _recipe(request, name), [], []
    inclusive = recipe.anchors.convention == "caffe"
    for level in recipe.rpn.levels:
        for box in cell_anchors(recipe, level).astype(np.float64):
            boxes.append(np.round(box - np.array([0, 0, 1, 1]) * inclusive, 5).tolist())
            lines.append(
                [str(level), *(f"{one:.5g}" for one in (*boxes[-1], *(box[2:] - box[:2])))]
            )
    drawing = (request.out or USUAL_OUT) / f"{Path(name).stem}.png"
    save(first_cell(Path(name).stem, recipe), drawing)
    notes = ["Corners are inclusive: a width is x2 - x1 + 1."] * inclusive + [
        f"The drawing is {drawing}"
    ]
    header = ["level", "x1", "y1", "x2", "y2", "width", "height"]
    return boxes, Grid(
        f"{name}: {anchor_set(name).title}", header, [lines], notes, range(len(header))
    )


def compare(
    request: Request, names: Sequence[str], trained_by: Sequence[str], seeds: int, plots: bool
) -> Finding:
    if not trained_by:  # nothing is trained, so the real scale costs nothing
        request = replace(request, profile=request.profile or "full")
    recipes = {name: _recipe(request, name) for name in names or named_anchor_sets()}
    layout = find_layout(request)
    survey = Survey(layout, [chosen := layout.train or next(iter(layout.splits))])
    survey.problems.raise_errors()
    split = _sized(survey, chosen, survey.splits[chosen])
    placed = {
        settings: _placed(split, recipe)
        for settings, recipe in {one.input: one for one in recipes.values()}.items()
    }
    results = [
        SetResult(name, recipe, split, placed[recipe.input], cover(placed[recipe.input], recipe))
        for name, recipe in recipes.items()
    ]
    for result in results if trained_by else []:
        _train(
            replace(request, anchors=result.name, out=request.out or USUAL_OUT),
            result,
            trained_by,
            seeds,
        )
    best = max(results, key=lambda one: one.coverage.best_iou.mean())
    answer = f"On {layout.name}, {best.name} fits best of {len(results)}: mean best IoU {best.coverage.best_iou.mean():.3f}."
    return _conclude(request, "anchors", results, f"Anchors on {layout.name}", answer, plots=plots)


def search(request: Request, start: str, budget: int | None, plots: bool) -> Finding:

    request = replace(request, profile=request.profile or "full")
    if len(find_layout(request).splits) == 1:
        request = replace(request, val_share=request.val_share or _HELD_OUT)
    recipe, (survey, names, *splits) = _recipe(request, start), read_splits(request)
    train, val = (_sized(survey, name, split) for name, split in zip(names, splits, strict=True))
    fitted_on, held_out = _placed(train, recipe), _placed(val, recipe)
    before = SetResult(start, recipe, val, held_out, cover(held_out, recipe))
    per_ratio = before.of_anchors()["anchors_per_image"] / len(recipe.anchors.ratios)
    ratio_count = (
        len(recipe.anchors.ratios) if budget is None else min(9, int((budget + 0.5) / per_ratio))
    )
    if not ratio_count:
        raise InputError(
            f"On the levels of {start}, a single ratio takes {per_ratio:,.0f} anchors. Raise --budget."
        )

    anchors = fit_anchors(fitted_on, recipe, ratio_count)
    found = recipe.model_copy(update={"anchors": anchors})
    after = SetResult("searched", found, val, held_out, cover(held_out, found))
    file, data = (request.out or USUAL_OUT) / "searched.yaml", survey.layout.name
    settings = anchor_set(start).settings | {"anchors": anchors.model_dump(mode="json")}
    title = f"fitted to {len(train)} images of {data}, at short side {recipe.input.short_side}"
    write_text(
        file,
        yaml.safe_dump(
            {"title": title, "settings": settings}, sort_keys=False, default_flow_style=None
        ),
    )
    messages.print(f"To train with it: --anchors {file}")
    scores = [f"{one.coverage.best_iou.mean():.3f}" for one in (before, after)]
    answer = (
        f"Sizes {list(anchors.sizes)} and ratios {list(anchors.ratios)}, {title}, take mean best IoU on held-out "
        f"images from {scores[0]} to {scores[1]}."
    )
    return _conclude(
        request,
        "search",
        [before, after],
        f"Anchors on held-out images of {data}",
        answer,
        plots=plots,
    )


def _recipe(request: Request, name: str) -> Recipe:
    return replace(request, anchors=name).catalog().recipe(_ROW)


def _sized(survey: Survey, name: str, split: Split) -> Split:
    """Images are opened only if the annotations do not give their sizes."""
    split = split if split.sizes.all() else survey.check_images(name, split, rescale=True).split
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
    first, *rest = coverage_tables(results, title)
    tables, out = [first._replace(notes=[answer, *first.notes]), *rest], request.out or USUAL_OUT
    finding = Finding(
        topic="anchors", answer=answer, tables=tables, data=[one.as_json() for one in results]
    )
    figures = {}
    if plots:
        figures = coverage_plots(results, title)
    finding.save(out, name, figures)
    write_text(out / f"{name}.csv", csv_text(*csv_lines(results)))
    messages.print(f"Tables, with the figures by class in {name}.csv, are in {out}")
    return finding
