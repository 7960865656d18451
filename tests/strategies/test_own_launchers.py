"""Programs that start their ranks in a way of their own, as libraries and subclasses of Lightning's FSDPStrategy do."""

import os

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.strategies.launchers.launcher import _Launcher

import lightning_lockstep as lockstep
from tests.support import job
from tests.support.ranks import free_port, in_process
from tests.support.training import weights

both = pytest.mark.parametrize(
    "base", [lockstep.FSDPStrategy, pytest.param(lockstep.DDPStrategy, marks=pytest.mark.slow)]
)


@pytest.fixture(scope="module")
def expected():
    return in_process(lambda: weights(job.train("auto", devices=1)[0]))


def on_two_ranks(function):
    """Rank 0's result of `function(rank)`. It comes back through a file."""

    def main(rank):
        result = function(rank)
        if rank == 0:
            torch.save(result, "result")

    mp.start_processes(main, nprocs=2, start_method="fork")
    return torch.load("result")


class Forking(_Launcher):
    """It takes the state dict on all ranks, as FSDP1 needs it, and brings rank 0's back."""

    is_interactive_compatible = True
    procs = None

    def launch(self, function, *args, trainer=None, **kwargs):
        def run(rank):
            os.environ["LOCAL_RANK"] = str(rank)
            result = function(*args, **kwargs)
            return result if trainer is None else dict(trainer.lightning_module.state_dict())

        os.environ["MASTER_PORT"] = str(free_port())
        result = on_two_ranks(run)
        if trainer is not None:
            trainer.lightning_module.load_state_dict(result)
        return result

    def kill(self, signum):
        raise AssertionError("Nothing has sent a signal.")


class Given(LightningEnvironment):
    """It knows the ranks by itself, and the environment has none of the usual variables."""

    creates_processes_externally = True

    def __init__(self, rank):
        super().__init__()
        self.rank = rank

    def world_size(self):
        return 2

    def global_rank(self):
        return self.rank

    def local_rank(self):
        return self.rank


@both
@pytest.mark.parametrize("make", [lambda strategy: _MultiProcessingLauncher(strategy, "fork"), lambda _: Forking()])
def test_trained_weights_return_through_a_subclasss_launcher(base, make, expected):
    class Launching(base):
        def _configure_launcher(self):
            self._launcher = make(self)

    def work():
        return dict(job.train(Launching())[0].state_dict())

    torch.testing.assert_close(in_process(work), expected, atol=1e-5, rtol=0)


def test_fabric_takes_a_launcher_that_is_set_on_its_strategy(expected):
    def work():
        fabric = L.Fabric(strategy=lockstep.fabric.FSDPStrategy(), accelerator="cpu", devices=2)
        fabric.strategy._launcher = Forking()
        return fabric.launch(job.train_with_fabric)

    torch.testing.assert_close(in_process(work), expected, atol=1e-5, rtol=0)


@both
@pytest.mark.parametrize("has_group", [False, True])
def test_the_user_starts_the_processes(base, has_group, expected):
    def train(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        if has_group:
            dist.init_process_group("gloo", rank=rank, world_size=2)
        return weights(job.train(base())[0])

    def work():
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        return on_two_ranks(train)

    torch.testing.assert_close(in_process(work), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("options", [{}, {"device_mesh": (1, 2)}])
def test_a_cluster_environment_may_know_of_more_ranks_than_the_trainer_has_devices(options, expected):
    class Unlaunched(lockstep.FSDPStrategy):
        root_device = torch.device("cpu")

        def _configure_launcher(self):
            pass

        def set_world_ranks(self):
            pass

    def train(rank):
        dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=2)
        torch.manual_seed(0)
        task = job.Job()
        strategy = Unlaunched(cluster_environment=Given(rank), **options)
        trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=1, max_epochs=1, **job.QUIET)
        trainer.fit(task, job.loader(2))
        return weights(task)

    torch.testing.assert_close(in_process(on_two_ranks, train), expected, atol=1e-5, rtol=0)
