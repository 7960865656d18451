"""The options that a prediction depends on."""

from dataclasses import dataclass, fields
from typing import Any

from lightning_lockstep.layers.options import checked_defer_logits, checked_size
from lightning_lockstep.sharding.setup.options import ShardingOptions

RECOMPUTE = "activation_checkpointing_policy"


@dataclass(frozen=True)
class PlanOptions(ShardingOptions):
    """Those of sharding, and those that change the model's layers. Each has the name of the strategy's argument."""

    defer_logits: bool | str | None = None
    context_parallel_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("defer_logits", checked_defer_logits(self.defer_logits))
        self._set("context_parallel_size", checked_size("context_parallel_size", self.context_parallel_size))

    @classmethod
    def extending(cls, sharding: ShardingOptions, **layers: Any) -> "PlanOptions":
        return cls(**{field.name: getattr(sharding, field.name) for field in fields(sharding)} | layers)

    @property
    def for_activations(self) -> dict[str, Any]:
        """The options that are set, of those that change only the activations."""
        found: dict[str, Any] = {}
        if self.activation_checkpointing_policy is not None:
            found[RECOMPUTE] = self.activation_checkpointing_policy
        if self.defer_logits is not None:
            found["defer_logits"] = self.defer_logits
        if self.context_parallel_size > 1:
            found["context_parallel_size"] = self.context_parallel_size
        return found
