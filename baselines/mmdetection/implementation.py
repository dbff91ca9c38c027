"""MMDetection as an implementation: its own Runner, pipeline, model and losses."""

from baselines.mmdetection import operators  # isort: skip  (must come before mmdet)

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import mmcv
import mmdet
import mmengine
import numpy as np
import torch
from mmdet.registry import DATASETS, MODELS
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from mmengine.model import MMDistributedDataParallel
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from torch import Tensor
from torch.utils.data import DataLoader

from baselines.mmdetection import data, modules  # noqa: F401  (they register their classes)
from baselines.mmdetection.build_operators import library_file
from baselines.mmdetection.config import (
    Config,
    dataset_config,
    iterations_per_step,
    model_config,
    optimiser_config,
)
from baselines.mmdetection.names import LOSSES, our_name
from baselines.mmdetection.probe import Probe
from baselines.mmdetection.tuning import tune
from repro.backend import ranks
from repro.backend.checkpoint import State
from repro.backend.device import Device
from repro.backend.feature_cache import FeatureCache
from repro.backend.interface import Trace
from repro.backend.live_state import allocate_gradients, current_state, restore_momentum
from repro.backend.source import Source
from repro.backend.spec import RunSpec
from repro.backend.step_log import Clock, StepLog
from repro.data.plan import prediction_view
from repro.data.split import ImageDetections
from repro.errors import InputError
from repro.files import write_text


class MMDetection:
    def __init__(self, spec: RunSpec, clock: Clock) -> None:
        self.spec = spec
        self.clock = clock
        self.device = Device(spec.device, spec.precision)
        self.model_config = model_config(spec.recipe, len(spec.classes))
        self.compiled_operators = operators.COMPILED or spec.variant == "compiled-ops"
        if self.compiled_operators and not operators.COMPILED:
            operators.load_compiled(library_file())
        if spec.recipe.has_roi_head and spec.recipe.roi.pooling == "align":
            layer = self.model_config["roi_head"]["bbox_roi_extractor"]["roi_layer"]
            layer["use_torchvision"] = not self.compiled_operators

        init_default_scope("mmdet")
        try:
            self.model = MODELS.build(mmengine.ConfigDict(self.model_config)).to(spec.device)
        except Exception as error:
            if "mmdet" not in spec.recipe.baselines:
                raise
            raise InputError(f"MMDetection refuses the row's `mmdet:` changes: {error}") from error
        self.model.init_weights = lambda: None  # the run spec decides the starting weights
        tune(self.model, spec)
        if spec.feature_cache:
            _cache_features(self.model.backbone, spec)
        if self.compiled_operators and spec.recipe.has_roi_head:
            # mmcv's RoIAlign would silently read a channels-last map as if it were contiguous.
            for layer in self.model.roi_head.bbox_roi_extractor.roi_layers:
                layer.register_forward_pre_hook(lambda _, given: (given[0].contiguous(), given[1]))

    def tensors(self) -> dict[str, Tensor]:
        state = self.model.state_dict(keep_vars=True)
        return {our_name(name): state[name] for name in state if "num_batches_tracked" not in name}

    def train(self, source: Source, start: State, step_log: StepLog) -> None:
        config = {"model": self.model_config, **self._training_config(source, start.step)}
        if ranks.rank() == 0:
            file = self.spec.folder / "mmdetection" / "config.json"
            write_text(file, json.dumps(config, indent=1) + "\n")
        runner = _Runner(**{**mmengine.ConfigDict(config), "model": self.model})
        hook = _StepLogHook(self.spec, self.tensors(), start, step_log)
        runner.register_hook(hook, priority="HIGHEST")
        runner.train()

    def predict(
        self, source: Source, images: Sequence[int], for_training: bool = False
    ) -> Iterator[ImageDetections]:
        recipe, model = self.spec.recipe, self.model.eval()
        if not recipe.has_roi_head:
            settings = model.train_cfg.rpn_proposal if for_training else model.test_cfg.rpn
            model.bbox_head.test_cfg = settings
        config = dataset_config(recipe, source.file, source.proposals, training=False)
        loader = DataLoader(
            DATASETS.build(config),
            sampler=[prediction_view(source.split, image, recipe.input) for image in images],
            collate_fn=pseudo_collate,
            num_workers=self.device.loader_workers,
        )
        for batch in self.clock.loading(loader):
            # Layers that were compiled for training would compile again for each new shape.
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                [result] = model.test_step(batch)
            answer = result.pred_instances.cpu().numpy()
            boxes, labels = answer.bboxes.astype(np.float32), answer.labels.astype(np.int64)
            yield ImageDetections(boxes, answer.scores, labels)
        model.train()  # this may have been between two steps

    def watch(self, source: Source, trace: Trace, replay: Trace) -> None:
        Probe(self.model, self.spec.recipe, trace, replay)

    def environment(self) -> dict[str, str]:
        versions = {module.__name__: module.__version__ for module in (mmdet, mmcv, mmengine)}
        return versions | {
            "operators": "compiled mmcv" if self.compiled_operators else "torchvision"
        }

    def _training_config(self, source: Source, first_step: int) -> Config:
        recipe = self.spec.recipe
        is_tuned = self.spec.variant != "stock"
        optimiser = optimiser_config(recipe, ranks.count())
        # A resumed run counts from its checkpoint. MMEngine would load and drop each earlier batch.
        optimiser["train_cfg"]["max_iters"] -= first_step * iterations_per_step(
            recipe, ranks.count()
        )
        if is_tuned:
            optimiser["optim_wrapper"]["optimizer"]["fused"] = True
        return {
            "default_scope": "mmdet",
            "work_dir": str(self.spec.folder / "mmdetection"),
            **optimiser,
            "train_dataloader": {
                "dataset": dataset_config(recipe, source.file, source.proposals, training=True),
                "sampler": {
                    "type": "PlannedSampler",
                    "recipe": recipe.model_dump_json(),
                    "first_step": first_step,
                },
                "batch_size": recipe.train.images_per_loss,
                "num_workers": self.device.loader_workers,
                "pin_memory": self.device.is_cuda and is_tuned,
            },
            # The step log times, logs and saves for every implementation alike.
            "default_hooks": {"timer": None, "logger": None, "checkpoint": None},
            "randomness": {"seed": self.spec.seed},
            "visualizer": {"type": "Visualizer", "name": "unused", "vis_backends": None},
            "log_level": "ERROR",
        }


