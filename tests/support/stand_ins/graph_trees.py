"""PyTorch's real manager of CUDA graph trees, on a CPU. Its nodes run FX graphs in place of capturing kernels.

The manager decides by itself when a step ends, and whether a call is warmed up, recorded or replayed. The nodes keep
the two rules of real ones that matter here: a new step overwrites the last one's memory, and an input that died while a
graph was recorded must die in every replay.
"""

import collections
import contextlib
import inspect
from unittest import mock

import torch
import torch._dynamo
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx, config, cudagraph_trees
from torch._inductor.cudagraph_trees import CheckInvariantStatus, CompilationMode, CUDAGraphTreeManager
from torch.multiprocessing.reductions import StorageWeakRef


def _address(tensor):
    return tensor.untyped_storage()._cdata


def _tensors(values):
    return [value for value in values if isinstance(value, torch.Tensor)]


class _Output:
    """In place of a `StorageWeakRefWrapper`. Each look at an address is counted."""

    def __init__(self, trees, storage):
        self.trees, self.storage = trees, storage

    def data_ptr(self):
        self.trees.addresses_read += 1
        # A CPU gives the address of a dead storage to any other tensor, which a pool would not.
        return (
            None if self.storage.expired() else torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata).data_ptr()
        )


class _Node:
    path_user_visible_storage_groups = ()

    def __init__(self, trees, function, parent, id):
        self.trees, self.wrapped_function, self.parent, self.id = trees, function, parent, id
        self.children = collections.defaultdict(list)
        self.outputs = []
        self.ever_made = []

    @property
    def _path_from_root(self):
        return [*(self.parent._path_from_root if self.parent else []), self]

    def live(self):
        return [storage for node in self._path_from_root for storage in node.outputs if not storage.expired()]

    def call(self, inputs, how):
        """Returns the outputs, and the positions of the inputs in the pool that died during the call."""
        self.trees.calls.append(f"{how} {self.trees.manager.mode.name.lower()} at {len(self._path_from_root) - 1}")
        live = {storage.cdata: storage for storage in self.live()}
        given = {i: _address(each) for i, each in enumerate(inputs) if isinstance(each, torch.Tensor)}
        outputs = self.wrapped_function.model(inputs)
        made = [each for each in _tensors(outputs) if _address(each) not in given.values()]
        self.outputs = [StorageWeakRef(each.untyped_storage()) for each in made]
        self.ever_made += self.outputs
        return outputs, {i for i, address in given.items() if address in live and live[address].expired()}

    def all_outputs_are_dead(self):
        return not self.live()

    def pooled(self):
        latest = set(map(id, self.outputs))
        return [_Output(self.trees, each) for each in self.ever_made if id(each) in latest or not each.expired()]

    def _is_cuda_graph_recorded_tensor(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return any(output.data_ptr() == address for node in self._path_from_root for output in node.pooled())

    def clear_path_state(self):
        for storage in self.live():
            torch.UntypedStorage._new_with_weak_ptr(storage.cdata).fill_(255)  # NaN, in any floating-point type.


class Trees:
    """`calls` gets a line for each graph that runs. The number is its depth in the tree."""

    def __init__(self):
        self.calls = []
        self.addresses_read = 0
        with mock.patch.multiple(torch, cuda=mock.MagicMock(), accelerator=mock.MagicMock()):
            self.manager = CUDAGraphTreeManager(0)
        self.manager.dealloc_current_path_weakrefs = lambda: self.manager.current_node.clear_path_state()
        self.manager.apply_checkpoint_execution_state_in_allocator = lambda: None

    def node_classes(trees):
        class Warmup(_Node):
            def __init__(self, function, parent, *others):
                super().__init__(trees, function, parent, others[-1])

            def run(self, inputs):
                return self.call(inputs, "warm up")[0]

            def path_live_weakrefs(self):
                return (output for node in self._path_from_root for output in node.pooled())

        class Recorded(_Node):
            def __init__(self, function, id, parent, *_):
                super().__init__(trees, function, parent, id)

            @property
            def path_weakrefs(self):
                return [[None, *node.pooled()] for node in self._path_from_root]

            def run_first_inputs(self, inputs):
                outputs, self.died = self.call(inputs, "record")
                return outputs

            def run(self, inputs):
                outputs, died = self.call(inputs, "replay")
                assert died >= self.died, "an input that died while the graph was recorded lives on"
                return outputs

            def add_child(self, function, node):
                self.children[function].append(node)

            def check_invariants(self, _):
                return CheckInvariantStatus.SUCCESS, str

        return {"CUDAWarmupNode": Warmup, "CUDAGraphNode": Recorded}

    def compile(self, module, examples, cudagraphs, is_backward=False, is_inference=False, **arguments):
        """In place of Inductor."""

        def model(inputs):
            return list(torch.fx.Interpreter(module).boxed_run(inputs))

        mode = CompilationMode["BACKWARD" if is_backward else "INFERENCE" if is_inference else "FORWARD"]
        if cudagraphs and mode is CompilationMode.FORWARD:
            arguments["boxed_forward_device_index"].set(0)
        added = []

        def run(inputs):
            if not cudagraphs:
                return model(inputs)
            if added:
                return added[0](inputs)
            empty = dict.fromkeys(inspect.signature(self.manager.add_function).parameters, ())
            function, outputs = self.manager.add_function(
                **{**empty, "model": model, "inputs": inputs, "mode": mode, "compile_id": None}
            )
            added.append(function)
            return outputs

        run._boxed_call = True
        return run


@contextlib.contextmanager
def _no_device():
    """The manager reaches the device through `torch.cuda`, or in torch 2.16 through the other two."""
    backend = mock.MagicMock(get_device_type=lambda: "cuda")
    with (
        mock.patch.object(torch.cuda, "synchronize"),
        mock.patch.object(torch.accelerator, "synchronize"),
        mock.patch.object(cudagraph_trees, "tree_backend", backend, create=True),
    ):
        yield


@contextlib.contextmanager
def graph_trees():
    """Within it, `mode="reduce-overhead"` goes through the manager, for stock and for lazybwd."""
    with _no_device():
        trees = Trees()
    with (
        _no_device(),
        config.patch(fx_graph_cache=False),
        functorch_config.patch(enable_autograd_cache=False),
        mock.patch.object(compile_fx, "_compile_fx_inner", trees.compile),
        mock.patch.multiple(
            cudagraph_trees,
            get_manager=lambda *_, **__: trees.manager,
            get_container=mock.MagicMock(),
            **trees.node_classes(),
        ),
    ):
        try:
            yield trees
        finally:
            cudagraph_trees.MarkStepBox.mark_step_counter = 0
