"""Times every command: `python benchmarks/commands.py DATA_FOLDER ANNOTATION_FILE`.

The small inputs are generated scenes and the `smoke` profile. The large ones are the folder of
photographs, and the annotation file with made-up results. Each time is that of one whole process.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from made_up_results import write_results

from repro.data.coco import read_annotations
from repro.data.scenes import generated_scenes
from repro.files import RESOURCES

SMOKE, FEW = "--profile smoke", "--truth few.json --results"
COMMANDS = {
    "--help": ("", None),
    "score": ("few.json few-0.json", "many.json many-0.json"),
    "score --proposals": ("few.json few-0.json", "many.json proposals.json"),
    "data check": ("scenes", "photos"),
    "anchors show": ("fpn", None),
    "anchors compare": ("--annotations few.json", "--annotations many.json"),
    "anchors search": ("--annotations few.json", "--annotations many.json"),
    "gate record": (
        f"small.json {FEW} few-0.json",
        "large.json --truth many.json --results many-0.json",
    ),
    "gate check": (
        f"small.json {FEW} few-1.json",
        "large.json --truth many.json --results many-1.json",
    ),
    "train": (f"{SMOKE} --json", "--data photos --set train.steps=60 --json"),
    "evaluate": ("0.safetensors", "1.safetensors --data photos"),
    "predict": ("0.safetensors scenes/val2017/0001.jpg", "1.safetensors photos/val2017"),
    "weights export": ("0.safetensors 0.pth", "1.safetensors 1.pth"),
    "weights import": ("0.pth small.safetensors", "1.pth large.safetensors"),
    "reproduce rpn": (SMOKE, None),
    "reproduce detection": (SMOKE, None),
    "parity": (SMOKE, ""),
    "throughput": (SMOKE, None),
    "report": ("results/throughput", "outputs"),
}


def seconds(folder: Path, command: str, size: int) -> float:
    began = time.perf_counter()
    arguments = [sys.executable, "-m", "repro", *command.split(), *COMMANDS[command][size].split()]
    finished = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    ended = time.perf_counter()
    if finished.returncode and not (
        command == "gate check" and finished.stdout
    ):  # any verdict will do
        sys.exit(f"{command} failed: {finished.stderr}")
    if command == "train":
        shutil.copy(json.loads(finished.stdout)["weights"], folder / f"{size}.safetensors")
    return ended - began


with tempfile.TemporaryDirectory() as name:
    folder, scenes = Path(name), generated_scenes()
    inputs = {"scenes": scenes, "few.json": scenes / "annotations/instances_val2017.json"}
    for link, target in (
        inputs | {"photos": Path(sys.argv[1]), "many.json": Path(sys.argv[2])}
    ).items():
        (folder / link).symlink_to(target.resolve())
    shutil.copytree(RESOURCES / "results/throughput", folder / "results/throughput")
    for stem in ("few", "many"):
        for seed in (0, 1):
            write_results(
                folder / f"{stem}-{seed}.json",
                read_annotations(folder / f"{stem}.json"),
                100,
                seed=seed,
            )
    write_results(folder / "proposals.json", read_annotations(folder / "many.json"), 1000, every=5)
    for command, both in COMMANDS.items():
        times = [
            f"{seconds(folder, command, size):.1f} s" if both[size] is not None else ""
            for size in (0, 1)
        ]
        print(f"| `{command}` | {' | '.join(times)} |", flush=True)
