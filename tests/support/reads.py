"""The ways to read a tensor. Each gives a tensor or a string, and none changes what it reads."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch
from torch.utils.dlpack import to_dlpack


def _through_a_file(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file)


def _in_a_thread(tensor):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: tensor * 2).result()


def _under(context, read=lambda tensor: tensor + 1):
    def read_within(tensor):
        with context():
            return read(tensor)

    return read_within


def _for_numpy(tensor):
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _from_its_storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _as_anothers_data(tensor):
    other = tensor.new_zeros(1)
    other.data = tensor
    return other + 0


class _Subclass(torch.Tensor):
    pass


def _doubled(tensor):
    return tensor * 2


def _halved(tensor):
    return tensor / 2


def _compiled(backend):
    return lambda tensor: torch.compile(_doubled, backend=backend)(tensor)


READS = {
    "operator": lambda t: t.detach().tanh(),
    "view": lambda t: t.unsqueeze(0)[0],
    "list_argument": lambda t: torch.stack([t, t]),
    "clone": lambda t: t.clone().clone() + 0,
    "data": lambda t: t.data + 0,
    "anothers_data": _as_anothers_data,
    "subclass": lambda t: t.as_subclass(_Subclass).as_subclass(torch.Tensor),
    "constructor": lambda t: torch.as_tensor(t, dtype=torch.complex128).real,
    "parameter": lambda t: torch.nn.Parameter(t) + 0,
    "numpy": lambda t: torch.tensor(_for_numpy(t).detach().numpy()),
    "forced_numpy": lambda t: torch.tensor(_for_numpy(t).numpy(force=True)),
    "array": lambda t: torch.tensor(numpy.asarray(_for_numpy(t).detach())),
    "tolist": lambda t: torch.tensor(t.tolist(), dtype=t.dtype),
    "storage": _from_its_storage,
    "shared": lambda t: t.detach().clone().share_memory_() + 0,
    "dlpack": lambda t: torch.from_dlpack(t.detach()),
    "legacy_dlpack": lambda t: torch.from_dlpack(to_dlpack(t.detach())),
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "file": _through_a_file,
    "copy": copy.copy,
    "deepcopy": lambda t: copy.deepcopy(t.detach()),
    "thread": _in_a_thread,
    "no_grad": _under(torch.no_grad),
    "autocast": _under(lambda: torch.autocast("cpu", torch.float16)),
    "inference_mode": _under(torch.inference_mode),
    "detached_in_inference_mode": _under(torch.inference_mode, lambda t: t.detach().clone() + 0),
    "vmap": lambda t: torch.vmap(lambda scale: t.detach() * scale)(torch.ones(2, dtype=t.dtype)),
    "cond": lambda t: torch.cond(torch.tensor(True), _doubled, _halved, (t.detach(),)),
    "stock_compiled": _compiled("aot_eager"),
    "compiled": _compiled("lazybwd_eager"),
}
