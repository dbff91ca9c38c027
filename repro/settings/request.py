"""A request as it was typed. Each field is a flag, and this is the only place that declares it.

`--help` reads this module, so it imports nothing heavy.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

lazy from repro.settings.catalog import Catalog


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DataSource:
    """Where the data is. With nothing given, it is the generated scenes."""

    data: Annotated[Path | None, Option(help="A data set. [default: generated scenes]")] = None
    val_share: Annotated[
        float | None, Option(help="Hold out this share of a lone split, such as 0.2.")
    ] = None
    train_annotations: Annotated[
        Path | None, Option(help="The training split's annotation file.")
    ] = None
    train_images: Annotated[
        Path | None, Option(help="The folder of training images, if it is not found.")
    ] = None
    val_annotations: Annotated[
        Path | None, Option(help="The validation split's annotation file.")
    ] = None
    val_images: Annotated[
        Path | None, Option(help="The folder of validation images, if it is not found.")
    ] = None
    rescale: Annotated[
        bool, Option("--rescale", help="Stretch images that are not of their annotated size.")
    ] = False

    @property
    def names_data(self) -> bool:
        annotations = self.train_annotations or self.val_annotations
        return bool(self.data or annotations or self.train_images or self.val_images)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Request(DataSource):
    """The flags that most commands share."""

    # The settings
    recipe: Annotated[str, Option(help="paper, 1x or a YAML file.")] = "paper"
    profile: Annotated[
        str | None,
        Option(
            help="demo, quick, full, smoke, gate, tiny or small. [default: demo; quick with --data]"
        ),
    ] = None
    anchors: Annotated[str | None, Option(help="A named anchor set, or a YAML file with one.")] = (
        None
    )
    overrides: Annotated[
        list[str], Option("--set", help="Replace a setting, such as train.steps=100.")
    ] = field(default_factory=list)

    # The machine
    precision: Annotated[
        Literal["fp32", "bf16"], Option(help="Of the network's layers, in every implementation.")
    ] = "fp32"
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto"
    nproc: Annotated[
        int, Option(min=1, max=1024, help="Ranks on this machine: one for each GPU.")
    ] = 1
    compile: Annotated[
        Literal["auto", "on", "off"], Option(help="auto: for long runs on a GPU.")
    ] = "auto"

    # What is kept
    out: Annotated[
        Path | None, Option(help="The folder for what is written. [default: under outputs/]")
    ] = None
    scorer: Annotated[
        Literal["hotcoco", "pycocotools"], Option(help="The library behind COCO's statistics.")
    ] = "hotcoco"
    checkpoint_seconds: Annotated[float, Option(min=0, help="Time between checkpoints.")] = 120
    resume: Annotated[list[str], Option(help="Use this run although the code has changed.")] = (
        field(default_factory=list)
    )
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Write live loss curves into each run.")
    ] = False

    feature_cache: Annotated[
        Path | None,
        Option(help="Keep a frozen backbone's features here. [default: until the command ends]"),
    ] = None
    feature_cache_gb: Annotated[
        float, Option(min=0, help="The most disk that those features may take.")
    ] = 20

    # Many runs
    jobs: Annotated[
        int, Option(min=1, max=1024, help="Runs side by side, each with its share of the machine.")
    ] = 1
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the runs, with their time and disk. Train nothing.")
    ] = False
    slurm: Annotated[bool, Option("--slurm", help="Submit each run as a Slurm job.")] = False
    partition: Annotated[str | None, Option(help="Of the Slurm jobs.")] = None
    account: Annotated[str | None, Option(help="That the Slurm jobs are charged to.")] = None
    job_minutes: Annotated[
        int | None, Option(min=1, help="A Slurm job is requeued after this. [default: 240]")
    ] = None
    job_cores: Annotated[
        int | None, Option(min=1, help="Of a Slurm job. [default: 6 for each GPU, or 2 a rank]")
    ] = None

    trust_code: Annotated[
        bool, Option("--trust-code", help="Run the code that a model file names.")
    ] = False

    ladder: Path | None = None  # no flag: the folder of the ladder that this is a rung of
    typed: frozenset[str] = frozenset()  # no flag: the names of the fields that were given

    def catalog(self) -> Catalog:
        """This is where flags become settings."""
        profile = self.profile or ("quick" if self.names_data else "demo")
        return Catalog.load(self.recipe, profile, self.overrides, self.anchors)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Workload:
    """What `throughput` times."""

    task: Annotated[Literal["rpn", "fast", "faster"], Option(help="The model to time.")] = "rpn"
    row: Annotated[str | None, Option(help="Time this row, in place of --task.")] = None
    inference: Annotated[
        bool, Option("--inference", help="Time prediction, one image at a time.")
    ] = False
    shape: Annotated[str | None, Option(help="HxW: time generated images of this size only.")] = (
        None
    )
    objects: Annotated[int | None, Option(min=1, max=10_000, help="In each image of --shape.")] = (
        None
    )
    batch: Annotated[
        int | None, Option(min=1, help="Images per step. [default: 2 for each rank]")
    ] = None
    steps: Annotated[
        int | None, Option(min=1, help="Timed in each repeat. [default: 3; 100 on a GPU]")
    ] = None
    repeats: Annotated[int, Option(min=1, help="Each implementation is timed this often.")] = 3
    interleave: Annotated[
        Literal["repeats", "steps"],
        Option(help="steps is steadier, but keeps every implementation in memory at once."),
    ] = "repeats"
    weights: Annotated[Path | None, Option(help="Time this trained model's weights.")] = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GateRules:
    """What `gate check` lets pass."""

    level: Annotated[Literal["fixed", "training", "all"], Option(help="fixed takes seconds.")] = (
        "all"
    )
    margin: Annotated[
        float, Option(min=1e-6, max=100, help="The drop, in points, that must be ruled out.")
    ] = 1.0
    band: Annotated[
        float, Option(min=0, max=100, help="How far the fixed weights' scores may move.")
    ] = 0.1
    seeds: Annotated[int | None, Option(min=2, max=1000, help="[default: the reference's]")] = None
