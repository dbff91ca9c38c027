"""Stored runs with scores of a test's choosing, which nothing was trained for."""

import json

import numpy as np

from repro.metrics.by_size import RecallBySize
from repro.metrics.summary import Summary
from repro.report.comparison import DETECTION_METRICS, PROPOSAL_METRICS
from repro.report.gather import comparisons, stored_runs
from repro.runs.implementations import absences
from repro.runs.record import Place, Record, Setup
from repro.settings import changes
from repro.settings.catalog import Catalog


def write_runs(folder, scores, *overrides, recipe="paper", impl="repro", data="cells", code="a1"):
    """`scores` has each row's score for each seed, which it gets on every metric."""
    catalog = Catalog.load(str(recipe), "quick", overrides)
    for row, by_seed in scores.items():
        settings = catalog.recipe(row)
        setup = Setup(
            key=f"{overrides}{data}".encode().hex()[::-1],
            recipe=catalog.recipe_name,
            base_recipe="paper",
            profile="quick",
            changes=changes.shared_changes(catalog, detectors=settings.has_roi_head),
            departures={},
            data=data,
            data_fingerprint=data,
            train_images=800,
            val_images=200,
            device="cpu",
            precision="fp32",
        )
        place = Place(
            setup=setup,
            table=catalog.table_of(row),
            row=row,
            title=catalog.row(row).title,
            changes=changes.row_changes(catalog, row),
            comparable=False,
            experiment=row,
            code=code,
            against=catalog.row(row).against,
            absences=absences(settings),
        )
        for seed, score in enumerate(by_seed):
            run = folder / "runs" / f"{row}-{impl.rpartition(':')[2]}-seed{seed}-{code}"
            Record(
                status="finished",
                name=run.name,
                row=row,
                impl=impl,
                action="train",
                seed=seed,
                settings=settings.model_dump(mode="json"),
                places=[place],
                environment={"hardware": "a CPU"},
                command=[],
                ended="2027-01-01T00:00:00",
                train_seconds=1,
                summary=_summary(score, not settings.has_roi_head, row),
                cost={"parameters": 1e6 * len(row), "flops": 2.5e9, "latency_seconds": 0.04},
            ).save(run)
            _write_logs(run, score)


def only_table(folder):
    [table] = comparisons(stored_runs(folder)[0])
    return table


def _summary(score, proposals, row):
    luck = np.random.default_rng(list(row.encode())).normal(0, 0.2, 200)
    resamples = [score, *(score + luck)]
    curves = {"recall_by_iou": np.linspace(2 * score, 0, 10), "recall_by_count": [score] * 5}
    curves |= {"precision_at_50": [score] * 101, "precision_at_75": [score / 2] * 101}
    by_level = {2: [score, score / 2] + [0] * 6, 3: [0, score / 2] + [0] * 6}
    by_size = RecallBySize(objects=[5, 9] + [0] * 6, recall=[score] * 8, by_level=by_level)
    return Summary(
        scores=dict.fromkeys(PROPOSAL_METRICS if proposals else DETECTION_METRICS, score),
        curves=curves,
        headline=resamples,
        gain=resamples,
        resampled=dict.fromkeys(["AR1000s", "AP50", "APs"], resamples),
        per_class=[] if proposals else [("red", score), ("platelet", 0), ("absent", None)],
        by_size=by_size if proposals else None,
    )


def _write_logs(run, score):
    logs = {
        "log": [{"step": step, "losses": {"all": 1 / step}} for step in (1, 2, 3, 4)],
        "validation": [
            {"step": step, "images": 9, "AR1000": score * step / 4} for step in (0, 2, 4)
        ],
    }
    for name, entries in logs.items():
        (run / f"{name}.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
