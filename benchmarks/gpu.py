"""Everything to check on a GPU: `python benchmarks/gpu.py [STAGE...] --data DIR --weights FILE`.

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
# MMDetection takes one group of images in a pass. With one group of 16, its passes are as large as
# ours.
SIXTEEN = ["--batch=16", "--set=train.images_per_loss=16"]
WORKLOADS = {
    "rpn-2": ["--batch=2"],
    "rpn-16": SIXTEEN,
    "faster-2": ["--task=faster", "--batch=2"],
    "faster-16": ["--task=faster", *SIXTEEN],
    "inference": ["--task=faster", "--inference"],
}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="names, or their beginnings; all by default")
    parser.add_argument("--data", help="real photographs; generated scenes by default")
    parser.add_argument("--weights", help="torchvision's ImageNet weights; downloaded by default")
    parser.add_argument("--depth", default="50", help="of the ResNet")
    parser.add_argument("--out", default="outputs/gpu")
    parser.add_argument("--rehearse", action="store_true", help="every stage, tiny, on the CPU")
    parser.add_argument("--list", action="store_true", help="print the stages")
    return parser.parse_args()


def all_stages(options: argparse.Namespace) -> dict[str, list[str]]:
    """Each stage's arguments for `python -m`."""
    common = [f"--out={options.out}"]
    if options.data:
        common.append(f"--data={options.data}")
    if options.rehearse:
        common += ["--profile=smoke", "--device=cpu"]
        timing = ["--steps=2", "--repeats=1"]
        training = []
    else:
        common += ["--profile=full", "--device=cuda", f"--set=backbone.depth={options.depth}"]
        if options.weights:
            common.append(f"--set=backbone.weights={options.weights}")
            common.append("--set=backbone.style=torchvision")
        timing = ["--steps=60", "--repeats=2"]
        settings = ["train.steps=300", "train.warmup_steps=100", "input.val_images=500"]
        training = [f"--set={setting}" for setting in settings]

    # Without a GPU these tests run on the CPU, and those that cannot are skipped.
    tests = str(ROOT / "tests/test_compilation.py")
    stages = {"tests": ["pytest", "-m", "gpu", "--rootdir", str(ROOT), tests]}
    table_1 = ["repro", "reproduce", "rpn", *common, *training]
    for precision in ("bf16", "fp32"):
        flag = f"--precision={precision}"
        for name, workload in WORKLOADS.items():
            throughput = ["repro", "throughput", *common, flag, *timing, *workload]
            stages[f"speed-{precision}-{name}"] = throughput
        stages[f"train-{precision}"] = [*table_1, "--rows=c", flag]
    stages["train-rows"] = [*table_1, "--impl=repro", "--precision=bf16"]
    stages["report"] = ["repro", "report", options.out]
    return stages


def main() -> None:
    options = parse_flags()
    stages = all_stages(options)
    chosen = [name for name in stages if name.startswith(tuple(options.stages or [""]))]
    if options.list or not chosen:
        print("\n".join(stages))
        sys.exit(0 if options.list else 2)
    sees_gpu = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if not options.rehearse and subprocess.call(sees_gpu):
        sys.exit("PyTorch sees no GPU. --rehearse runs every stage on the CPU.")

    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    failed = []
    for name in chosen:
        began = time.monotonic()
        command = [sys.executable, "-m", *stages[name]]
        if subprocess.call(command, env=os.environ | {"PYTHONPATH": search_path}):
            failed.append(name)
        verdict = "FAILED" if name in failed else "done"
        print(f"Stage {name}: {verdict} in {time.monotonic() - began:.0f} s", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
