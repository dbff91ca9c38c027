"""Tries other readings of the image ids, the boxes and the class ids, in that order.

A fault is named only if its reading fits far better than the plain one. A weak detector fits
badly under every reading, so it is never blamed on its file.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from repro.data.results import ResultFile
from repro.data.split import Array, Split
from repro.errors import listing
from repro.metrics.misreading.boxes import box_readings
from repro.metrics.misreading.ids import class_readings, image_readings
from repro.metrics.misreading.sample import Sample, fit, fit_needed

_GOOD_FIT = 0.25  # from here on, no other reading of the boxes or images is tried
_OBJECTS_TO_LEARN_CLASSES = 40


def find_misreadings(
    truth: Split, results: ResultFile, files: tuple[Path, Path], *, proposals: bool
) -> list[str]:
    """A sentence for each fault, with its remedy. `files` are those of the truth and results."""
    if not len(results.scores):
        return []
    search = _Search(truth, results, *files)
    if search.sample.mean_best(search.fits) < _GOOD_FIT:
        search.try_image_ids()
    if len(search.fits) and search.sample.mean_best(search.fits) < _GOOD_FIT:
        search.try_boxes()
    if len(search.fits) and not proposals:
        search.try_class_ids()
    return search.faults


class _Search:
    """Each fault that is found is corrected in the sample, so that the next can show."""

    def __init__(self, truth: Split, results: ResultFile, truth_file: Path, file: Path) -> None:
        self.truth = truth
        self.results = results
        self.truth_file = truth_file
        self.results_file = file
        self.faults: list[str] = []
        self.sample = Sample.draw(truth, results, results.images.positions)
        self.fits = fit(*self._boxes(self.sample))  # [P]

    def try_image_ids(self) -> None:
        given = self.sample.mean_best(self.fits)
        for meaning, positions in image_readings(self.results.images, self.truth):
            sample = Sample.draw(self.truth, self.results, positions)
            fits = fit(*self._boxes(sample))
            if (found := sample.mean_best(fits)) > fit_needed(given, len(sample.objects)):
                remedy = "Use the ids of the annotations, or give each result its `file_name`."
                self._report(self.results_file, f"image ids {meaning}", given, found, remedy)
                self.sample = sample
                self.fits = fits
                return

    def try_boxes(self) -> None:
        given = self.sample.mean_best(self.fits)
        needed = fit_needed(given, len(self.sample.objects))
        sizes = self.truth.sizes[self.truth.images[self.sample.pair_objects], ::-1].T.copy()
        best = None
        for reading in box_readings(*self._boxes(self.sample), sizes):
            fits = fit(reading.objects, reading.results)
            if (found := self.sample.mean_best(fits)) > needed:
                best = reading
                self.fits = fits
                needed = found + 0.02  # a less plain reading has to be clearly better
        if best:
            file = self.truth_file if best.of_truth else self.results_file
            found = self.sample.mean_best(self.fits)
            remedy = (
                "Both files need [x, y, width, height], from the top left corner, "
                "in the pixels of the image file."
            )
            self._report(file, f"boxes are {best.meaning}", given, found, remedy)

    def try_class_ids(self) -> None:
        classes = self.results.classes
        keys = classes.which[self.sample.pair_results]
        labels = self.truth.labels[self.sample.pair_objects]
        # Every class weighs the same, as in AP. A rare one then makes the mean less certain.
        object_labels = self.truth.labels[self.sample.objects]
        counts = np.bincount(object_labels)
        weights = 1 / (counts[object_labels] * np.count_nonzero(counts))
        effective_objects = 1 / np.square(weights).sum()

        def class_fit(read_labels: Array) -> float:
            return float(self.sample.best(self.fits * (read_labels == labels)) @ weights)

        given = class_fit(classes.positions[keys])
        remedy = "Use the category ids of the annotations, or give each result its `category` name."
        for meaning, positions in class_readings(classes, self.truth):
            # Ids that mean nothing until they are read in this way are evidence in themselves.
            explains_more = (positions >= 0).all() and (classes.positions < 0).any()
            needed = fit_needed(given, effective_objects, factor=1 if explains_more else 2)
            if (found := class_fit(positions[keys])) > needed:
                self._report(self.results_file, f"class ids {meaning}", given, found, remedy)
                return

        if len(self.sample.objects) < _OBJECTS_TO_LEARN_CLASSES or classes.by_name:
            return
        # Any other numbering: each half of the objects is read as the other half suggests.
        is_odd = np.searchsorted(self.sample.objects, self.sample.pair_objects) % 2 == 1
        from_odd = self._likeliest_labels(keys, labels, self.fits * is_odd)
        from_even = self._likeliest_labels(keys, labels, self.fits * ~is_odd)
        found = class_fit(np.where(is_odd, from_even[keys], from_odd[keys]))
        if found > fit_needed(given, effective_objects):
            pairs = self._renumbering(self._likeliest_labels(keys, labels, self.fits))
            fault = f"class ids are numbered in another way ({listing(pairs)})"
            self._report(self.results_file, fault, given, found, remedy)

    def _likeliest_labels(self, keys: Array, labels: Array, fits: Array) -> Array:
        """For each class key of the results, the label that its boxes fit most; -1 if none."""
        votes: dict[tuple[int, int], float] = {}
        for pair in np.flatnonzero(fits).tolist():
            choice = keys[pair], labels[pair]
            votes[choice] = votes.get(choice, 0) + fits[pair]
        likeliest = np.full(len(self.results.classes.keys), -1)
        for key, label in sorted(votes, key=votes.__getitem__):
            likeliest[key] = label
        return likeliest

    def _renumbering(self, labels: Array) -> Sequence[str]:
        classes = self.results.classes
        return [
            f"{key} is {self.truth.classes[label]}, whose id is {self.truth.class_ids[label]}"
            for key, label, given in zip(classes.keys, labels, classes.positions, strict=True)
            if label not in (-1, given)
        ]

    def _boxes(self, sample: Sample) -> tuple[Array, Array]:
        """Those of the objects and of the results, both [4, P]."""
        objects = self.truth.xywh[sample.pair_objects]
        return objects.T.copy(), self.results.xywh[sample.pair_results].T.copy()

    def _report(self, file: Path, fault: str, given: float, found: float, remedy: str) -> None:
        self.faults.append(
            f"{file}: the {fault}. Read in that way, the results recall {found:.0%} of a sample "
            f"of the objects, against {given:.0%} as they stand. {remedy}"
        )
