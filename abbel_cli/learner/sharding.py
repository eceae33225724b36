"""Spreading a model's weights over the ranks with FSDP2."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import GradientCheckpointingLayer

from abbel_cli.distributed.ranks import RankGroup


def shard(model: nn.Module, device: torch.device, ranks: RankGroup) -> None:
    """Shards the model. Gradients are averaged over the ranks, in fp32."""
    mesh, policy = init_device_mesh(device.type, (ranks.size,)), MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            fully_shard(layer, mesh=mesh, mp_policy=policy)
    # The output matrix stays whole after the forward pass, since the chunked head uses it then.
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)


def unshard(tensor: Tensor) -> Tensor:
    """All-gathers a sharded tensor. All ranks must call this together."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
