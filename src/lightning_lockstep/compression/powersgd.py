"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): one step of power iteration a gradient, with error feedback.

With M this rank's term of the mean gradient plus its residual, and Q the directions that the last step found:

    P = orthonormal(sum over ranks of M Q)
    Q = sum over ranks of M^T P
    gradient = P Q^T,  residual = M - P P^T M

Both factors are stored transposed, a direction a row.

Note [Independent of the bucket]
Which gradients come together changes after a resume, and must not change a bit of the result. So whatever works on a
batch treats each matrix alone, and every matrix of a batch starts on a cache line: BLAS may round by alignment.
"""

import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_lockstep.comm import Group
from lightning_lockstep.compression.casts import DTYPES, Cast
from lightning_lockstep.compression.compressor import CompressedSize, Compressor
from lightning_lockstep.compression.ledger import Ledger
from lightning_lockstep.compression.packing import as_real, average

_ALIGNMENT = 16
_STRIP = 16
# Power iteration never finds what is exactly orthogonal to its start, as after an all-zero or a sparse gradient.
_NUDGE = 1e-3


class PowerSGD(Compressor):
    """Sends each gradient matrix as two thin factors, and carries what they miss over to the next step.

    Args:
        rank: Directions sent for each matrix. More cost bytes and time, and come closer to the dense gradient.
        warmup_steps: Synchronised backward passes that go uncompressed first.
        min_compression: A matrix is sent whole unless its factors are this many times smaller. Vectors always are.
        factor_dtype: Send the factors as "fp16" or "bf16".
        seed: For the first directions. Torch's global generator is not touched.
    """

    def __init__(
        self,
        rank: int = 4,
        warmup_steps: int = 10,
        *,
        min_compression: float = 2.0,
        factor_dtype: Literal["fp16", "bf16"] | None = None,
        seed: int = 0,
    ) -> None:
        for name, value, least in (("rank", rank, 1), ("warmup_steps", warmup_steps, 0), ("seed", seed, 0)):
            if type(value) is not int or value < least:
                raise ValueError(f"PowerSGD's `{name}` must be an integer of at least {least}, not {value!r}.")
        if type(min_compression) not in (int, float) or not 1 <= min_compression < math.inf:
            raise ValueError(f"PowerSGD's `min_compression` must be a number of at least 1, not {min_compression!r}.")
        if factor_dtype not in (None, *DTYPES):
            raise ValueError(f"PowerSGD's `factor_dtype` must be 'fp16', 'bf16' or None, not {factor_dtype!r}.")
        self.rank = rank
        self.warmup_steps = warmup_steps
        self.min_compression = min_compression
        self.factor_dtype = factor_dtype
        self.seed = seed
        self._steps = 0
        self._residuals = Ledger()
        self._directions = Ledger()
        self.residuals = self._residuals.committed
        self._noise: dict[str, Tensor] = {}
        self._loss_scale: Tensor | None = None
        # For each gradient of this backward pass, values that are finite only if its result is.
        self._witnesses: list[tuple[str, Tensor]] = []
        # The ranks that must agree on whether all results were finite, if they do not have the same results.
        self._voters: Group | None = None

    def __repr__(self) -> str:
        names = ("rank", "warmup_steps", "min_compression", "factor_dtype", "seed")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({options})"

    def begin_backward(self, loss_scale: Tensor | None) -> None:
        self._loss_scale = loss_scale
        self._voters = None
        # A backward pass that raised has left these behind.
        self._witnesses.clear()
        self._residuals.discard()
        self._directions.discard()

    @torch.no_grad()
    def all_reduce(self, gradients: Mapping[str, Tensor], group: Group) -> None:
        if not gradients:
            return
        sample = as_real(next(iter(gradients.values())))
        # The factor from a residual, which is a term of the unscaled mean, to a gradient on one rank.
        scale = sample.new_full((), group.size, dtype=torch.promote_types(sample.dtype, torch.float32))
        if self._loss_scale is not None:
            scale *= self._loss_scale.to(scale).reshape(())
        matrices = {name: gradient for name, gradient in gradients.items() if self._compresses(gradient)}
        whole = {name: gradient for name, gradient in gradients.items() if name not in matrices}
        for name in whole.keys() & self.residuals.keys():  # compressed before a resume, but no longer
            whole[name].add_(self._residual(name, whole[name]) * scale)
            self._residuals.draft(name).zero_()
        with _without_autocast(sample.device.type):
            self._reduce(matrices, [as_real(gradient) for gradient in whole.values()], scale, group)
        if self._steps >= self.warmup_steps or self.residuals:
            self._witnesses += [(name, as_real(gradient).flatten().clone()) for name, gradient in whole.items()]
            self._voters = self._voters or group.all_ranks

    @torch.no_grad()
    def end_backward(self, unused: Collection[str]) -> None:
        """Keep the new residuals and directions, unless any result was not finite."""
        self._steps += 1
        if not self._witnesses:
            return
        unused = set(unused)
        _, sample = self._witnesses[0]
        values = [values for name, values in self._witnesses if name not in unused]
        valid = torch.cat([torch.zeros(1, device=sample.device), *values]).isfinite().all()
        voters = self._voters
        self._voters = None
        if voters is not None:  # an inf in another shard makes this rank skip the step too
            votes = valid.to(torch.uint8)
            voters.all_reduce(votes, "min")
            valid = votes.bool()
        self._residuals.commit(valid, unused)
        self._directions.commit(valid, unused)
        self._witnesses.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "directions": {name: q.clone() for name, q in self._directions.committed.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps = state["steps"]
        self._directions.committed = {name: q.clone() for name, q in state["directions"].items()}

    def all_reduce_size(self, shape: Sequence[int], numel: int, dtype: torch.dtype) -> CompressedSize:
        dense = CompressedSize(numel * dtype.itemsize)
        columns = math.prod(shape[1:])
        if len(shape) < 2 or not columns:
            return dense
        in_factors = self.rank * (numel // columns + columns)
        if in_factors * self.min_compression > numel:
            return dense
        nbytes = in_factors * (DTYPES[self.factor_dtype] if self.factor_dtype else torch.float32).itemsize
        if nbytes >= dense.nbytes:
            return CompressedSize(nbytes)
        return CompressedSize(nbytes, residual_itemsize=2 * torch.float32.itemsize)  # the residual, and its draft

    def _compresses(self, gradient: Tensor) -> bool:
        if self._steps < self.warmup_steps or gradient.ndim < 2 or gradient.is_complex():
            return False
        rows = len(gradient)
        columns = math.prod(gradient.shape[1:])
        return (rows + columns) * self.rank * self.min_compression < rows * columns

    def _reduce(self, gradients: Mapping[str, Tensor], whole: list[Tensor], scale: Tensor, group: Group) -> None:
        """Average the matrices in three sweeps, between which their factors travel. `whole` goes uncompressed."""
        inverse = scale.reciprocal()
        matrices = {}
        ps = {}
        qs = {}
        for name, gradient in gradients.items():
            matrix = torch.addcmul(self._residual(name, gradient), gradient, inverse, out=self._residuals.draft(name))
            matrix = matrix.flatten(1)
            matrices[name] = matrix
            ps[name] = (matrix @ self._start(name, matrix).T).T
        self._average(list(ps.values()), [], group)

        ps = _orthonormalise(ps)
        for name, matrix in reversed(matrices.items()):  # the last ones are still in the cache
            qs[name] = ps[name] @ matrix
            # This rank's own q, not the mean: the residuals' sum is the same, and they cannot drift apart.
            _add_product(matrix, ps[name], qs[name], beta=1, alpha=-1)
        self._average(list(qs.values()), whole, group)

        for name, direction in _orthonormalise(qs).items():
            gradient = gradients[name]
            p = ps[name]
            q = qs[name] * scale
            torch.add(direction, self._random(name, q), alpha=_NUDGE, out=self._directions.draft(name))
            if gradient.dtype == q.dtype and gradient.is_contiguous():
                _add_product(gradient.flatten(1), p, q, beta=0, alpha=1)
            else:
                gradient.copy_((p.T @ q).view(gradient.shape))
                self._witnesses.append((name, torch.stack(torch.aminmax(gradient))))  # the cast can overflow
            self._witnesses.append((name, q.flatten()))

    def _average(self, factors: list[Tensor], whole: list[Tensor], group: Group) -> None:
        if self.factor_dtype is None:
            average([*factors, *whole], group)
        else:
            Cast(DTYPES[self.factor_dtype]).average(factors, group)
            average(whole, group)

    def _residual(self, name: str, gradient: Tensor) -> Tensor:
        """A parameter's latest residual, on its gradient's device. It starts as zeros."""
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        if name not in self.residuals:
            self.residuals[name] = gradient.new_zeros(gradient.shape, dtype=dtype)
        if self.residuals[name].shape != gradient.shape:
            raise ValueError(
                f"PowerSGD holds a residual of shape {tuple(self.residuals[name].shape)} for {name!r}, whose gradient "
                f"has shape {tuple(gradient.shape)}. Its state belongs to another model: start with a new PowerSGD."
            )
        self.residuals[name] = self.residuals[name].to(gradient.device, dtype).contiguous()
        return self._residuals.latest(name)

    def _start(self, name: str, matrix: Tensor) -> Tensor:
        """The directions from which the power iteration starts: the last step's, or random ones."""
        known = self._directions.committed
        if name not in known or known[name].shape != (self.rank, matrix.shape[1]):
            known[name] = self._random(name, matrix).clone()
        known[name] = known[name].to(matrix)
        return self._directions.latest(name)

    def _random(self, name: str, like: Tensor) -> Tensor:
        """Directions of about unit length that depend on the seed and the name alone, so all ranks draw the same."""
        if name not in self._noise:
            digest = hashlib.blake2b(f"{self.seed}/{name}".encode(), digest_size=4).digest()
            generator = torch.Generator("cpu").manual_seed(int.from_bytes(digest, "little"))
            noise = torch.randn(self.rank, like.shape[1], generator=generator, dtype=torch.float32, device="cpu")
            self._noise[name] = noise / math.sqrt(like.shape[1])
        self._noise[name] = self._noise[name].to(like, non_blocking=True)
        return self._noise[name]


