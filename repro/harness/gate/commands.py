"""Recording a reference, and checking against one."""

from dataclasses import replace
from pathlib import Path

from repro.data.split import Split
from repro.errors import InputError, RunError
from repro.harness.gate import explain, judge, reference
from repro.harness.gate.measure import Trial, measure_results
from repro.harness.gate.reference import Measurement, Reference, Task
from repro.harness.gate.revision import measure_revision
from repro.report.gate import Check, Outcome
from repro.runs.scratch import scratch_folder
from repro.settings.request import GateRules, Request

SEEDS = 5


def record_model(
    file: Path, request: Request, task: Task, impl: str, seeds: int, weights: Path | None
) -> Reference:
    if weights and not weights.is_file():
        raise InputError(f"There is no file {weights}.")
    with scratch_folder("gate") as scratch:
        trial = Trial(request, task, impl, scratch)
        fixed = weights.resolve() if weights else trial.train_fixed_weights()
        measured = trial.measure_fixed(fixed)
        return _save(_with_seeds(measured, trial, seeds) if seeds else measured, file)


def record_results(file: Path, truth: Path, results: Path, task: Task) -> Reference:
    return _save(measure_results(truth, results, task)[0], file)


def check_results(file: Path, truth: Path, results: Path, rules: GateRules, out: Path) -> Outcome:
    old = reference.load(file)
    if old.reference.kind != "results":
        raise InputError(f"{file} is the reference of a model, so leave out --truth and --results.")
    new, split = measure_results(truth, results, old.reference.task)
    judge.refuse_other_setup(old.reference, new.reference.data, new.reference.data_fingerprint, {})
    return _outcome([judge.result_files(split, old, new, rules.margin)], split, old, new, out)


def check_model(
    file: Path | None,
    request: Request,
    task: Task | None,
    against: str | None,
    rules: GateRules,
    out: Path,
) -> Outcome:
    old = reference.load(file) if file else None
    if old and old.reference.kind != "model":
        raise InputError(f"{file} is the reference of a result file, so add --truth and --results.")
    if old and task not in (None, old.reference.task):
        raise InputError(f"{file} was recorded with --task {old.reference.task}.")
    task, impl = (old.reference.task, old.reference.impl) if old else (task or "faster", "repro")
    if old:  # a flag that is not given again is the reference's
        recorded = {
            name: value for name, value in old.reference.flags.items() if name not in request.typed
        }
        recorded |= {
            name: str(recorded[name]) for name in ("recipe", "anchors") if name in recorded
        }
        request = replace(request, **recorded)
    seeds = (
        0 if rules.level == "fixed" else rules.seeds or (len(old.reference.seeds) if old else SEEDS)
    )
    seeds = seeds or SEEDS * (rules.level == "training")

    with scratch_folder("gate") as scratch:
        trial = Trial(request, task, impl, scratch)
        if against:
            given = [f"--weights={old.weights}"] if old else []
            old = measure_revision(
                against,
                request,
                [f"--task={task}", f"--impl={impl}", f"--seeds={seeds}", *given],
                scratch,
            )
        assert old is not None
        assert old.weights is not None
        judge.refuse_other_setup(
            old.reference,
            trial.data,
            trial.fingerprint(old.reference.format),
            trial.recipe.model_dump(mode="json"),
        )
        if seeds > len(old.reference.seeds):
            raise InputError(
                f"{file} holds {len(old.reference.seeds)} seeds. For {seeds}, add --against with its commit, "
                "or record it again with --seeds."
            )
        new, level = old, "fixed weights"
        checks: list[Check] = []
        try:
            new = trial.measure_fixed(old.weights)
            if rules.level != "training":
                checks += judge.fixed_weights(old.reference, new.reference.fixed, rules.band)
            if seeds and all(
                check.verdict == "pass" for check in checks
            ):  # or training would add nothing
                level = "short training"
                new = _with_seeds(new, trial, seeds)
                checks += judge.short_training(old.reference, new.reference.seeds, rules.margin)
        except RunError as error:
            checks.append(
                Check(level, "the run", "", None, None, "fail", str(error).partition(" (see ")[0])
            )
            now: dict[str, object] = {
                "code": reference.code_digests(impl),
                "commit": reference.commit(),
                "seeds": [],
            }
            new = new._replace(reference=new.reference.model_copy(update=now))
        return _outcome(checks, trial.val, old, new, out)


def _with_seeds(measured: Measurement, trial: Trial, count: int) -> Measurement:
    assert measured.weights is not None
    seeds = trial.measure_seeds(measured.weights, count)
    return measured._replace(reference=measured.reference.model_copy(update={"seeds": seeds}))


def _save(measured: Measurement, file: Path) -> Reference:
    fixed = measured.reference.fixed
    if (fixed.detector.get("AP") if fixed.detector else fixed.rpn.get("AR1000")) is None:
        raise InputError(
            f"{measured.reference.data} has no object to score, so no check could ever pass."
        )
    reference.save(measured, file)
    return measured.reference


def _outcome(
    checks: list[Check], truth: Split, old: Measurement, new: Measurement, out: Path
) -> Outcome:
    for earlier in out.glob("moved-[0-9].jpg"):
        earlier.unlink()
    outcome = Outcome(
        old.reference.data,
        checks,
        [*explain.what_changed(old.reference, new.reference), *explain.where(checks)],
    )
    if outcome.verdict != "pass" and any(check.metric for check in checks):
        tables = [
            *explain.moved_scores(old.reference, new.reference),
            *explain.moved_images(truth, old, new, out),
        ]
        outcome = outcome._replace(details=tables)
    outcome.save(out)
    return outcome
