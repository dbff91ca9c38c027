"""LVIS's rules of scoring, put in COCO's terms so that every scorer follows them."""

from dataclasses import replace

import numpy as np

from repro.data.split import Array, Detections, Split
from repro.metrics.caps import LVIS_DETECTIONS

_EVERYWHERE = (-1e6, -1e6, 2e6, 2e6)


def apply_lvis_rules(truth: Split, detections: Detections) -> tuple[Split, Detections]:
    """Other data is returned as it is, and a second call changes nothing.

    A detection counts only in an image that is known to hold its class or not to. Where some
    objects of the class have no box, one that matches nothing is forgiven, as it is on a crowd.
    """
    if not truth.is_lvis:
        return truth, detections

    def pair_numbers(images: Array, labels: Array) -> Array:
        return images * len(truth.classes) + labels

    checked = np.append(pair_numbers(truth.images, truth.labels), pair_numbers(*truth.absent.T))
    detections = detections.best(LVIS_DETECTIONS)
    counted = np.isin(pair_numbers(detections.images, detections.labels), checked)

    crowd_images, crowd_labels = truth.incomplete.T
    count = len(crowd_images)
    images = np.append(truth.images, crowd_images)
    order = np.argsort(images, kind="stable")
    truth = replace(
        truth,
        images=images[order],
        xywh=np.vstack([truth.xywh, np.tile(_EVERYWHERE, (count, 1))])[order],
        labels=np.append(truth.labels, crowd_labels)[order],
        areas=np.append(truth.areas, np.ones(count))[order],
        crowd=np.append(truth.crowd, np.ones(count, dtype=bool))[order],
        incomplete=truth.incomplete[:0],
    )
    return truth, detections.subset(counted)