def _add_product(matrix: Tensor, p: Tensor, q: Tensor, beta: int, alpha: int) -> None:
    """matrix = beta * matrix + alpha * P Q^T. For so thin a product, BLAS on CPU is faster a few rows at a time."""
    if matrix.device.type == "cpu" and len(matrix) % _STRIP == 0:
        strips = matrix.unflatten(0, (-1, _STRIP))
        strips.baddbmm_(p.T.reshape(len(strips), _STRIP, -1), q.expand(len(strips), -1, -1), beta=beta, alpha=alpha)
    else:
        matrix.addmm_(p.T, q, beta=beta, alpha=alpha)


def _orthonormalise(factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Make each factor's rows orthonormal, in one batch for each shape. See Note [Independent of the bucket].

    Householder QR needs no epsilon for rows that are zero or depend on each other.
    """
    results = dict(factors)
    for rank, length in {factor.shape for factor in factors.values()}:
        alike = {name: factor for name, factor in factors.items() if factor.shape == (rank, length)}
        batch = torch.nn.functional.pad(torch.stack(list(alike.values())), (0, -length % _ALIGNMENT))
        results.update(zip(alike, torch.linalg.qr(batch.mT).Q.mT[..., :length], strict=True))
    return results


def _without_autocast(device_type: str) -> AbstractContextManager[object]:
    """Switch autocast off: a manual backward pass runs inside the step's."""
    return torch.autocast(device_type, enabled=False) if torch.amp.is_autocast_available(device_type) else nullcontext()
