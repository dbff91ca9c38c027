"""Times commands: `python benchmarks/commands.py DATA_FOLDER ANNOTATION_FILE [COMMAND...]`.

The small inputs are generated scenes and the `smoke` profile. The large ones are the folder of
photographs, and the annotation file with made-up results. Each time is that of one whole process,
and memory is the peak of the largest process that it starts. With no COMMAND, all are timed. Those
that read a model or a run need a command before them that trains.
"""

import json
import multiprocessing
import os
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
TENFOLD = (
    f"{SMOKE} --data photos --out tenfold "
    "--set input.train_images=160 --set input.val_images=40 --set train.steps=30"
)
PAFPN = "--recipe examples/pafpn.yaml"
# What the Python interface is given to do, with the arguments below
PROGRAMS = {
    "api.evaluate": "api.evaluate(*sys.argv[1:])",
    "api.Predictor": "api.Predictor(sys.argv[1])(sorted(Path().glob(sys.argv[2])))",
    "api.train": "api.train(sys.argv[1], profile='smoke', settings=sys.argv[2:], out='api')",
}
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
    "compare": (
        "few-0.json few-1.json --truth few.json",
        "many-0.json many-1.json --truth many.json",
    ),
    "train": (f"{SMOKE} --json", "--data photos --profile small --set train.steps=30 --json"),
    "evaluate": ("0.safetensors", "1.safetensors --data photos"),
    "predict": ("0.safetensors scenes/val2017/0001.jpg", "1.safetensors photos/val2017"),
    "weights export": ("0.safetensors 0.pth", "1.safetensors 1.pth"),
    "weights import": ("0.pth small.safetensors", "1.pth large.safetensors"),
    "api.evaluate": ("0.safetensors", "1.safetensors photos"),
    "api.Predictor": ("0.safetensors scenes/val2017/0001.jpg", "1.safetensors photos/val2017/*"),
    "api.train": ("scenes", "photos input.train_images=160 input.val_images=40 train.steps=30"),
    "reproduce rpn": (SMOKE, TENFOLD),
    "reproduce detection": (SMOKE, TENFOLD),
    "reproduce rpn --rows pafpn": (f"{SMOKE} {PAFPN}", f"{TENFOLD} {PAFPN}"),
    "reproduce detection --dry-run": (
        SMOKE,
        "--data photos --profile full --rows a,c,f --seeds 10",
    ),
    "ladder rpn": (f"{SMOKE} --rows a,c", None),
    "status": ("outputs", "copies"),
    "parity": (SMOKE, None),
    "throughput": (SMOKE, None),
    "report": ("results/throughput", "results/coco-mini"),
}


def measured(folder: Path, command: str, size: int) -> str:
    if command == "status" and size:
        for copy in range(10):
            shutil.copytree(folder / "outputs", folder / "copies" / str(copy))
    program = ["-m", "repro", *command.split()]
    if command in PROGRAMS:
        imports = "import sys; from pathlib import Path; from repro import api"
        program = ["-c", f"{imports}; {PROGRAMS[command]}"]
    arguments = [sys.executable, *program, *COMMANDS[command][size].split()]
    answer, messages = folder / "answer", folder / "messages"
    with answer.open("w") as stdout, messages.open("w") as stderr:
        began = time.perf_counter()
        process = subprocess.Popen(arguments, cwd=folder, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    is_a_verdict = command == "gate check" and answer.stat().st_size
    if status and not is_a_verdict:
        sys.exit(f"{command} failed: {messages.read_text()}")
    if command == "train":
        shutil.copy(json.loads(answer.read_text())["weights"], folder / f"{size}.safetensors")
    return f"{seconds:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB"


def write_inputs(folder: Path) -> None:
    scenes = generated_scenes()
    inputs = {"scenes": scenes, "few.json": scenes / "annotations/instances_val2017.json"}
    for link, target in (
        inputs | {"photos": Path(sys.argv[1]), "many.json": Path(sys.argv[2])}
    ).items():
        (folder / link).symlink_to(target.resolve())
    for copied in ("results/throughput", "results/coco-mini", "examples"):
        shutil.copytree(RESOURCES / copied, folder / copied)
    for stem in ("few", "many"):
        for seed in (0, 1):
            write_results(
                folder / f"{stem}-{seed}.json",
                read_annotations(folder / f"{stem}.json"),
                100,
                seed=seed,
            )
    write_results(folder / "proposals.json", read_annotations(folder / "many.json"), 1000, every=5)


def main(folder: Path) -> None:
    # In another process, because a command's peak memory starts from that of this one.
    writer = multiprocessing.Process(target=write_inputs, args=[folder])
    writer.start()
    writer.join()
    if writer.exitcode:
        sys.exit("The inputs could not be written.")
    for command in sys.argv[3:] or COMMANDS:
        both = COMMANDS[command]
        times = [
            measured(folder, command, size) if both[size] is not None else "" for size in (0, 1)
        ]
        print(f"| `{command}` | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
