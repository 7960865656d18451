"""The ways to train a work: ours, the floor and the peers. Each is a function of a `Worker`, run on every rank."""

import importlib.util
import os
import shutil
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

import lightning_lockstep as lockstep
from examples.gpt import Block, next_token_loss
from lightning_lockstep.sharding.setup.policies import repeated_blocks

# torch's styles, by the names in a Transformers model's `tp_plan`.
_TORCH_STYLES = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "embedding_rowwise": partial(RowwiseParallel, input_layouts=Replicate()),
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
}


class _TakeTurns(L.Callback):
    """Pauses at one point of the loop, so that a turn holds all that the Trainer does for a step."""

    def __init__(self, worker):
        self.worker = worker

    def on_train_start(self, trainer, module):
        self.worker.before_step(getattr(trainer.strategy, "comm_stats", None))

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.worker.loss = outputs["loss"]
        self.worker.before_step(getattr(trainer.strategy, "comm_stats", None))


class _MeasureActivations(L.Callback):
    """Notes the memory that the forward pass keeps for the backward pass."""

    def __init__(self, worker):
        self.worker = worker

    def on_train_batch_start(self, *_):
        self.before = self.worker.memory_in_use()

    def on_before_zero_grad(self, *_):  # Lightning frees the last step's gradients only after the forward pass
        self.worker.activations = self.worker.memory_in_use() - self.before


