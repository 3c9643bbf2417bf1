"""A pytest plugin that runs every backward on the autograd engine's own device thread, as a GPU's backward is.

It registers a device that exists only in Python. One node on that device takes the engine to the device's thread, and
from there starts the real backward, which the engine then runs in place. A device cannot be unregistered, so this needs
a process of its own.
"""

import threading

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("stand_in")
torch.stand_in.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]

_engine = torch.autograd.Variable._execution_engine
_moved = []
"""For each backward, whether it ran on another thread than its caller's."""


def _scalar_on_the_device():
    return torch._C._acc.create_empty_tensor((), torch.float32)


class _CallsInItsBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, _, jobs):
        ctx.jobs = jobs
        return _scalar_on_the_device()

    @staticmethod
    def backward(ctx, _):
        ctx.jobs.pop()()
        return None, None


class _Engine:
    def __getattr__(self, name):
        return getattr(_engine, name)

    def run_backward(self, *args, **kwargs):
        if torch._C._current_graph_task_id() != -1 or not torch._C._is_multithreading_enabled():
            return _engine.run_backward(*args, **kwargs)
        caller, results = threading.get_ident(), []

        def job():
            _moved.append(threading.get_ident() != caller)
            results.append(_engine.run_backward(*args, **kwargs))

        with temporarily_clear_interpreter_stack(), torch.inference_mode(False), torch.enable_grad():
            leaf = _scalar_on_the_device().requires_grad_()
            root = _CallsInItsBackward.apply(leaf, [job])
        # The inner backward asks the outer one whether it is a plain `backward()`.
        plain = bool(kwargs.get("accumulate_grad"))
        roots, inputs = ((root,), (_scalar_on_the_device(),)), () if plain else (leaf,)
        _engine.run_backward(*roots, False, False, inputs, allow_unreachable=True, accumulate_grad=plain)
        return results.pop()


torch.autograd.Variable._execution_engine = _Engine()


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{sum(_moved)} of {len(_moved)} backwards ran on the device thread")
