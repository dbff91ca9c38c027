"""Everything to check on a GPU, in stages: `python benchmarks/gpu.py [STAGE...] --data DIR --weights FILE`.

It needs a checkout and the installed libraries, but no network if it is given ImageNet weights.
`fpn-repro report OUT` reads what it writes.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stages", nargs="*", help="names, or their beginnings; all by default")
parser.add_argument(
    "--data", help="real JPEGs in a COCO-format layout; generated scenes by default"
)
parser.add_argument(
    "--weights", help="torchvision's ImageNet weights for the ResNet; downloaded by default"
)
parser.add_argument("--depth", default="50", help="of that ResNet")
parser.add_argument("--out", default="outputs/gpu")
parser.add_argument(
    "--rehearse", action="store_true", help="every stage at the smallest scale, on the CPU"
)
parser.add_argument("--list", action="store_true", help="print the stages")
options = parser.parse_args()

common = [f"--out={options.out}", *([f"--data={options.data}"] if options.data else [])]
if options.rehearse:
    common += ["--profile=smoke", "--device=cpu"]
    timing, training = ["--steps=2", "--repeats=1"], []
else:
    common += ["--profile=full", "--device=cuda", f"--set=backbone.depth={options.depth}"]
    if options.weights:
        common += [f"--set=backbone.weights={options.weights}", "--set=backbone.style=torchvision"]
    timing = ["--steps=40", "--repeats=2"]
    training = [
        "--set=train.steps=300",
        "--set=train.warmup_steps=100",
        "--set=input.val_images=500",
    ]

# Without a GPU these tests run on the CPU, and those that cannot are skipped.
stages = {
    "tests": [
        "pytest",
        "-m",
        "gpu",
        "--rootdir",
        str(ROOT),
        str(ROOT / "tests/test_compilation.py"),
    ]
}
for precision in ("bf16", "fp32"):
    shared = [*common, f"--precision={precision}"]
    for name, flags in {
        "rpn-2": ["--batch=2"],
        "rpn-16": ["--batch=16"],
        "faster-2": ["--task=faster", "--batch=2"],
        "faster-16": ["--task=faster", "--batch=16"],
        "inference": ["--task=faster", "--inference"],
    }.items():
        stages[f"speed-{precision}-{name}"] = ["repro", "throughput", *shared, *timing, *flags]
    stages[f"train-{precision}"] = ["repro", "reproduce", "rpn", "--rows=c", *shared, *training]
stages["train-rows"] = [
    "repro",
    "reproduce",
    "rpn",
    "--impl=repro",
    *common,
    "--precision=bf16",
    *training,
]
stages["report"] = ["repro", "report", options.out]

chosen = [name for name in stages if name.startswith(tuple(options.stages or [""]))]
if options.list or not chosen:
    print("\n".join(stages))
    sys.exit(0 if options.list else 2)
environment = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
}
if not options.rehearse and subprocess.call(
    [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
):
    sys.exit("PyTorch sees no GPU. --rehearse runs every stage on the CPU.")
failed = []
for name in chosen:
    began = time.monotonic()
    status = subprocess.call([sys.executable, "-m", *stages[name]], env=environment)
    print(
        f"Stage {name}: {'FAILED' if status else 'done'} in {time.monotonic() - began:.0f} s",
        flush=True,
    )
    failed += [name] * bool(status)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
