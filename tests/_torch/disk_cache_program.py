"""Trains to a slim plan with each backend named, and prints what was compiled. Run by test_disk_cache.py."""

import json
import os
import sys
from pathlib import Path

import torch
from support.haste import compile_with_haste, reset_compiler
from torch._dynamo.utils import counters
from torch._inductor import cpp_builder

from lazybwd.planning.history import HORIZON

GRAPH_CACHES = ("aotautograd", "fxgraph")


def entries(cache):
    return [path for name in GRAPH_CACHES for path in (cache / name).rglob("*") if path.is_file()]


def damage(cache):
    for path in entries(cache):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def heads(x, w):
    return x.sin() * w[0].detach(), (x @ w).exp()


def train(backend):
    reset_compiler()
    torch.manual_seed(0)
    x, w = torch.randn(256, 64, requires_grad=True), (torch.randn(64, 64) / 8).requires_grad_()
    fn = heads if backend == "eager" else torch.compile(heads, backend=backend)
    for _ in range(HORIZON + 2):
        fn(x, w)[0].backward(torch.randn(64, 256).t())
    y = fn(x, w)[0]
    for retain in (True, False):
        y.backward(torch.ones(256, 64), retain_graph=retain)
    return x.grad


if __name__ == "__main__":
    compile_with_haste()
    action, artifacts, *backends = sys.argv[1:]
    kernels, build = [], cpp_builder.CppBuilder.build
    cpp_builder.CppBuilder.build = lambda self: (kernels.append(self.get_target_file_path()), build(self))[1]
    if action == "load":
        torch.compiler.load_cache_artifacts(Path(artifacts).read_bytes())
    if action == "damage":
        train(backends[0])
        damage(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]))
        counters.clear()
    for backend in backends:
        torch.testing.assert_close(train(backend), train("eager"))
        if action == "save":
            Path(artifacts).write_bytes(torch.compiler.save_cache_artifacts()[0])
    report = {
        "traced": counters["aot_autograd"]["autograd_cache_miss"] + counters["aot_autograd"]["autograd_cache_bypass"],
        "lowered": counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_bypass"],
        "built": sum(path.endswith("main.so") for path in kernels),
    }
    print(json.dumps(report))
