"""Which files `predict` reads, and which it may replace: only those that it wrote itself."""

import json
from pathlib import Path
from typing import Any

from repro.data.images import IMAGE_SUFFIXES
from repro.data.place import files_under
from repro.errors import InputError, listing
from repro.files import read_json, write_text
from repro.report.pictures import is_our_picture

_RECORD_KEYS = ["image_id", "category_id", "bbox", "score", "file_name", "category"]


class PredictFiles:
    """For an image or a folder of `images`, and the folder `out`."""

    def __init__(self, images: Path, out: Path) -> None:
        self.results = out / "results.json"
        self.pictures = out / "pictures"
        self.root = images if images.is_dir() else images.parent
        self.names = files_under(images, IMAGE_SUFFIXES) if images.is_dir() else [images.name]

        self._unmarked_pictures: set[Path] = set()
        if self.results.exists():
            earlier_names = self._names_in_earlier_results()
            # Up to 0.2.2, pictures had no mark, and results had no line end.
            if earlier_names and not self.results.read_bytes().endswith(b"\n"):
                names = [*earlier_names, *self.names]
                self._unmarked_pictures = {self.picture_of(name).resolve() for name in names}
        if images.is_dir():
            self.names = [name for name in self.names if not self._is_ours(self.root / name)]
        if not self.names:
            raise InputError(f"{images} holds no image ({', '.join(sorted(IMAGE_SUFFIXES))}).")

    def picture_of(self, name: str) -> Path:
        return self.pictures / f"{name}.jpg"

    def write_results(self, results: list[dict[str, Any]]) -> None:
        write_text(self.results, json.dumps(results) + "\n")

    def refuse_replacing_others_pictures(self) -> None:
        targets = [self.picture_of(name) for name in self.names]
        if others := [file for file in targets if file.exists() and not self._is_ours(file)]:
            raise InputError(
                f"Pictures would replace files that `predict` did not write: {listing(others)}. "
                "Choose another --out, or add --no-pictures."
            )

    def _is_ours(self, file: Path) -> bool:
        return is_our_picture(file) or file.resolve() in self._unmarked_pictures

    def _names_in_earlier_results(self) -> set[str]:
        """Raises InputError if something else wrote the file."""
        try:
            records = read_json(self.results)
        except InputError:
            records = None
        if isinstance(records, list) and all(
            isinstance(record, dict) and list(record) == _RECORD_KEYS for record in records
        ):
            return {str(record["file_name"]) for record in records}
        raise InputError(
            f"{self.results} exists, and `predict` did not write it. "
            "Move it, or choose another --out."
        )
