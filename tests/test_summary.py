"""What a run's record keeps for claims and pictures, against pycocotools and by hand."""

import numpy as np
import pytest
from helpers import coco_file, write_json
from made_up_detector import detect, scenes
from test_compare import read, repeated

from repro.data.coco import read_annotations
from repro.data.split import Detections
from repro.metrics.by_image import resampled_counts
from repro.metrics.summary import Summary, summarise, summarise_run


@pytest.mark.parametrize(
    ("proposals", "metrics"), [(True, ["AR1000", "AR1000s"]), (False, ["AP", "AP50", "APs"])]
)
def test_a_stored_resample_is_the_score_of_the_images_that_it_draws(proposals, metrics, tmp_path):
    truth = scenes(12, classes=3)
    results = detect(truth, missed=0.2)
    how = {"proposals": proposals, "scorer": "pycocotools"}
    stored = summarise_run(*read(tmp_path, truth, results), [], None, **how)
    for index, counts in enumerate([np.ones(12, dtype=int), *resampled_counts(12, 3)]):
        expected = summarise(*read(tmp_path, *repeated(truth, results, counts)), **how).scores
        found = [stored.resamples(metric)[index] for metric in metrics]
        assert found == pytest.approx([expected[metric] for metric in metrics], abs=0.001)
    assert len({stored.resamples(metric)[0] for metric in metrics}) == len(metrics)


def test_each_level_is_credited_with_the_objects_that_it_finds(tmp_path):
    objects = [(0, 0, 10, 10, 1), (20, 0, 12, 12, 1), (50, 50, 100, 100, 1), (0, 99, 40, 40, 2)]
    file = write_json(tmp_path / "truth.json", coco_file([(200, 200, objects)]))
    # The second has IoU 0.72, which passes five of the ten thresholds. The last finds nothing.
    boxes = [(0, 0, 10, 10), (50, 50, 100, 72), (20, 0, 12, 12), (190, 190, 5, 5)]
    zeros = np.zeros(4, dtype=int)
    found = Detections(zeros, np.array(boxes, dtype=float), np.array([4, 3, 2, 1.0]), zeros)
    summary = summarise_run(
        read_annotations(file, tmp_path),
        found,
        [],
        None,
        proposals=True,
        scorer="hotcoco",
        levels=np.array([2, 4, 3, 5], dtype=np.uint8),
    )
    summary = Summary.model_validate_json(summary.model_dump_json())
    assert summary.by_size.objects == [0, 2, 0, 1, 1, 0, 0, 0]
    assert summary.by_size.recall == [0, 100, 0, 0, 50, 0, 0, 0]
    assert summary.by_size.by_level == {
        2: [0, 50, 0, 0, 0, 0, 0, 0],
        3: [0, 50, 0, 0, 0, 0, 0, 0],
        4: [0, 0, 0, 0, 50, 0, 0, 0],
        5: [0] * 8,
    }
    assert summary.missed_classes == ["dog"]
