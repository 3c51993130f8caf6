"""The weight update: gradient clipping, AdamW and Muon, the learning rate schedule, and the EMA.

The paper uses AdamW alone. The small recipes add Muon, with which they learn in fewer steps.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from optica.config.recipe import OptimizerConfig
from optica.distributed.fsdp import gather_full_tensor, shard_like

_MUON_MOMENTUM = 0.95
_ADAMW_UPDATE_RMS = 0.2  # the typical value, to which Muon scales its updates
_NEWTON_SCHULZ_ITERATIONS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class TrainingOptimizer:
    """A run's optimizers, with its gradient clipping and learning rate schedule.

    Args:
        parameters: The trainable parameters, by their names in a checkpoint.
        config: The recipe's `optimizer` section.
        total_steps: The length of the run, over the end of which the learning rate decays.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], config: OptimizerConfig, total_steps: int
    ) -> None:
        self._parameters = parameters
        self._config = config
        self._total_steps = total_steps
        self._optimizers = build_optimizers(parameters, config)
        self._groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self._peak_learning_rates = [group["lr"] for group in self._groups]

    @torch.no_grad()
    def clip_gradients(self) -> Tensor:
        """Apply gradient clipping by the global norm, and return that norm before clipping.

        This is a collective. The result is a scalar, equal on all ranks.
        """
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), self._config.max_gradient_norm)
        return gather_full_tensor(norm)

    @torch.no_grad()
    def apply_gradients(self, step_index: int) -> None:
        """Step the optimizers at the learning rate of `step_index`, which counts from 0."""
        multiplier = get_lr_multiplier(self._config, step_index, self._total_steps)
        for group, peak_learning_rate in zip(self._groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak_learning_rate * multiplier
        for optimizer in self._optimizers:
            optimizer.step()

    def zero_gradients(self) -> None:
        """Set every gradient to None, which frees its memory."""
        for parameter in self._parameters.values():
            parameter.grad = None

    def get_learning_rate(self, step_index: int) -> float:
        """Return AdamW's learning rate at `step_index`, which counts from 0."""
        multiplier = get_lr_multiplier(self._config, step_index, self._total_steps)
        return self._config.learning_rate * multiplier

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the state, not copied, under keys such as `exp_avg/<parameter name>`."""
        tensors = {}
        for name, parameter in self._parameters.items():
            for optimizer in self._optimizers:
                for state_key, tensor in optimizer.state.get(parameter, {}).items():
                    tensors[f"{state_key}/{name}"] = tensor
        return tensors


class ExponentialMovingAverage:
    """The EMA of the trainable parameters, which replaces them in the exported model.

    Args:
        parameters: The trainable parameters, by their names in a checkpoint.
        decay: The recipe's `ema_decay`. None disables the EMA, and leaves `averages` empty.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], decay: float | None) -> None:
        self._parameters: list[Tensor] = list(parameters.values())
        self._decay = decay
        self.averages: dict[str, Tensor] = {}
        if decay:
            self.averages = {name: p.detach().clone() for name, p in parameters.items()}

    @torch.no_grad()
    def update_averages(self, update_count: int) -> None:
        """Move the EMA toward the parameters after optimizer update `update_count`, from 1."""
        if not self._decay:
            return
        # Bias correction, as in Adam: the weights from before the first update have no influence.
        weight = (1 - self._decay) / (1 - self._decay**update_count)
        torch._foreach_lerp_(list(self.averages.values()), self._parameters, weight)


def get_lr_multiplier(config: OptimizerConfig, step_index: int, total_steps: int) -> float:
    """Return the learning rate schedule at `step_index`, from 0, as a fraction of its peak.

    It rises linearly over `warmup_steps`, stays at 1, and falls linearly toward 0 over the last
    `decay_share` of `total_steps`.
    """
    warmup = (step_index + 1) / max(1, config.warmup_steps)
    decay = (total_steps - step_index) / max(1, config.decay_share * total_steps)
    return min(warmup, 1.0, decay)


def build_optimizers(
    parameters: Mapping[str, nn.Parameter], config: OptimizerConfig
) -> list[torch.optim.Optimizer]:
    """Return AdamW, followed by Muon for the weight matrices if `muon_learning_rate` is set.

    Their state is allocated here, not at the first step, so that a checkpoint can load into it.
    """
    matrices = []
    adamw_parameters = []
    for name, parameter in parameters.items():
        if config.muon_learning_rate and _is_weight_matrix(name, parameter):
            matrices.append(parameter)
        else:
            adamw_parameters.append(parameter)
    adamw = torch.optim.AdamW(
        adamw_parameters,
        lr=config.learning_rate,
        betas=config.betas,
        eps=config.eps,
        weight_decay=config.weight_decay,
        fused=True,
    )
    for parameter in adamw_parameters:
        adamw.state[parameter] = {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    if not (config.muon_learning_rate and matrices):
        return [adamw]
    return [adamw, Muon(matrices, lr=config.muon_learning_rate, weight_decay=config.weight_decay)]


def _is_weight_matrix(name: str, parameter: Tensor) -> bool:
    return parameter.ndim > 1 and name.endswith(".weight") and "conv_depth" not in name


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized and scaled to the RMS of an AdamW update.

    `torch.optim.Muon` takes only 2-D weights and computes in bf16, which most CPUs run ten times
    slower. Here every rank orthogonalizes unsharded matrices, which suits only small models.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["momentum"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update the parameters, orthogonalizing those of equal shape in one batch."""
        (group,) = self.param_groups
        directions_by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            momentum = self.state[parameter]["momentum"]
            momentum.lerp_(parameter.grad, 1 - _MUON_MOMENTUM)
            direction = gather_full_tensor(parameter.grad.lerp(momentum, _MUON_MOMENTUM))
            directions_by_shape[parameter.shape].append((parameter, direction.flatten(1)))
        for pairs in directions_by_shape.values():
            updates = orthogonalize_matrices(torch.stack([direction for _, direction in pairs]))
            step_size = group["lr"] * _ADAMW_UPDATE_RMS * max(updates.shape[1:]) ** 0.5
            for (parameter, _), update in zip(pairs, updates, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                local_update = shard_like(update.reshape(parameter.shape), parameter)
                parameter.sub_(local_update, alpha=step_size)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move each singular value of (N, rows, columns) `matrices` near 1, by Newton-Schulz."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x
