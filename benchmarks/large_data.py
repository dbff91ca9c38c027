"""Start-up on annotations the size of train2017: `python benchmarks/large_data.py DATA_FOLDER`.

The folder's training images are linked to again and again, under 118,287 names with 860,001 outlined boxes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from repro.backend.interface import Setup, Source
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
    images = [
        content["images"][id_ % len(content["images"])] | {"id": id_} for id_ in range(IMAGES)
    ]
    for image in images:
        (root / "train2017" / f"{image['id']:012}.jpg").symlink_to(
            source / "train2017" / image["file_name"]
        )
        image["file_name"] = f"{image['id']:012}.jpg"
    rng = np.random.default_rng(0)
    outline = json.dumps(
        [rng.uniform(0, 640, 52).round(2).tolist()]
    )  # brings the file to train2017's size
    boxes = ",".join(
        f'{{"id": {id_ + 1}, "image_id": {id_ % IMAGES}, "category_id": {content["categories"][id_ % 3]["id"]}, '
        f'"bbox": {box}, "area": {box[2] * box[3]}, "iscrowd": 0, "segmentation": {outline}}}'
        for id_, box in enumerate(rng.uniform(5, 100, (BOXES, 4)).round(2).tolist())
    )
    head = json.dumps({"images": images, "categories": content["categories"]})[:-1]
    (root / "annotations/instances_train2017.json").write_text(
        f'{head}, "annotations": [{boxes}]}}'
    )


def seconds_to_first_step(root: Path) -> float:
    command = [
        sys.executable,
        "-m",
        "repro",
        "reproduce",
        "rpn",
        "--rows=c",
        "--impl=repro",
        "--profile=full",
    ]
    flags = [f"--data={root / 'data'}", f"--out={root / 'out'}", "--set=train.batch=2"]
    for log in root.glob("out/runs/*/*"):
        log.unlink()
    began, process = (
        time.perf_counter(),
        subprocess.Popen([*command, *flags], stderr=subprocess.DEVNULL),
    )
    while process.poll() is None and not (
        logs := [one for one in root.glob("out/runs/*/log.jsonl") if one.stat().st_size]
    ):
        time.sleep(0.02)
    seconds = (
        time.perf_counter() - began - json.loads(logs[0].read_text().splitlines()[0])["seconds"]
    )
    process.terminate()
    process.wait()
    return seconds


class Labelling(Batches):
    """Reads every image's annotations as the loader does, but no pixels, and gives its process's private memory."""

    def __getitem__(self, views: list[View]) -> float:
        for view in views:
            (
                self.split.objects(view.image),
                self.split.files[view.image],
                self.split.size_of(view.image),
            )
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith("Private")) / 1000


with tempfile.TemporaryDirectory() as name:
    root = Path(name)
    os.environ["FPN_REPRO_CACHE"] = str(root / "cache")
    write_data(Path(sys.argv[1]).resolve(), root / "data")
    print(
        f"Annotations: {(root / 'data/annotations/instances_train2017.json').stat().st_size / 1e6:.0f} MB"
    )
    print("To the first step, twice:", *(f"{seconds_to_first_step(root):.1f} s" for _ in range(2)))

    began = time.perf_counter()
    command = [sys.executable, "-m", "repro", "data", "check", "data", "--no-images"]
    subprocess.run(
        command,
        cwd=root,
        env=os.environ | {"FPN_REPRO_CACHE": "cold"},
        capture_output=True,
        check=True,
    )
    print(f"data check --no-images, with nothing cached: {time.perf_counter() - began:.1f} s")

    recipe = Catalog.load("paper", "full").recipe("1c")
    train = open_dataset(DataSource(data=root / "data"), recipe.input).train
    batches = Labelling(Setup(recipe, 3), Source(train.stored_in(root, "train")), training=True)
    order = np.array_split(np.random.default_rng(0).permutation(len(train)), 200)
    views = [[View(image, (1, 1), (1, 1)) for image in some.tolist()] for some in order]
    memory = list(torch.utils.data.DataLoader(batches, None, sampler=views, num_workers=2))
    print(
        f"A worker's private memory: {memory[2]:.0f} MB early in a pass, {memory[-2]:.0f} MB at its end"
    )
