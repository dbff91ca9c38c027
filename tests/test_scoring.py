import contextlib
import io
import json

import numpy as np
import pytest
from helpers import coco_file, write_json
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from repro.data.coco import read_annotations, read_results
from repro.metrics.coco import Precision, coco_recall
from repro.metrics.recall import BestPairRecall


def results_of(*boxes, image=1, category=1):
    return [
        {"image_id": image, "category_id": category, "bbox": list(box), "score": 1 - rank / 1e4}
        for rank, box in enumerate(boxes)
    ]


@pytest.fixture
def score(command, tmp_path):
    def run(truth, results, flags=""):
        files = (
            write_json(tmp_path / "truth.json", truth),
            write_json(tmp_path / "results.json", results),
        )
        return command("score", *files, flags, "--json").json

    return run


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
def test_published_statistics_are_reproduced(scorer, command, real_data):
    folder = real_data / "detections"
    for results, known in json.loads((folder / "pycocotools_stats.json").read_text()).items():
        scores = command(
            "score", folder / known["ground_truth"], folder / results, "--json --scorer", scorer
        ).json
        assert list(scores)[:6] == ["AP", "AP50", "AP75", "APs", "APm", "APl"]
        assert list(scores.values()) == pytest.approx(
            [100 * value for value in known["stats"]], abs=1e-9
        )


@pytest.mark.parametrize(
    ("flags", "step", "expected"),
    [
        ("", 1, 70),
        ("--matching best-pair", -1, 70),
        ("--matching coco", 1, 55),
        ("--matching coco", -1, 70),
    ],
)
def test_the_input_that_separates_the_two_matchings(flags, step, expected, score):
    truth = coco_file([(200, 200, [(0, 0, 100, 100), (30, 0, 100, 100)])])
    proposals = results_of(*[(12, 0, 100, 100), (0, 0, 100, 100)][::step], category=0)
    expected = {
        "AR100": expected,
        "AR1000": expected,
        "AR1000s": None,
        "AR1000m": None,
        "AR1000l": expected,
    }
    assert score(truth, proposals, f"--proposals {flags}") == pytest.approx(expected)


@pytest.mark.parametrize(
    "flags", ["", "--scorer pycocotools", "--proposals", "--proposals --matching coco"]
)
def test_no_results_score_zero(flags, score):
    scores = score(coco_file([(50, 50, [(0, 0, 10, 10)])]), [], flags)
    assert set(scores.values()) == {0, None}


@pytest.mark.parametrize("matching", ["best-pair", "coco"])
def test_only_the_best_scored_proposals_count_and_empty_images_count_too(matching, score):
    truth = coco_file(
        [(50, 50, [(0, 0, 10, 10), (0, 20, 10, 10)]), (50, 50, [(0, 0, 10, 10), (0, 20, 10, 10)])]
    )
    miss = (30, 30, 5, 5)
    proposals = results_of(*[miss] * 100, (0, 0, 10, 10), *[miss] * 899, (0, 20, 10, 10))[::-1]
    scores = score(truth, proposals, f"--proposals --matching {matching}")
    assert (scores["AR100"], scores["AR1000"]) == (0, 25)


@pytest.mark.parametrize("ids", [(0, 1), ("a", "b"), (2**63, 2**63 + 1)])
def test_ids_are_opaque(ids, score):
    truth = coco_file([(50, 50, [(0, 0, 10, 10)]), (50, 50, [(20, 20, 10, 10)])])
    for image, annotation, id_ in zip(truth["images"], truth["annotations"], ids, strict=True):
        image["id"] = id_
        annotation.update(image_id=str(id_), id=0)
        del annotation["area"], annotation["iscrowd"]
    results = results_of((0, 0, 10, 10), image=ids[0]) + results_of((20, 20, 10, 10), image=ids[1])
    scores = score(truth, results, "--per-class")
    assert scores["AP"] == pytest.approx(100)
    assert scores["per_class"] == [
        {"class": "cat", "AP": pytest.approx(100)},
        {"class": "dog", "AP": None},
    ]


def random_case(seed):
    rng = np.random.default_rng(seed)

    def boxes(count):
        return np.hstack(
            [rng.uniform(0, 40, (count, 2)), rng.uniform(15, 140, (count, 1)) * [1, 0.9]]
        ).tolist()

    truth = coco_file(
        [(200, 200, [(*box, int(rng.integers(1, 3))) for box in boxes(n)]) for n in (6, 0, 3, 1)]
    )
    for annotation in truth["annotations"]:
        annotation |= {
            "iscrowd": int(rng.random() < 0.15),
            "area": annotation["area"] * rng.uniform(0.4, 1),
        }
    results = [
        {
            "image_id": image,
            "category_id": int(rng.integers(1, 3)),
            "bbox": box,
            "score": rng.random(),
        }
        for image, count in ((1, 130), (2, 3), (3, 5))
        for box in boxes(count)
    ]
    return truth, results


def read_case(folder, truth, results, **how):
    split = read_annotations(write_json(folder / "truth.json", truth))
    return split, read_results(write_json(folder / "results.json", results), split, **how)


def pycocotools_statistics(folder, **parameters):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(folder / "truth.json")
        evaluation = COCOeval(truth, truth.loadRes(str(folder / "results.json")), "bbox")
        vars(evaluation.params).update(parameters)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [None if value < 0 else 100 * value for value in evaluation.stats]


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_coco_statistics_equal_pycocotools_on_the_raw_files(tmp_path_factory, seed):
    folder = tmp_path_factory.mktemp("case")
    case = read_case(folder, *random_case(seed))
    assert list(Precision(*case).scores().values()) == pytest.approx(pycocotools_statistics(folder))
    expected = pycocotools_statistics(folder, useCats=0, maxDets=[1, 100, 1000])[7:]
    assert list(coco_recall(*case).values()) == pytest.approx(expected)


def iou(a, b):
    shared = np.prod(
        [max(0, min(a[k] + a[k + 2], b[k] + b[k + 2]) - max(a[k], b[k])) for k in (0, 1)]
    )
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


def brute_force_recall(truth, results, count, low=0, high=1e10):
    overlaps = []
    for image in truth["images"]:
        objects = [
            annotation["bbox"]
            for annotation in truth["annotations"]
            if annotation["image_id"] == image["id"]
            if not annotation["iscrowd"] and low <= annotation["area"] <= high
        ]
        in_image = [record for record in results if record["image_id"] == image["id"]]
        ranked = sorted(in_image, key=lambda record: -record["score"])
        proposals = [record["bbox"] for record in ranked[:count]]
        while objects and proposals:
            best, object_, proposal = max((iou(a, b), a, b) for a in objects for b in proposals)
            objects.remove(object_)
            proposals.remove(proposal)
            overlaps.append(best)
        overlaps += [0] * len(objects)
    if not overlaps:
        return None
    return 100 * np.mean(np.array(overlaps)[:, None] >= np.arange(10, 20) / 20)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_best_pair_recall_equals_brute_force(tmp_path_factory, seed):
    case = random_case(seed)
    scores = BestPairRecall(
        *read_case(tmp_path_factory.mktemp("case"), *case, proposals=True)
    ).scores()
    variants = [(100,), (1000,), (1000, 0, 32**2), (1000, 32**2, 96**2), (1000, 96**2)]
    assert list(scores.values()) == pytest.approx(
        [brute_force_recall(*case, *variant) for variant in variants]
    )
