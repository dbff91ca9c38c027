"""Our training loader on one core, at 800 px: `python benchmarks/loader.py DATA_FOLDER`."""

import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

import cv2
import torch

from repro.backend.device import Device
from repro.backend.source import Source
from repro.data.dataset import open_dataset
from repro.data.plan import Plan
from repro.engine.loader import Batches
from repro.settings.catalog import Catalog
from repro.settings.request import DataSource

STEPS = 60
cv2.setNumThreads(1)
torch.set_num_threads(1)
recipe = Catalog.load("paper", "full").recipe("joint")
train = open_dataset(DataSource(data=Path(sys.argv[1])), recipe.input).train
with tempfile.TemporaryDirectory() as scratch:
    source = Source(train.stored_in(Path(scratch), "train"))
    batches = Batches(recipe, source, Device(), training=True)
    plan = Plan(source.split, recipe, seed=0)
began = time.perf_counter()
for step in range(STEPS):
    batches[list(chain(*plan.groups(step)))]
print(f"{STEPS * recipe.train.batch / (time.perf_counter() - began):.0f} images/s")
