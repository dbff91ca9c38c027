"""What a row of the user's and its rival cost: parameters, FLOPs and latency of one prediction."""

import statistics
import time
from collections.abc import Sequence

from torch.utils.flop_counter import FlopCounterMode

from repro.backend.run_files import WEIGHTS
from repro.backend.spec import RunSpec
from repro.data.images import read_image
from repro.data.split import Split
from repro.harness.predict import Predictor
from repro.kernels.convolution import plain_convolutions
from repro.runs.record import read_record

_WARM_UPS = 1
_REPEATS = 5


def record_costs(specs: Sequence[RunSpec], val: Split) -> None:
    """Into the records of these finished runs. They take turns on one image, as in a benchmark."""
    pixels = read_image(val.files[0], val.size_of(0))
    predictors = [_predictor(spec) for spec in specs]
    seconds: list[list[float]] = [[] for _ in specs]
    for _ in range(_WARM_UPS + _REPEATS):
        for predictor, times in zip(predictors, seconds, strict=True):
            began = time.perf_counter()
            predictor(pixels)
            times.append(time.perf_counter() - began)

    for spec, predictor, times in zip(specs, predictors, seconds, strict=True):
        with plain_convolutions(), FlopCounterMode(display=False) as counter:
            predictor(pixels)
        models = [part.model for part in (predictor, predictor.proposer) if part]
        cost = {
            "parameters": sum(tensor.numel() for model in models for tensor in model.parameters()),
            "flops": counter.get_total_flops(),
            "latency_seconds": statistics.median(times[_WARM_UPS:]),
        }
        if record := read_record(spec.folder):
            record.model_copy(update={"cost": cost}).save(spec.folder)


def _predictor(spec: RunSpec) -> Predictor:
    rpns = [needed.start_from for needed in spec.needs if needed.action == "propose"]
    return Predictor(
        spec.folder / WEIGHTS,
        rpns[0] if rpns else None,
        device=spec.device,
        precision=spec.precision,
        trust_code=True,  # it is the code of the recipe that the user has just named
    )
