"""Makes a loss head take a GPU's way on the CPU: cuBLAS's matmuls, and a count that is read after an event."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch


def _layout_of(matrix):
    """The matrix itself may be a view of a `.grad`, which nothing is added into while somebody holds it."""
    memory = torch.empty(matrix.untyped_storage().nbytes(), dtype=matrix.dtype, device="meta")
    return memory.as_strided(matrix.shape, matrix.stride(), matrix.storage_offset())


@contextlib.contextmanager
def as_on_a_gpu():
    """Yields a log. It has "record" and "wait" for each event, and the three layouts of each matmul of a head."""
    log = []

    def record_event():
        log.append("record")
        return SimpleNamespace(synchronize=lambda: log.append("wait"))

    def logged_mm(left, right, out=None):
        log.append(tuple(map(_layout_of, (left, right, out))))
        return torch.mm(left, right, out=out)

    def widening_addmm(total, left, right, *, out_dtype, beta, out):
        if left.dtype is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
            raise RuntimeError("CUDA refuses a float32 result under allow_fp16_accumulation")
        log.append(tuple(map(_layout_of, (left, right, out))))
        return torch.addmm(total, left.to(out_dtype), right.to(out_dtype), beta=beta, out=out)

    class Torch:
        """Only the head's modules see it, since the compilers know PyTorch's functions by identity."""

        cuda = SimpleNamespace(current_stream=lambda _: SimpleNamespace(record_event=record_event))
        mm, addmm = staticmethod(logged_mm), staticmethod(widening_addmm)

        def __getattr__(self, name):
            return getattr(torch, name)

    with (
        mock.patch.multiple("lazybwd.logits.chunked.head_products", _WITH_CUBLAS=("cpu",), torch=Torch()),
        mock.patch.multiple("lazybwd.logits.chunked.counting", _WITH_A_QUEUE=("cpu",), torch=Torch()),
    ):
        yield log
