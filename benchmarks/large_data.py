"""Start-up on annotations the size of train2017: `python benchmarks/large_data.py DATA_FOLDER`.

The folder's training images are linked to again and again, under 118,287 names with 860,001
outlined boxes.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

from repro.backend.device import Device
from repro.backend.source import Source
from repro.data.dataset import open_dataset
from repro.data.plan import View
from repro.engine.loader import Batches
from repro.settings.catalog import Catalog
from repro.settings.request import DataSource

IMAGES, BOXES = 118_287, 860_001


def write_data(source: Path, root: Path) -> None:
    content = json.loads((source / "annotations/instances_train2017.json").read_bytes())
    (root / "annotations").mkdir(parents=True)
    (root / "train2017").mkdir()
    for name in ("val2017", "annotations/instances_val2017.json"):
        (root / name).symlink_to(source / name)

    images = []
    for id_ in range(IMAGES):
        original = content["images"][id_ % len(content["images"])]
        name = f"{id_:012}.jpg"
        (root / "train2017" / name).symlink_to(source / "train2017" / original["file_name"])
        images.append(original | {"id": id_, "file_name": name})

    rng = np.random.default_rng(0)
    outline = [rng.uniform(0, 640, 52).round(2).tolist()]  # brings the file to train2017's size
    annotations = [
        {
            "id": id_ + 1,
            "image_id": id_ % IMAGES,
            "category_id": content["categories"][id_ % 3]["id"],
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": 0,
            "segmentation": outline,
        }
        for id_, box in enumerate(rng.uniform(5, 100, (BOXES, 4)).round(2).tolist())
    ]
    content = {"images": images, "categories": content["categories"], "annotations": annotations}
    (root / "annotations/instances_train2017.json").write_text(json.dumps(content))


def seconds_to_first_step(root: Path) -> float:
    """With one validation image, as the predictions before training do not grow with the data."""
    command = [sys.executable, "-m", "repro", "reproduce", "rpn", "--rows=c", "--impl=repro"]
    command += ["--profile=full", f"--data={root / 'data'}", f"--out={root / 'out'}"]
    command += ["--set=train.batch=2", "--set=input.val_images=1"]
    for file in root.glob("out/runs/*/*"):
        file.unlink()
    began = time.perf_counter()
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    logs: list[Path] = []
    while process.poll() is None and not logs:
        time.sleep(0.02)
        logs = [log for log in root.glob("out/runs/*/log.jsonl") if log.stat().st_size]
    first_step = json.loads(logs[0].read_text().splitlines()[0])
    seconds = time.perf_counter() - began - first_step["seconds"]
    process.terminate()
    process.wait()
    return seconds


class Labelling(Batches):
    """Reads annotations as the loader does, but no pixels. Gives its process's private MB."""

    def __getitem__(self, views: list[View]) -> float:
        split = self.source.split
        for view in views:
            split.objects(view.image), split.files[view.image], split.size_of(view.image)
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
        return (
            sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1000
        )


def measure_loader_processes(root: Path) -> None:
    recipe = Catalog.load("paper", "full").recipe("1c")
    train = open_dataset(DataSource(data=root / "data"), recipe.input).train
    batches = Labelling(recipe, Source(train.stored_in(root, "train")), Device(), training=True)
    steps = np.array_split(np.random.default_rng(0).permutation(len(train)), 200)
    views = [[View(image, (1, 1), (1, 1)) for image in images.tolist()] for images in steps]
    multiprocessing.set_forkserver_preload(["repro.engine.implementation"])  # as a worker does
    for turn in ("first", "second"):
        began = time.perf_counter()
        loader = iter(DataLoader(batches, None, sampler=views, num_workers=2))
        memory = [next(loader), next(loader)]
        seconds = time.perf_counter() - began
        memory += loader
        print(
            f"The {turn} loader starts in {seconds:.1f} s. A process's private memory: "
            f"{memory[2]:.0f} MB early in a pass, {memory[-2]:.0f} MB at its end"
        )


def main(root: Path) -> None:
    os.environ["FPN_REPRO_CACHE"] = str(root / "cache")
    write_data(Path(sys.argv[1]).resolve(), root / "data")
    size = (root / "data/annotations/instances_train2017.json").stat().st_size
    print(f"Annotations: {size / 1e6:.0f} MB")
    print("To the first step, twice:", *(f"{seconds_to_first_step(root):.1f} s" for _ in range(2)))

    began = time.perf_counter()
    command = [sys.executable, "-m", "repro", "data", "check", "data", "--no-images"]
    cold = os.environ | {"FPN_REPRO_CACHE": "cold"}
    subprocess.run(command, cwd=root, env=cold, capture_output=True, check=True)
    print(f"data check --no-images, with nothing cached: {time.perf_counter() - began:.1f} s")
    measure_loader_processes(root)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
