"""The CUDA path: one rank on nccl, two sharing a GPU on gloo, and two on nccl where there are two GPUs."""

import pytest
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torchmetrics import MeanSquaredError

import lightning_lockstep as lockstep
from tests.support.ranks import in_process, rank, run_ranks, world_size
from tests.support.training import Net, Task, batches, fit, loader, make_trainer, seeded, weights

pytestmark = pytest.mark.cuda


@pytest.fixture(params=[("nccl", [0]), ("gloo", [0, 0]), ("nccl", [0, 1])], ids=str)
def layout(request):
    backend, indices = request.param
    if max(indices) >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    return backend, [torch.device("cuda", index) for index in indices]


def on_gpus(layout, **options):
    backend, devices = layout
    options |= {"process_group_backend": backend, "parallel_devices": devices}
    return {
        "options": options | {"cluster_environment": TorchElasticEnvironment()},
        "accelerator": "cuda",
        "devices": "auto",
    }


@pytest.mark.parametrize(
    ("kind", "options", "atol"),
    [
        ("ddp", {}, 1e-5),
        ("ddp", {"compression": "fp16"}, 1e-3),
        ("fsdp", {}, 1e-5),
        ("fsdp", {"sharding_strategy": "NO_SHARD", "compression": "fp16"}, 1e-3),
        ("fsdp", {"sharding_strategy": "NO_SHARD"}, 1e-5),
        ("fsdp", {"cpu_offload": True}, 1e-5),
    ],
)
def test_training_matches_one_process(layout, kind, options, atol):
    arguments = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    expected = in_process(lambda: fit(kind, **arguments))
    for result in run_ranks(len(layout[1]), lambda: fit(kind, **on_gpus(layout, **options), **arguments), init=False):
        torch.testing.assert_close(result, expected, atol=atol, rtol=0)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_uneven_evaluation_mixed_precision_and_checkpoints(layout, kind):
    def work():
        task, trainer = seeded(Task), make_trainer(kind, precision="16-mixed", **on_gpus(layout))
        before = trainer.validate(task, loader(7))[0]["loss"]
        assert task.device == layout[1][rank()] or kind == "ddp"  # DDP ends on CPU, as Lightning's does
        trainer.fit(task, loader())
        trainer.save_checkpoint("model.ckpt")
        torch.testing.assert_close(dict(lockstep.load_checkpoint("model.ckpt")["state_dict"]), weights(task))
        assert trainer.validate(task, loader(7), ckpt_path="model.ckpt")[0]["loss"] < before

    run_ranks(len(layout[1]), work, init=False)


def test_metrics_follow_a_sharded_model(layout):
    class Measured(Task):
        def __init__(self):
            super().__init__()
            self.error = MeanSquaredError()

        def validation_step(self, batch, batch_idx):
            self.error.update(self(batch[0]), batch[1])
            self.log("error", self.error)

    def work(**placement):
        return make_trainer("fsdp", **placement).validate(seeded(Measured), loader(7))[0]["error"]

    results = run_ranks(len(layout[1]), lambda: work(**on_gpus(layout)), init=False)
    assert results == pytest.approx([in_process(work)] * len(results), abs=1e-5)


def test_device_id_moves_a_cpu_module_and_its_inputs(layout):
    backend, devices = layout

    def work():
        torch.distributed.init_process_group(backend, rank=rank(), world_size=world_size())
        model = lockstep.shard(Net(), device_id=devices[rank()].index)
        assert model(batches()[0][0]).device == devices[rank()]
        with lockstep.summon_full_params(model, offload_to_cpu=True):
            assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}
        assert {parameter.device for parameter in model.parameters()} == {devices[rank()]}

    run_ranks(len(devices), work, init=False)
