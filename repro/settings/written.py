"""What a YAML file may hold: a recipe with its rows, a profile, or an anchor set."""

from pathlib import Path
from typing import Any, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from repro.errors import unknown
from repro.settings.recipe import CODE_SETTINGS, Options, Settings, Task

Layer = dict[str, dict[str, Any]]  # section -> setting -> value


class _Written(Settings):
    """What users write by hand, and so mistype."""

    @model_validator(mode="before")
    @classmethod
    def _keys_are_known(cls, content: Any) -> Any:
        for key in content if isinstance(content, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(str(unknown("key", str(key), cls.model_fields)))
        return content


class Row(_Written):
    """An architecture from one of the paper's tables, or a step on the way to one."""

    table: int | str | None = None  # None for a run that only others need
    title: str = ""
    task: Task = "rpn"
    settings: Layer = {}
    proposals_from: str | None = None  # the RPN row whose proposals a Fast R-CNN row reads
    start_from: str | None = None  # the row whose weights this one starts from
    same_as: str | None = None  # the row whose runs answer this one too
    against: str | None = None  # the row that this one is judged against, in that row's table
    mmdet: Options | None = None  # changes to MMDetection's config, by dotted path
    by_default: bool = True  # False: run only when named, or at the `full` profile


class Profile(Settings):
    seconds_per_step: dict[Task, float]  # on two CPU cores, for the estimate
    settings: Layer = {}
    detector_settings: Layer = {}


class ImageScale(_Written):
    short_side: PositiveInt
    object_scale: PositiveFloat


class AnchorSet(_Written):
    title: str = ""
    fitted_at: ImageScale | None = None  # at any other scale, the sizes follow the objects
    settings: Layer


class Slurm(_Written):
    """What each job asks for, unless a flag says otherwise."""

    partition: str | None = None
    account: str | None = None
    minutes: PositiveInt | None = None


class RecipeFile(_Written):
    extends: str | None = None
    settings: Layer = {}
    detector_settings: Layer = {}  # on top, for every task but `rpn`
    rows: dict[str, Row] = {}
    detection_rows: list[str] | None = None  # what `reproduce detection` runs unless told
    slurm: Slurm = Slurm()
    stated: list[str] = []
    inferred: dict[str, str] = {}
    departures: dict[str, str] = {}

    def with_paths_from(self, folder: Path) -> Self:
        rows = {
            name: row.model_copy(update={"settings": resolve_paths(folder, row.settings)})
            for name, row in self.rows.items()
        }
        layers = {
            "settings": resolve_paths(folder, self.settings),
            "detector_settings": resolve_paths(folder, self.detector_settings),
        }
        return self.model_copy(update={"rows": rows, **layers})


def resolve_paths(folder: Path, layer: Layer) -> Layer:
    """Makes the paths of the user's code, and of a model to fine-tune, absolute."""
    layer = {section: dict(settings) for section, settings in layer.items()}
    for setting in (*CODE_SETTINGS, "train.fine_tune"):
        section, name = setting.split(".")
        value = layer.get(section, {}).get(name)
        if isinstance(value, str) and (".py:" in value or name == "fine_tune"):
            layer[section][name] = str(folder.resolve() / Path(value).expanduser())
    return layer
