"""What makes two runs the same. Reuse, cells and tables all follow from the keys here.

    setup       what all rows of a table share: data, precision, device and the settings of no row
    experiment  one row's settings, data and starting weights, and those of the runs that it needs
    run         an experiment, with an implementation, its code and a seed

A finished run is reused if its key is the same. Runs share a cell if they differ by seed alone,
and a table if they have one setup.
"""

from repro.backend.spec import RunSpec
from repro.data.fingerprint import content_hashes
from repro.files import digest
from repro.settings.catalog import Catalog
from repro.settings.changes import Values, overruled_rows, shared_values, values_of
from repro.settings.recipe import CODE_SETTINGS
from repro.user_code.reference import by_content


def setup_key(catalog: Catalog, spec: RunSpec) -> str:
    """Of the table that `spec` is run for."""
    shared = shared_values(catalog, detectors=spec.recipe.has_roi_head)
    for values in shared:
        if values["backbone.weights"] not in ("imagenet", "random"):
            values["backbone.weights"] = spec.imagenet_digest  # what it holds, wherever it lies
    shared = [_by_content(values) for values in shared]
    names = [catalog.base_name, catalog.profile_name]
    return digest([names, shared, overruled_rows(catalog, shared[-1]), _conditions(spec)])


def experiment_key(spec: RunSpec) -> str:
    """Ranks, threads and compilation change only the rounding, so a run may resume with others."""
    settings = _by_content(values_of(spec.recipe)) | {"backbone.weights": spec.imagenet_digest}
    needs = [experiment_key(needed) for needed in spec.needs]
    return digest([spec.action, settings, _conditions(spec), needs])


def name_without_code(spec: RunSpec) -> str:
    """A run's folder is named by this and by its code."""
    row = f"{spec.row}-proposals" if spec.action == "propose" else spec.row
    impl = spec.impl.rpartition(":")[2]  # a user's goes by its class
    changes = spec.recipe.baselines.get(spec.impl)
    key = digest([experiment_key(spec), impl, spec.variant, changes, spec.seed])
    return f"{row}-{impl}-seed{spec.seed}-{key}-"


def _by_content(values: Values) -> Values:
    """With what the user's files hold in place of where they lie."""
    contents = {name: by_content(values[name]) for name in CODE_SETTINGS if values[name]}
    if model := values["train.fine_tune"]:
        [contents["train.fine_tune"]] = content_hashes([model])
    return values | contents


def _conditions(spec: RunSpec) -> list[str]:
    kind_of_device = spec.device.partition(":")[0]
    return [spec.data_fingerprint, spec.precision, kind_of_device]
