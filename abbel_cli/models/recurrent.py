"""Recurrent layers (gated delta rule, Mamba, short convolutions), run a stretch at a time from a given state."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

State = dict[str, Tensor]
"""A layer's recurrent state and its convolutions' last inputs, with the batch first. It is empty at the start."""
Segment = tuple[int, int]
"""A stretch of a tree with no fork in it: its length, and the number of the segment that it follows, or -1."""
_UNREAD = "unread"


def is_mixer(module: nn.Module) -> bool:
    """Returns whether a part of a decoder layer carries a state from token to token."""
    has_convolution = any(isinstance(part, nn.Conv1d) for part in module.children())
    return has_convolution and "cache" in inspect.signature(type(module).forward).parameters


def advance(mixer: nn.Module, hidden_BNC: Tensor, state: State) -> tuple[Tensor, State]:
    """Returns the stock layer's output and its next state. Gradients flow through both states."""
    cache = _Cache(state)
    return type(mixer).forward(mixer, hidden_BNC, cache=cache), cache.after


def over_tree(mixer: nn.Module, hidden_NC: Tensor, segments: Sequence[Segment], root: State) -> tuple[Tensor, State]:
    """Runs each segment from the state that its parent left. Returns the output, and the last segment's state."""
    outputs, states = [], {-1: root}
    for number, (own, (length, parent)) in enumerate(zip(hidden_NC[None].split([n for n, _ in segments], 1), segments)):
        state = dict(states[parent])
        inputs = torch.cat([state.pop(_UNREAD), own], 1) if _UNREAD in state else own
        if state and inputs.shape[1] == 1:
            # One token would take the decoding kernel, which has no backward pass. Its children read it again.
            output = advance(mixer, inputs.repeat(1, 2, 1), state)[0][:, :1]
            states[number] = state | {_UNREAD: inputs}
        else:
            output, states[number] = advance(mixer, inputs, state)
        outputs.append(output[0, -length:])
    return torch.cat(outputs), states[len(segments) - 1]


class _Cache:
    """Stands in for a transformers cache, which changes its tensors in place."""

    def __init__(self, before: State) -> None:
        self.before, self.after = before, State()

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """Returns None, so that the layer asks `update_conv_state` for its earlier inputs."""

    def update_conv_state(self, inputs_BCN: Tensor, _: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        name, kept = f"conv {state_idx}", conv_kernel_size - 1
        joined = torch.cat([self.before[name].to(inputs_BCN), inputs_BCN], -1) if self.before else inputs_BCN
        self.after[name] = F.pad(joined[..., -kept:], (max(kept - joined.shape[-1], 0), 0))
        return joined

    def get_recurrent_state(self, _: int, state_idx: int = 0) -> Tensor | None:
        state = self.before.get(f"state {state_idx}")
        return None if state is None else state.clone()  # A decoding kernel may write to it.

    def update_recurrent_state(self, state: Tensor, _: int, state_idx: int = 0) -> Tensor:
        self.after[f"state {state_idx}"] = state.float()
        return state

    def get_recurrent_states_to_keep(self, _: int) -> int:
        return 0

    def is_recording_past(self, _: int) -> bool:
        return False
