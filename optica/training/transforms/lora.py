"""LoRA on the blocks' GEMMs through peft, and its merging into the base weights."""

from collections.abc import Mapping

from torch import Tensor

from optica.model.transformer import OpticaTransformer

_TARGET_PATTERN = r"transformer_blocks\..*\.(to_[qkv]|to_out\.0|conv_inverted|conv_point)"


def apply_lora(model: OpticaTransformer, rank: int) -> None:
    """Add an adapter `B @ A` of `rank` to each target layer, and freeze everything else.

    B starts at zero, so the model's output is unchanged. The targets become `FusedLoraLinear` and
    `FusedLoraConv2d`, which are subclasses of peft's layers with the same state dict keys.
    """
    from peft import LoraConfig, inject_adapter_in_model

    from optica.training.transforms.fused_lora import fuse_lora_layers  # it imports peft

    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=_TARGET_PATTERN)
    inject_adapter_in_model(config, model)
    fuse_lora_layers(model)


def get_checkpoint_name(parameter_name: str) -> str:
    """Remove peft's wrappers from a name, leaving `to_q.weight`, `to_q.lora_A` or `to_q.lora_B`."""
    return parameter_name.replace(".base_layer.", ".").removesuffix(".default.weight")


def merge_lora_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Add each `B @ A` to its base weight in place, and return the tensors without the adapters.

    Args:
        tensors: Unsharded weights, named by `get_checkpoint_name`.
    """
    for name, lora_a in tensors.items():
        if name.endswith(".lora_A"):
            layer_name = name.removesuffix(".lora_A")
            lora_b = tensors[f"{layer_name}.lora_B"]
            weight = tensors[f"{layer_name}.weight"].flatten(1)
            weight.addmm_(lora_b.flatten(1), lora_a.flatten(1))
    return {name: tensor for name, tensor in tensors.items() if ".lora_" not in name}