def _fit(worker, model=None, **placement):
    callbacks = [_TakeTurns(worker)]
    if worker.tight_heap:
        callbacks.append(_MeasureActivations(worker))
    trainer = L.Trainer(
        **{"devices": worker.ranks // worker.hosts, "num_nodes": worker.hosts, **placement},
        accelerator=worker.device.type,
        callbacks=callbacks,
        max_epochs=1,
        limit_val_batches=0,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model or worker.work.model(), worker.loader())


def _floor(worker):
    for name in worker.cluster_environment():
        del os.environ[name]
    _fit(worker, devices=1 if worker.device.type == "cpu" else [worker.device.index], num_nodes=1)


def _ddp(worker, guarded=True, **options):
    _fit(worker, strategy=lockstep.DDPStrategy(**options, **_our_options(worker, guarded)))


def _fsdp(worker, guarded=True, **options):
    _fit(worker, strategy=lockstep.FSDPStrategy(**options, **_our_options(worker, guarded)))


def _tensor_parallel(worker, **options):
    _fsdp(worker, tensor_parallel_size=worker.tensor_parallel_size, **options)


def _our_options(worker, guarded):
    safeguards = lockstep.Safeguards() if guarded else lockstep.Safeguards.off()
    return {
        "safeguards": safeguards,
        "process_group_backend": worker.backend,
        "shared_memory": not worker.backend,
        "context_parallel_size": worker.context_parallel_size,
    }


def _per_rank_statistics(worker, strategy):
    options = _our_options(worker, guarded=True) | {"safeguards": lockstep.Safeguards(sync_batchnorm=False)}
    _fit(worker, strategy=strategy(**options))


def _lightning_synced_batchnorm(worker):
    """torch's SyncBatchNorm refuses the CPU. There the peer is what its users write: a differentiable all-reduce."""
    strategy = DDPStrategy(process_group_backend=worker.backend)
    if worker.device.type != "cpu":
        _fit(worker, strategy=strategy, sync_batchnorm=True)
        return
    model = worker.work.model()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.forward = partial(_batchnorm_by_all_reduce, layer)
    _fit(worker, model, strategy=strategy)


def _batchnorm_by_all_reduce(layer, x):
    moments = torch.stack([x.mean((0, 2, 3)), x.square().mean((0, 2, 3))])
    mean, mean_square = differentiable.all_reduce(moments) / dist.get_world_size()
    variance = mean_square - mean.square()
    layer.running_mean.lerp_(mean.detach(), layer.momentum)
    layer.running_var.lerp_(variance.detach(), layer.momentum)
    factor = layer.weight * (variance + layer.eps).rsqrt()
    return x * factor[:, None, None] + (layer.bias - mean * factor)[:, None, None]


def _powersgd(worker, train, **options):
    train(worker, compression=lockstep.PowerSGD(rank=4, warmup_steps=0), **options)


def _lightning_ddp(worker, **options):
    _fit(worker, strategy=DDPStrategy(process_group_backend=worker.backend, **options))


def _model_parallel(worker, distribute, **options):
    """Lightning's `ModelParallelStrategy`, where `configure_model` calls `distribute(network, mesh)`."""

    class Distributed(worker.work.model.func):
        def configure_model(self):
            (network,) = self.children()
            distribute(network, self.device_mesh, **options)

    size = worker.tensor_parallel_size
    strategy = ModelParallelStrategy(
        data_parallel_size=worker.ranks // size, tensor_parallel_size=size, process_group_backend=worker.backend
    )
    _fit(worker, Distributed(*worker.work.model.args, **worker.work.model.keywords), strategy=strategy)


def _by_fsdp2(network, mesh, reshard=True):
    for block in repeated_blocks(network):
        fully_shard(block, mesh=mesh["data_parallel"], reshard_after_forward=reshard)
    fully_shard(network, mesh=mesh["data_parallel"])


def _by_torch_styles(network, mesh):
    plan = {pattern: _TORCH_STYLES[style]() for pattern, style in network.tp_plan.items()}
    parallelize_module(network, mesh["tensor_parallel"], plan)


def _by_transformers(network, mesh, sizes):
    """What `from_pretrained(distributed_config=...)` does, with all ranks for each of the `sizes`."""
    from transformers.distributed import DistributedConfig

    config, _, meshes = network.prepare_distribute_model(DistributedConfig(**dict.fromkeys(sizes, mesh.size())))
    network.maybe_distribute_model(network, config, meshes)


def _plain_loop(worker, model, update, loss_of=next_token_loss):
    """For the peers that Lightning refuses to run on CPU. It spares them the Trainer's overhead."""
    for batch in worker.loader():
        worker.before_step()
        loss = loss_of(model, [tensor.to(worker.device) for tensor in batch])
        update(loss)
        worker.loss = loss.detach()


def _fsdp1(worker):
    dist.init_process_group(dist.get_default_backend_for_device(worker.device))
    model = FullyShardedDataParallel(
        worker.work.model().gpt, auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=worker.device
    )
    optimizer = torch.optim.AdamW(model.parameters())

    def update(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    _plain_loop(worker, model, update)


def _deepspeed(worker, stage, ulysses=False):
    os.environ.update(DS_ACCELERATOR=worker.device.type, LOCAL_SIZE=str(worker.ranks // worker.hosts))
    import deepspeed

    (model,) = worker.work.model().children()
    config = {
        "train_micro_batch_size_per_gpu": worker.work.batch,
        "zero_optimization": {"stage": stage},
        "gradient_clipping": 0.0,  # on by default, and nobody else pays for it
    }
    groups, loss_of = None, next_token_loss
    if ulysses:
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

        size = config["sequence_parallel_size"] = worker.context_parallel_size
        deepspeed.init_distributed(dist.get_default_backend_for_device(worker.device))
        groups = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", size, worker.work.batch)
        loss_of = partial(_loss_of_own_tokens, part=worker.rank % size, parts=size)
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=groups)
    # DeepSpeed never removes its shared memory. Once every rank has mapped it, the name can go.
    dist.barrier()
    for segment in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{worker.port}_{worker.rank}"):
        segment.unlink()

    def update(loss):
        engine.backward(loss / worker.context_parallel_size if ulysses else loss)  # Ulysses sums the parts' gradients
        engine.step()

    _plain_loop(worker, engine, update, loss_of)


def _loss_of_own_tokens(model, batch, part, parts):
    """The loss under DeepSpeed's Ulysses, which needs the batch cut, with positions and shifted labels.

    Its tutorial gathers the batches and the losses. Every rank has the batch here, so the peer is spared both.
    The mean of the ranks' losses is the batch's.
    """
    (tokens,) = batch
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    labels = F.pad(tokens[:, 1:], (0, 1), value=-100)
    labels_a_rank = tokens[:, 1:].numel() / parts
    tokens, positions, labels = (each.chunk(parts, 1)[part].contiguous() for each in (tokens, positions, labels))
    logits = model(input_ids=tokens, position_ids=positions).logits
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / labels_a_rank


def _muon(worker, set_up):
    """A turn is the optimizer's step alone, on the blocks' matrices, with the gradients of one batch."""
    model, wrap = set_up(worker, worker.work.model().gpt)
    matrices = [parameter for parameter in model.blocks.parameters() if parameter.ndim == 2]
    optimizer = wrap(torch.optim.Muon(matrices))
    worker.loss = next_token_loss(model, [tensor.to(worker.device) for tensor in next(iter(worker.loader()))])
    worker.loss.backward()
    worker.loss = worker.loss.detach()
    for _ in worker.loader():
        worker.before_step()
        optimizer.step()


def _alone(worker, gpt):
    return gpt.to(worker.device), lambda optimizer: optimizer


def _in_fabric(worker, gpt, strategy):
    fabric = L.Fabric(accelerator=worker.device.type, strategy=strategy(), devices=worker.ranks)
    fabric.launch()
    return fabric.setup_module(gpt), fabric.setup_optimizers


def _on_plain_fsdp2(worker, gpt):
    dist.init_process_group(dist.get_default_backend_for_device(worker.device))
    for module in (*gpt.blocks, gpt):
        fully_shard(module, mesh=init_device_mesh(worker.device.type, (worker.ranks,)))
    return gpt, lambda optimizer: optimizer


METHODS = {
    "floor": _floor,
    "ddp": _ddp,
    "ddp-unguarded": partial(_ddp, guarded=False),
    "ddp-per-rank": partial(_per_rank_statistics, strategy=lockstep.DDPStrategy),
    "ddp-fp16": partial(_ddp, compression="fp16"),
    "ddp-int8": partial(_ddp, compression="int8"),
    "ddp-compiled": partial(_ddp, compile_units=True),
    "ddp-powersgd": partial(_powersgd, train=_ddp),
    "full-shard": _fsdp,
    "full-shard-unguarded": partial(_fsdp, guarded=False),
    "full-shard-per-rank": partial(_per_rank_statistics, strategy=lockstep.FSDPStrategy),
    "full-shard-node": partial(_fsdp, reshard_after_forward="node"),
    "full-shard-int8": partial(_fsdp, compression="int8", weight_compression="int8"),
    "full-shard-compiled": partial(_fsdp, compile_units=True),
    "full-shard-deferred": partial(_fsdp, defer_logits=True),
    "tensor-parallel": _tensor_parallel,
    "tensor-parallel-deferred": partial(_tensor_parallel, defer_logits=True),
    "expert-parallel": partial(_fsdp, expert_parallel=True),
    "shard-grad-op": partial(_fsdp, sharding_strategy="SHARD_GRAD_OP"),
    "hybrid-powersgd": partial(_powersgd, train=_fsdp, sharding_strategy="HYBRID_SHARD"),
    "lightning-ddp": _lightning_ddp,
    "lightning-ddp-views": partial(_lightning_ddp, gradient_as_bucket_view=True),  # which is our default
    "lightning-ddp-synced": _lightning_synced_batchnorm,
    "lightning-fsdp2": partial(_model_parallel, distribute=_by_fsdp2),
    "lightning-fsdp2-no-reshard": partial(_model_parallel, distribute=_by_fsdp2, reshard=False),
    "lightning-tensor": partial(_model_parallel, distribute=_by_torch_styles),
    "transformers-tensor": partial(_model_parallel, distribute=_by_transformers, sizes=("tp_size",)),
    "transformers-experts": partial(_model_parallel, distribute=_by_transformers, sizes=("fsdp_size", "ep_size")),
    "fsdp1": _fsdp1,
    "muon-alone": partial(_muon, set_up=_alone),
    "muon-ddp": partial(_muon, set_up=partial(_in_fabric, strategy=lockstep.fabric.DDPStrategy)),
    "muon-full-shard": partial(_muon, set_up=partial(_in_fabric, strategy=lockstep.fabric.FSDPStrategy)),
    "muon-fsdp2": partial(_muon, set_up=_on_plain_fsdp2),
    "zero-2": partial(_deepspeed, stage=2),
    "zero-3": partial(_deepspeed, stage=3),
    "zero-0-ulysses": partial(_deepspeed, stage=0, ulysses=True),
    "zero-3-ulysses": partial(_deepspeed, stage=3, ulysses=True),
}


def why_unavailable(method):
    if method.startswith("zero"):
        if importlib.util.find_spec("deepspeed") is None:
            return "DeepSpeed is not installed: pip install deepspeed"
        if shutil.which("ninja") is None:
            return "DeepSpeed needs ninja on the path"
    return None
