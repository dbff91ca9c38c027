"""Moves weights and momentum between stored state and an implementation's live tensors."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from repro.backend.checkpoint import State, check_fit, load_model

_SGD_SLOT = "momentum_buffer"


@torch.no_grad()
def copy_into(tensors: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        tensor.copy_(weights[name])


def load_into(tensors: dict[str, Tensor], model_file: Path) -> None:
    """A detector's file also serves as the RPN inside it."""
    weights = load_model(model_file)[1].weights
    if not any(name.startswith("roi_head.") for name in tensors):
        weights = {name: weights[name] for name in weights if not name.startswith("roi_head.")}
    check_fit(weights, {name: tensor.shape for name, tensor in tensors.items()}, model_file)
    copy_into(tensors, weights)


def allocate_gradients(model: nn.Module) -> None:
    """A CUDA graph writes every pass's gradients to the same place, so they must be added to
    tensors that lie outside it."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)


def restore_momentum(optimiser: Optimizer, tensors: dict[str, Tensor], start: State) -> None:
    for key, values in start.momentum.items():
        name, _, slot = key.partition("/")
        tensor = tensors[name]
        if slot == "step":  # AdamW's count, which its fused kernel wants on the device
            restored = values.to(tensor.device)
        else:
            restored = torch.empty_like(tensor).copy_(values)
        optimiser.state[tensor][slot or _SGD_SLOT] = restored


def current_state(optimiser: Optimizer, tensors: dict[str, Tensor], step: int) -> State:
    """SGD's momentum goes by its tensor's name, and each of AdamW's values by `name/slot`."""
    momentum = {}
    for name, tensor in tensors.items():
        for slot, values in optimiser.state.get(tensor, {}).items():
            if values is not None:
                momentum[name if slot == _SGD_SLOT else f"{name}/{slot}"] = values
    return State(tensors, momentum, step)
