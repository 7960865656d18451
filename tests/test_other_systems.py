"""Windows and macOS, as far as Linux can pose as them: a fresh process lacks the modules and names that they lack."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LACKS = {
    "win32": """fcntl resource os.register_at_fork os.memfd_create os.sched_getaffinity os.pwrite os.pread os.getuid
        os.O_DIRECTORY os.O_NOFOLLOW os.posix_fadvise os.geteuid select.poll select.epoll selectors.PollSelector
        mmap.MAP_PRIVATE mmap.MAP_SHARED socket.AF_UNIX socket.SO_PEERCRED socket.MSG_DONTWAIT socket.MSG_NOSIGNAL
        socket.TCP_USER_TIMEOUT""",
    "darwin": """os.memfd_create os.sched_getaffinity os.posix_fadvise select.epoll select.POLLRDHUP socket.SO_PEERCRED
        socket.TCP_KEEPIDLE socket.TCP_USER_TIMEOUT""",
}
SCRIPT = """
import os, signal, sys
import lightning, torch, torch._dynamo, torch.distributed.checkpoint, torch.export._trace, psutil, pytest

for name in sys.argv[1].split():
    module, _, attribute = name.partition(".")
    vars(__import__(module)).pop(attribute, None) if attribute else sys.modules.update({module: None})

system, sys.platform = sys.platform, sys.argv[2]
import lightning_lockstep
sys.platform = system

from tests.support.ranks import in_process, launch, rank, run_ranks
from tests.support.training import Task, loader, make_trainer, seeded, weights

def work(kind, form):
    first = make_trainer(kind, {"state_dict_type": form})
    first.fit(seeded(Task), loader())
    first.save_checkpoint("saved")
    make_trainer(kind, max_epochs=2).fit(task := Task(), loader(), ckpt_path="saved")
    return weights(task)

class Dying(Task):
    def on_train_batch_end(self, *args):
        if rank():
            os.kill(os.getpid(), signal.SIGKILL)

for case in [("ddp", "full"), ("fsdp", "sharded")]:
    torch.testing.assert_close(run_ranks(2, work, *case), [in_process(work, *case)] * 2)
assert "Rank 1 died" in launch(2, lambda: make_trainer("ddp").fit(Dying(), loader()))[0].error
"""


@pytest.mark.slow
@pytest.mark.parametrize("system", LACKS)
def test_ranks_train_resume_and_notice_a_death(system):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", SCRIPT, LACKS[system], system]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-4000:]
