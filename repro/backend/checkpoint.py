"""Model files: safetensors, with the recipe and the classes in their metadata."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from repro.backend.card import FORMAT, ModelCard, load_card
from repro.errors import InputError, listing
from repro.files import atomic

_MOMENTUM = "momentum/"


class State(NamedTuple):
    weights: dict[str, Tensor]
    momentum: dict[str, Tensor]  # empty before the first step and in a finished model
    step: int  # how many are done

    def is_finite(self) -> bool:
        """A finite loss can still be followed by an update that overflows."""
        return all(values.isfinite().all() for values in self.weights.values())


def save_model(path: Path, card: ModelCard, state: State) -> None:
    tensors = state.weights | {_MOMENTUM + name: values for name, values in state.momentum.items()}
    metadata = {
        "fpn_repro_format": str(FORMAT),
        "card": card.model_dump_json(),
        "step": str(state.step),
    }
    with atomic(path) as partial:
        save_file(
            {name: values.detach().cpu().contiguous() for name, values in tensors.items()},
            partial,
            metadata,
        )


def load_model(path: Path) -> tuple[ModelCard, State]:
    card = load_card(path)
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        step = int(file.metadata()["step"])
    weights, momentum = {}, {}
    for name, values in tensors.items():
        if name.startswith(_MOMENTUM):
            momentum[name.removeprefix(_MOMENTUM)] = values
        else:
            weights[name] = values
    return card, State(weights, momentum, step)


def check_fit(
    weights: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]], origin: Path
) -> None:
    """Refuse weights that do not fill a model exactly. Loading what fits would give a worse one."""
    faults = {
        "missing": [name for name in shapes if name not in weights],
        "unexpected": [name for name in weights if name not in shapes],
        "of the wrong shape": [
            f"{name} {tuple(weights[name].shape)} for {tuple(shape)}"
            for name, shape in shapes.items()
            if name in weights and tuple(weights[name].shape) != tuple(shape)
        ],
    }
    if found := [
        f"{len(names)} {fault}: {listing(names, 3)}" for fault, names in faults.items() if names
    ]:
        raise InputError(
            f"The weights in {origin} do not fit the recipe's model. {'. '.join(found)}."
        )
