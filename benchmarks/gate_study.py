"""What catches each planted fault, and do harmless changes pass?

`python benchmarks/gate_study.py [NAME...]` makes each change in a copy of the code, and checks
that copy against the committed reference.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Change(NamedTuple):
    file: str = ""
    old: str = ""
    new: str = ""
    environment: dict[str, str] = {}


FAULTS = {
    "boxes not flipped with the image": Change(
        "engine/loader.py", "(view.image), view.size, view.flip)", "(view.image), view.size, False)"
    ),
    "anchors shifted by half a pixel": Change(
        "model/anchors.py", "settings.offset * stride)", "settings.offset * stride + 0.5)"
    ),
    "colour channels swapped": Change(
        "model/detector.py", 'style == "msra" else', 'style != "msra" else'
    ),
    "RoI level rounded up": Change("model/roi_pooling.py", "torch.floor(4 +", "torch.ceil(4 +"),
    "top-down path lost": Change(
        "model/fpn.py", "return self.top_down and level < self.top", "return False"
    ),
    "NMS on proposals at 0.5": Change("model/rpn.py", "self.settings.nms_iou", "0.5"),
    "NMS on detections at 0.7": Change("model/roi_head.py", "self.settings.nms_iou", "0.7"),
    "RoI loss divided by every image's RoIs twice": Change(
        "model/roi_head.py", "keepdim=True).clamp(min=1))", "keepdim=True).clamp(min=1).square())"
    ),
    "RPN loss divided per image, not per pair": Change(
        "engine/anchor_samples.py", "return 1 / per_group", "return images_per_loss / per_group"
    ),
    "offset scales forgotten in decoding": Change(
        "model/roi_head.py", "labels] * self.offset_scales", "labels]"
    ),
    "width and height exchanged in RPN targets": Change(
        "model/rpn.py", "samples.objects)", "samples.objects)[:, [0, 1, 3, 2]]"
    ),
    "rate never decays": Change("settings/recipe.py", "self.rate * 0.1 **", "self.rate * 1.0 **"),
    "recall scored from IoU 0.55": Change(
        "metrics/recall.py", "linspace(0.5, 0.95, 10)", "linspace(0.55, 0.95, 9)"
    ),
    "one class never detected": Change(
        "model/roi_head.py",
        "logits.softmax(dim=1)[:, :-1]",
        "logits.softmax(dim=1)[:, :-1].index_fill(1, torch.tensor([0]), 0)",
    ),
    "one class's boxes shifted": Change(
        "model/roi_head.py",
        "boxes[kept], scores",
        "boxes[kept] + 4 * (labels[kept, None] == 0), scores",
    ),
    "x and y swapped in RoIAlign": Change(
        "kernels/sparse_pooling.py", "boxes[:, :2, None, None]", "boxes[:, [1, 0], None, None]"
    ),
    "ImageNet weights not loaded": Change(
        "backend/weights.py", "_from_imagenet(imagenet, shapes) if imagenet else {}", "{}"
    ),
}
HARMLESS = {
    "two threads": Change(environment={"OMP_NUM_THREADS": "2"}),
    "AVX2 kernels": Change(
        environment={"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    ),
    "no vector instructions in ATen or OpenCV": Change(
        environment={
            "ATEN_CPU_CAPABILITY": "default",
            "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX2,FMA3,FP16,AVX",
            "OPENCV_IPP": "disabled",
        }
    ),
    "channels-first backbone": Change(
        "model/detector.py", ".permute(0, 3, 1, 2)", ".permute(0, 3, 1, 2).contiguous()"
    ),
    "losses summed in reverse": Change(
        "model/rpn.py",
        "(class_loss * samples.weights).sum()",
        "(class_loss.flip(0) @ samples.weights.flip(0))",
    ),
    "gradients accumulated pair by pair": Change("backend/device.py", "_FULL_SIZE_IMAGE // 2", "1"),
    "SGD not fused": Change("engine/train.py", "momentum, fused=True", "momentum"),
    "batch norm not folded": Change(
        "model/backbone.py",
        "conv2d(x, conv.weight * scale[:, None, None, None], shift, conv.stride[0])",
        "conv(x) * scale[:, None, None] + shift[:, None, None]",
    ),
    "torchvision's RoI pooling": Change(
        "model/roi_pooling.py", "if eager_on_cpu(boxes):", "if False:"
    ),
    "box centres written another way": Change(
        "model/boxes.py",
        "(boxes[..., :2] + boxes[..., 2:]) / 2,",
        "boxes[..., :2] + 0.5 * (boxes[..., 2:] - boxes[..., :2]),",
    ),
}


def edited(change: Change) -> str:
    source = (ROOT / "repro" / change.file).read_text()
    if source.count(change.old) != 1:
        raise ValueError(f"{change.old!r} is not in {change.file} exactly once.")
    return source.replace(change.old, change.new)


def study(change: Change, with_parity: bool) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("repro", "baselines", "configs"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        if change.file:
            Path(copy, "repro", change.file).write_text(edited(change))
        environment = os.environ | {"PYTHONPATH": copy, "OMP_NUM_THREADS": "1"} | change.environment

        def run(*arguments: str) -> subprocess.CompletedProcess[str]:
            command = [sys.executable, "-m", "repro", *arguments, "--json"]
            return subprocess.run(
                command, cwd=copy, env=environment, capture_output=True, text=True
            )

        began = time.monotonic()
        gate = run("gate", "check", str(ROOT / "results/gate/faster.json"))
        seconds = round(time.monotonic() - began)
        checks = json.loads(gate.stdout)["checks"]
        result = {"status": gate.returncode, **deciding_check(checks)}
        if with_parity:
            [parity] = json.loads(run("parity", "--profile=smoke", "--rows=joint").stdout)
            result["parity"] = parity["first_difference"]
    changes = [check["change"] for check in checks if check["change"]]
    intervals = [[round(change["low"], 2), round(change["high"], 2)] for change in changes]
    return result | {"intervals": intervals, "seconds": seconds}


def deciding_check(checks: list[dict[str, Any]]) -> dict[str, object]:
    """The first that failed, or else the last. One without a score has no change."""
    check = next((check for check in checks if check["verdict"] == "fail"), checks[-1])
    score = check["metric"]
    if check["part"] not in ("RPN", "detector"):
        score = f"{score} {check['part']}".strip()
    change = None if check["after"] is None else round(check["after"] - check["before"], 2)
    return {"level": check["level"], "score": score, "change": change}


if __name__ == "__main__":
    wanted = sys.argv[1:]
    for name, change in (FAULTS | HARMLESS).items():
        if not wanted or any(part in name for part in wanted):
            found = study(change, with_parity=name in FAULTS)
            print(json.dumps({"name": name, **found}), flush=True)
