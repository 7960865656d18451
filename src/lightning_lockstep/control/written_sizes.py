"""Tells `torch.rand(1)` from `torch.rand(len(batch))` where the batch has one sample, by the line that calls it."""

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType

_TAKE_A_SIZE = {"rand", "randn", "random", "empty", "zeros", "ones", "new_empty", "Tensor", "FloatTensor"}
# Modules that hand a call on.
_ON_THE_WAY = ("lightning_lockstep.", "torch.distributions.", "torch.autograd.", "torch.utils._device")


def caller_asks_for_one() -> bool:
    """Whether the line that is drawing would draw one number for a batch of any size.

    It would if it has the size 1 in writing, or calls `sample()` without arguments.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
        frame = frame.f_back
    return frame is not None and _has_size_one(frame.f_code, frame.f_lineno, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _has_size_one(code: CodeType, line: int, call: int) -> bool:
    """Search the instructions from the start of `line` to the one at the offset `call`."""
    start = min((offset for offset, number in dis.findlinestarts(code) if number == line), default=0)
    instructions = [each for each in dis.get_instructions(code) if start <= each.offset <= call]
    for first, second in itertools.pairwise(each for each in instructions if each.opname != "PUSH_NULL"):
        if _is_constant(first, (1,)):
            return True
        if _is_constant(first, 1) and second.opname == "BUILD_LIST" and second.arg == 1:
            return True
        if _is_constant(second, 1) and isinstance(first.argval, str) and first.argval in _TAKE_A_SIZE:
            return True
        if first.argval == "sample" and "CALL" in second.opname:
            return True
    return False


def _is_constant(instruction: dis.Instruction, value: object) -> bool:
    return instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and instruction.argval == value
