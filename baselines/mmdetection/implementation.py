"""MMDetection as one side of a comparison: its own Runner, pipeline, model and losses."""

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
from repro.backend.interface import (
    Setup,
    Source,
    Trace,
    allocate_gradients,
    current_state,
    restore_momentum,
)
from repro.backend.step_log import StepLog
from repro.data.plan import prediction_view
from repro.data.split import ImageDetections
from repro.files import write_text


class MMDetection:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.model_config = setup, model_config(setup.recipe, setup.class_count)
        self.compiled_operators = operators.COMPILED or setup.variant == "compiled-ops"
        if self.compiled_operators and not operators.COMPILED:
            operators.load_compiled(library_file())
        if setup.recipe.has_roi_head and setup.recipe.roi.pooling == "align":
            layer = self.model_config["roi_head"]["bbox_roi_extractor"]["roi_layer"]
            layer["use_torchvision"] = not self.compiled_operators
        init_default_scope("mmdet")
        self.model = MODELS.build(mmengine.ConfigDict(self.model_config)).to(setup.device)
        self.model.init_weights = lambda: None  # the job decides the starting weights
        tune(self.model, setup)
        if self.compiled_operators and setup.recipe.has_roi_head:
            # mmcv's RoIAlign would read a channels-last map as if it were contiguous, and say nothing.
            for layer in self.model.roi_head.bbox_roi_extractor.roi_layers:
                layer.register_forward_pre_hook(lambda _, given: (given[0].contiguous(), given[1]))

    def tensors(self) -> dict[str, Tensor]:
        state = self.model.state_dict(keep_vars=True)
        return {
            our_name(name): tensor
            for name, tensor in state.items()
            if "num_batches_tracked" not in name
        }

    def train(self, source: Source, start: State, step_log: StepLog) -> None:
        config = {"model": self.model_config, **training_config(self.setup, source, start.step)}
        if ranks.rank() == 0:
            write_text(
                self.setup.folder / "mmdetection" / "config.json",
                json.dumps(config, indent=1) + "\n",
            )
        runner = _Runner(**{**mmengine.ConfigDict(config), "model": self.model})
        runner.register_hook(
            _StepLogHook(self.setup, self.tensors(), start, step_log), priority="HIGHEST"
        )
        runner.train()

    def predict(
        self, source: Source, images: Sequence[int], for_training: bool = False
    ) -> Iterator[ImageDetections]:
        recipe, model = self.setup.recipe, self.model.eval()
        if not recipe.has_roi_head:
            model.bbox_head.test_cfg = (
                model.train_cfg.rpn_proposal if for_training else model.test_cfg.rpn
            )
        dataset = DATASETS.build(
            dataset_config(recipe, source.file, source.proposals, training=False)
        )
        views = [prediction_view(source.split, image, recipe.input) for image in images]
        loader = DataLoader(
            dataset, sampler=views, collate_fn=pseudo_collate, num_workers=self.setup.loader_workers
        )
        for batch in self.setup.clock.loading(loader):
            with torch.no_grad():
                [result] = model.test_step(batch)
            found = result.pred_instances.cpu().numpy()
            yield ImageDetections(
                found.bboxes.astype(np.float32), found.scores, found.labels.astype(np.int64)
            )

    def watch(self, source: Source, trace: Trace, replay: Trace) -> None:
        Probe(self.model, self.setup.recipe, trace, replay)

    def environment(self) -> dict[str, str]:
        versions = {module.__name__: module.__version__ for module in (mmdet, mmcv, mmengine)}
        return {
            **versions,
            "operators": "compiled mmcv" if self.compiled_operators else "torchvision",
        }


def training_config(setup: Setup, train: Source, first_step: int) -> Config:
    recipe, optimiser = setup.recipe, optimiser_config(setup.recipe, ranks.count())
    # A resumed run counts from its checkpoint. MMEngine's own way is to load and drop every earlier batch.
    optimiser["train_cfg"]["max_iters"] -= first_step * iterations_per_step(recipe, ranks.count())
    if tuned := setup.variant != "stock":
        optimiser["optim_wrapper"]["optimizer"]["fused"] = True
    return {
        "default_scope": "mmdet",
        "work_dir": str(setup.folder / "mmdetection"),
        **optimiser,
        "train_dataloader": {
            "dataset": dataset_config(recipe, train.file, train.proposals, training=True),
            "sampler": {
                "type": "PlannedSampler",
                "recipe": recipe.model_dump_json(),
                "first_step": first_step,
            },
            "batch_size": recipe.train.images_per_loss,
            "num_workers": setup.loader_workers,
            "pin_memory": setup.on_cuda and tuned,
        },
        # The step_log times, logs and saves for every side alike.
        "default_hooks": {"timer": None, "logger": None, "checkpoint": None},
        "randomness": {"seed": setup.seed},
        "visualizer": {"type": "Visualizer", "name": "unused", "vis_backends": None},
        "log_level": "ERROR",
    }


class _Runner(Runner):
    """The stock Runner moves the model to any GPU it sees, and writes its config out as Python source."""

    def wrap_model(self, _: Any, model: Any) -> Any:
        return (
            MMDistributedDataParallel(module=model, forward_sync_buffers=False)
            if ranks.count() > 1
            else model
        )

    def dump_config(self) -> None: ...

    def _log_env(self, _: Any) -> None: ...


class _StepLogHook(Hook):
    def __init__(
        self, setup: Setup, tensors: dict[str, Tensor], start: State, step_log: StepLog
    ) -> None:
        self.setup, self.tensors, self.start, self.step_log = setup, tensors, start, step_log
        self.per_step = iterations_per_step(setup.recipe, ranks.count())
        self.totals: dict[str, Any] = defaultdict(float)
        self.share = 0.0  # of this iteration in the step's loss

    def before_train(self, runner: Any) -> None:
        restore_momentum(runner.optim_wrapper.optimizer, self.tensors, self.start)
        for _ in range(self.start.step * self.per_step):
            for scheduler in runner.param_schedulers:
                scheduler.step()
        if self.setup.compiled:
            allocate_gradients(runner.model)
            optimiser = runner.optim_wrapper.optimizer
            runner.optim_wrapper.zero_grad = partial(optimiser.zero_grad, set_to_none=False)
        # DDP takes the mean over ranks.
        runner.optim_wrapper.scale_loss = lambda loss: loss * (self.share * ranks.count())
        runner.train_loop.dataloader_iterator = self.setup.clock.loading(
            runner.train_loop.dataloader_iterator
        )
        self.setup.clock.restart()

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        step, turn = divmod(batch_idx, self.per_step)
        group, groups = turn * ranks.count() + ranks.rank(), self.setup.recipe.train.groups
        self.share = 1 / groups if group < groups else 0
        # MMDetection samples with the global generator. Seeded for each group, a run repeats exactly when it is
        # resumed, and on any number of ranks.
        sample_seed = [self.setup.seed, (self.start.step + step) * groups + group]
        torch.default_generator.manual_seed(
            int(np.random.SeedSequence(sample_seed).generate_state(1)[0])
        )

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        for theirs, ours in LOSSES.items():
            if theirs in outputs:
                self.totals[ours] += outputs[theirs].detach() * self.share
        if (batch_idx + 1) % self.per_step == 0:
            step, wrapper = self.start.step + batch_idx // self.per_step, runner.optim_wrapper
            losses = {name: total.item() for name, total in self.totals.items()}
            self.totals.clear()
            state = partial(current_state, wrapper.optimizer, self.tensors, step + 1)
            self.step_log.step_done(step, losses, wrapper.optimizer.param_groups[0]["lr"], state)
