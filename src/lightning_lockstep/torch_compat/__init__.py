"""Every private name of torch that we touch. `contract.py` lists them by feature.

A name that only one feature needs is looked up when it is used, so that its absence stops no other feature.
"""

from lightning_lockstep.torch_compat.collectives import *  # noqa: F403
from lightning_lockstep.torch_compat.contract import *  # noqa: F403
from lightning_lockstep.torch_compat.core import *  # noqa: F403
from lightning_lockstep.torch_compat.draws import *  # noqa: F403
from lightning_lockstep.torch_compat.export import *  # noqa: F403
from lightning_lockstep.torch_compat.fsdp import *  # noqa: F403
from lightning_lockstep.torch_compat.graph import *  # noqa: F403
from lightning_lockstep.torch_compat.modules import *  # noqa: F403
from lightning_lockstep.torch_compat.objects import *  # noqa: F403
from lightning_lockstep.torch_compat.recording import *  # noqa: F403
from lightning_lockstep.torch_compat.storage import *  # noqa: F403
from lightning_lockstep.torch_compat.tracing import *  # noqa: F403
from lightning_lockstep.torch_compat.transforms import *  # noqa: F403
