"""Recording a reference, and checking against one."""

from collections.abc import Sequence
from pathlib import Path

from repro.backend.card import runnable_card
from repro.data.split import Split
from repro.errors import InputError, RunError, listing
from repro.harness.compare import with_images
from repro.harness.gate import explain, judge, reference
from repro.harness.gate.measure import Trial, measure_results
from repro.harness.gate.reference import Measurement, Reference, Task
from repro.harness.gate.revision import measure_revision
from repro.harness.gate.settings import with_recorded_flags, with_settings_of
from repro.harness.result_files import read_scored
from repro.report.gate import Check, Outcome
from repro.runs.progress import messages
from repro.runs.scratch import scratch_folder
from repro.settings.request import GateRules, Request

SEEDS = 5


def record_model(
    file: Path, request: Request, task: Task | None, impl: str, seeds: int, weights: Path | None
) -> Reference:
    if weights and not weights.is_file():
        raise InputError(f"There is no file {weights}.")
    card = runnable_card(weights, request.trust_code) if weights else None
    task = task or ("rpn" if card and card.recipe.task == "rpn" else "faster")
    if weights and card:
        request = with_settings_of(card, weights, request, task)

    with scratch_folder("gate") as scratch:
        trial = Trial(request, task, impl, scratch)
        classes = trial.val.classes.tolist()
        if card and task == "faster" and card.classes != classes:
            raise InputError(
                f"{weights} detects {listing(card.classes)}, and the classes of {trial.data} are "
                f"{listing(classes)}. Name the model's own data with --data."
            )
        fixed = weights.resolve() if weights else trial.train_fixed_weights()
        measured, loaded = trial.measure_fixed(fixed)
        judge.refuse_useless(measured.reference)
        for fault in judge.imagenet_loading(loaded):
            raise RunError(f"{fault.remark} Every check of this code would fail.")
        if seeds:
            measured = trial.with_seeds(measured, seeds)
        reference.save(measured, file)
    return measured.reference


def record_results(file: Path, truth: Path, results: Path, task: Task) -> Reference:
    scored = read_scored(truth, results, proposals=task == "rpn")
    for note in scored.notes:
        messages.print(note)
    measured = measure_results(scored, truth.name, task)
    judge.refuse_useless(measured.reference)
    reference.save(measured, file)
    return measured.reference


def check_results(
    file: Path, truth: Path, results: Path, images: Path | None, rules: GateRules
) -> Outcome:
    old = reference.load(file)
    if old.reference.kind != "results":
        raise InputError(f"{file} is the reference of a model, so leave out --truth and --results.")
    scored = read_scored(truth, results, proposals=old.reference.task == "rpn")
    new = measure_results(scored, truth.name, old.reference.task)
    judge.refuse_other_data(old.reference, truth.name, new.reference.data_fingerprint)
    boxes = old.boxes["fixed"], scored.detections
    checks = list(judge.result_files(old.reference, scored.truth, boxes, rules.margin))
    return _outcome(checks, with_images(scored.truth, truth, images), old, new, scored.notes)


def check_model(
    file: Path | None, request: Request, task: Task | None, against: str | None, rules: GateRules
) -> Outcome:
    old = reference.load(file) if file else None
    impl = "repro"
    if old:
        if old.reference.kind != "model":
            raise InputError(
                f"{file} is the reference of a result file, so add --truth and --results."
            )
        if task not in (None, old.reference.task):
            raise InputError(f"{file} was recorded with --task {old.reference.task}.")
        task = old.reference.task
        impl = old.reference.impl
        request = with_recorded_flags(request, old.reference)
    task = task or "faster"
    seeds = _seed_count(rules, old)

    with scratch_folder("gate") as scratch:
        trial = Trial(request, task, impl, scratch)
        if against:
            arguments = [f"--task={task}", f"--impl={impl}", f"--seeds={seeds}"]
            if old:
                arguments.append(f"--weights={old.weights}")
                arguments += ["--trust-code"] if trial.recipe.references else []
            old = measure_revision(against, request, arguments, scratch)
        assert old is not None
        judge.refuse_other_data(old.reference, trial.data, trial.fingerprint(old.reference.format))
        judge.refuse_other_recipe(old.reference, trial.recipe.model_dump(mode="json"))
        if seeds > len(old.reference.seeds):
            raise InputError(
                f"{file} holds {len(old.reference.seeds)} seeds. For {seeds}, add --against with "
                "its commit, or record it again with --seeds."
            )
        checks, new = _run_levels(trial, old, seeds, rules)
        return _outcome(checks, trial.val, old, new)


def _seed_count(rules: GateRules, old: Measurement | None) -> int:
    if rules.level == "fixed":
        return 0
    seeds = rules.seeds or (len(old.reference.seeds) if old else SEEDS)
    return SEEDS if rules.level == "training" and not seeds else seeds


def _run_levels(
    trial: Trial, old: Measurement, seeds: int, rules: GateRules
) -> tuple[list[Check], Measurement]:
    """A run that breaks fails its level."""
    assert old.weights is not None
    checks: list[Check] = []
    new = old.but(code=reference.code_digests(trial.impl), commit=reference.commit())
    level = judge.FIXED
    try:
        new, loaded = trial.measure_fixed(old.weights)
        if rules.level != "training":
            checks += judge.fixed_weights(old.reference, new.reference.fixed, rules.band)
            if not _any_failed(checks):
                checks += judge.fixed_classes(old.reference.fixed, new.reference.fixed, rules.band)
        checks += judge.imagenet_loading(loaded)
        if seeds and not _any_failed(checks):  # or training would add nothing
            level = judge.TRAINING
            new = trial.with_seeds(new, seeds)
            checks += judge.short_training(old.reference, new.reference.seeds, rules.margin)
    except RunError as error:
        cause = str(error).partition(" (see ")[0]  # the log goes with the scratch folder
        checks.append(Check(level, "the run", "", None, None, "fail", cause))
    return checks, new


def _any_failed(checks: list[Check]) -> bool:
    return any(check.verdict == "fail" for check in checks)


def _outcome(
    checks: list[Check], truth: Split, old: Measurement, new: Measurement, notes: Sequence[str] = ()
) -> Outcome:
    explanation = [
        *explain.what_changed(old.reference, new.reference),
        *explain.where(old.reference, checks),
        *notes,
    ]
    outcome = Outcome(old.reference.data, checks, explanation)
    if outcome.verdict == "pass":
        return outcome
    return outcome._replace(breakdown=explain.breakdown(truth, old, new, checks))
