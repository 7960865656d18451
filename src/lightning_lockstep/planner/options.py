"""The options that a prediction depends on."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from lightning_lockstep.dims import MeshShape
from lightning_lockstep.layers.options import checked_defer_logits, checked_size, checked_tensor_parallel_plan
from lightning_lockstep.planner.cluster import Cluster
from lightning_lockstep.sharding.setup.mesh import shape_of_mesh
from lightning_lockstep.sharding.setup.options import ShardingOptions

RECOMPUTE = "activation_checkpointing_policy"


@dataclass(frozen=True)
class PlanOptions(ShardingOptions):
    """Those of sharding, and those that change the model's layers. Each has the name of the strategy's argument."""

    defer_logits: bool | str | None = None
    context_parallel_size: int = 1
    tensor_parallel_size: int = 1
    tensor_parallel_plan: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("defer_logits", checked_defer_logits(self.defer_logits))
        self._set("context_parallel_size", checked_size("context_parallel_size", self.context_parallel_size))
        self._set(
            "tensor_parallel_plan", checked_tensor_parallel_plan(self.tensor_parallel_plan, self.tensor_parallel_size)
        )
        self._set("tensor_parallel_size", checked_size("tensor_parallel_size", self.tensor_parallel_size))

    @classmethod
    def extending(cls, sharding: ShardingOptions, **layers: Any) -> "PlanOptions":
        return cls(**{field.name: getattr(sharding, field.name) for field in fields(sharding)} | layers)

    @property
    def ranks_per_batch(self) -> int:
        return self.context_parallel_size * self.tensor_parallel_size

    @property
    def for_weights(self) -> dict[str, Any]:
        """The options that are set, of those that let a rank compute with only its part of some weights."""
        found: dict[str, Any] = {}
        if self.tensor_parallel_size > 1:
            found["tensor_parallel_size"] = self.tensor_parallel_size
            if self.tensor_parallel_plan is not None:
                found["tensor_parallel_plan"] = self.tensor_parallel_plan
        if self.expert_parallel:
            found["expert_parallel"] = True
        return found

    def shape_on(self, cluster: Cluster) -> MeshShape:
        return shape_of_mesh(self, cluster.world_size, cluster.ranks_per_node, self.tensor_parallel_size)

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