def _cache_features(backbone: Any, spec: RunSpec) -> None:
    """MMDetection's own backbone fills the cache. It gives its maps as a tuple."""
    levels, forward = spec.recipe.backbone_levels, backbone.forward
    cache = FeatureCache(lambda image: dict(zip(levels, forward(image), strict=True)), levels, spec)
    backbone.forward = lambda images: tuple(cache(images).values())


class _Runner(Runner):
    """The stock Runner moves the model to any GPU that it sees, and writes its config as Python."""

    def wrap_model(self, _: Any, model: Any) -> Any:
        if ranks.count() == 1:
            return model
        return MMDistributedDataParallel(module=model, forward_sync_buffers=False)

    def dump_config(self) -> None: ...

    def _log_env(self, _: Any) -> None: ...


class _StepLogHook(Hook):
    """MMEngine counts iterations of one group each. This reports whole steps."""

    def __init__(
        self, spec: RunSpec, tensors: dict[str, Tensor], start: State, step_log: StepLog
    ) -> None:
        self.spec = spec
        self.tensors = tensors
        self.start = start
        self.step_log = step_log
        self.per_step = iterations_per_step(spec.recipe, ranks.count())
        self.totals: dict[str, Any] = defaultdict(float)
        self.share = 0.0  # of this iteration in the step's loss

    def before_train(self, runner: Any) -> None:
        wrapper, loop = runner.optim_wrapper, runner.train_loop
        restore_momentum(wrapper.optimizer, self.tensors, self.start)
        for _ in range(self.start.step * self.per_step):
            for scheduler in runner.param_schedulers:
                scheduler.step()
        if self.spec.compiled:
            allocate_gradients(runner.model)
            wrapper.zero_grad = partial(wrapper.optimizer.zero_grad, set_to_none=False)
        # DDP takes the mean over ranks.
        wrapper.scale_loss = lambda loss: loss * (self.share * ranks.count())
        loop.dataloader_iterator = self.step_log.clock.loading(loop.dataloader_iterator)
        self.step_log.clock.restart()

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        steps_done, turn = divmod(batch_idx, self.per_step)
        groups = self.spec.recipe.train.groups
        group = turn * ranks.count() + ranks.rank()
        self.share = 1 / groups if group < groups else 0
        # MMDetection samples with the global generator. Seeded for each group, a run repeats
        # exactly when it is resumed, and on any number of ranks.
        group_in_run = (self.start.step + steps_done) * groups + group
        [seed] = np.random.SeedSequence([self.spec.seed, group_in_run]).generate_state(1)
        torch.default_generator.manual_seed(int(seed))

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        for theirs, ours in LOSSES.items():
            if theirs in outputs:
                self.totals[ours] += outputs[theirs].detach() * self.share
        if (batch_idx + 1) % self.per_step == 0:
            step = self.start.step + batch_idx // self.per_step
            optimiser = runner.optim_wrapper.optimizer
            losses = {name: total.item() for name, total in self.totals.items()}
            self.totals.clear()
            state = partial(current_state, optimiser, self.tensors, step + 1)
            self.step_log.step_done(step, losses, optimiser.param_groups[0]["lr"], state)
