"""Whatever works on a plain tensor works on lazy logits, and gives the value of their own forward."""

import contextlib
import copy
import ctypes
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from logits_support import CLASSES, LOGITS, ROWS, Encoder, always_lazy, batch, is_lazy, loss_and_logits, whole
from support import assert_same, check, counts, eager, grads, memory, operators_run
from support.reads import READS
from torch.utils.dlpack import to_dlpack


def test_unread_logits_cost_neither_work_nor_memory_from_the_first_step(both):
    fn, x = both(Encoder()), batch()

    def step():
        hidden, logits = fn(x)
        assert (logits.shape, logits.stride(), logits.dtype) == ((ROWS, CLASSES), (CLASSES, 1), torch.float32)
        assert logits.is_cpu and logits.requires_grad and logits.is_contiguous() and len(logits) == ROWS
        logits.register_hook(print)
        assert logits.grad_fn.next_functions and is_lazy(logits.data.detach().clone().half().contiguous())
        assert logits.new_zeros(()) == 0 and torch.ones_like(logits, device="meta").shape == logits.shape
        hidden.square().mean().backward()

    assert memory(step).peak < LOGITS / 2
    assert operators_run(step).count("aten::addmm") == 1
    with torch.profiler.profile(record_shapes=True):  # It logs the address of each operator's arguments.
        step()
    assert counts("deferred_forwards", "deferred_computed", "plans") == [3, 0, 1]


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_way_to_read_gives_the_value_of_its_forward(debug, grad_mode):
    model, x = Encoder(loss_and_logits), batch()
    forward = always_lazy(debug, model)
    for name, read in READS.items():
        with grad_mode():
            logits, expected = forward(x)[1], model(x)[1]
        with grad_mode() if name == "parameter" else contextlib.nullcontext():
            found, expected = read(logits), read(expected)
        assert_same(found, expected)
        assert isinstance(found, type(expected)) and found.requires_grad == expected.requires_grad, name
    assert counts("deferred_computed") == [len(READS)]


@pytest.mark.limit("The type of lazy logits")
def test_they_print_and_refuse_as_a_plain_tensor_does(debug):
    model, x = Encoder(), batch()
    logits, expected = debug(model)(x)[1], model(x)[1]
    assert f"{logits.detach()}" == f"{expected.detach()}" and "grad_fn" in repr(logits)
    assert type(logits.view_as(logits)) is torch.Tensor
    with pytest.raises(RuntimeError, match="requires grad"):
        logits.numpy()
    with pytest.raises(RuntimeError, match="deepcopy"):
        copy.deepcopy(logits)
    logits.note = "kept"
    loaded = pickle.loads(pickle.dumps(logits))
    assert (type(loaded), loaded.note) == (torch.Tensor, "kept")


ACCESSORS = {
    "constant": ["14const_data_ptrIfLi0EEEPKT_v", "14const_data_ptrIfEEPKT_v"],
    "mutable": ["8data_ptrIfEEPT_v"],
}


@pytest.mark.parametrize("accessor", ACCESSORS)
@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: torch.profiler.profile(record_shapes=True)])
def test_native_code_gets_their_address_from_the_accessors_that_extensions_call(debug, accessor, context):
    model, x = Encoder(), batch()
    logits = debug(model)(x)[1]
    library = ctypes.CDLL(torch._C.__file__)  # Its functions let go of the GIL. Their names depend on the version.
    function = next(
        filter(None, (getattr(library, f"_ZNK2at10TensorBase{name}", None) for name in ACCESSORS[accessor]))
    )
    function.restype = ctypes.POINTER(ctypes.c_float)
    with context():
        address = function(ctypes.byref(ctypes.c_void_p(logits._cdata)))
    assert_same(torch.tensor(address[:CLASSES]), model(x)[1][0].detach())


def test_a_read_that_fails_is_an_error_and_can_be_repeated_after_a_change(debug, monkeypatch):
    model, x = Encoder(), batch()
    logits, expected = debug(model)(x)[1].detach(), model(x)[1].detach()
    with monkeypatch.context() as patch:
        patch.setattr("lazybwd.logits.lazy.recipe.Factors.product", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            whole(logits)
        with pytest.raises(RuntimeError, match="data pointer"):
            to_dlpack(logits)
    model.head.weight.data.zero_()
    assert_same(logits, expected)


def assign(value):
    def change(tensor):
        tensor.data = value(tensor)

    return change


CHANGES = {
    "in_place": lambda t: t.mul_(2),
    "view": lambda t: t[0].mul_(2),
    "detached": lambda t: t.detach().zero_(),
    "numpy": lambda t: t.detach().numpy().fill(3),
    "native": lambda t: torch.from_dlpack(to_dlpack(t.detach())).zero_(),
    "transposed": lambda t: t.t_(),
    "out": lambda t: torch.ones(ROWS, CLASSES, out=t.detach()),
    "data": assign(lambda t: torch.ones(3)),
    "data of another dtype": assign(lambda t: t.data.double()),
}


def test_a_change_reaches_their_aliases_and_not_their_clones(debug):
    def program(compile):
        forward, x, found = always_lazy(compile, Encoder(loss_and_logits)), batch(), []
        for change in CHANGES.values():
            logits = forward(x)[1]
            alias, clone = logits.detach(), logits.clone()
            change(logits)
            found.append(
                [(each.dtype, each.shape, each.stride(), each.detach() + 0) for each in (logits, alias, clone)]
            )
        return found

    check(program, debug, reaches_backward=False)


def step_fused(model):
    model.head.weight.grad = torch.ones_like(model.head.weight)
    torch.optim.AdamW([model.head.weight], lr=1, fused=True).step()


@pytest.mark.limit("A read after the weight has changed")
def test_a_read_gives_its_own_forwards_value_after_any_change(debug):
    model, x = Encoder(lambda model, hidden, x: (hidden, model.head(hidden))), batch()
    forward, weight = always_lazy(debug, model), model.head.weight
    changes = [
        lambda _: step_fused(model),
        lambda _: weight.data[1001, 7].add_(1),
        lambda _: weight.detach().numpy().fill(0.1),
        lambda _: model.load_state_dict(Encoder().state_dict()),
        lambda _: assign(lambda t: t.data * 2)(weight),
        lambda hidden: (x.normal_(), hidden.data.zero_(), model.head.bias.data.add_(1)),
        lambda _: weight.untyped_storage().resize_(0),
    ]
    for change in changes:
        expected, (hidden, logits) = model(x)[1].detach(), forward(x)
        hidden.sum().backward()
        change(hidden)
        assert_same(logits, expected)


def test_a_scale_or_a_buffer_may_change_before_the_read_too(debug):
    model, x = Encoder(lambda model, hidden, x: (hidden, hidden @ model.queue / model.heat)), batch()
    model.register_buffer("queue", torch.randn(16, CLASSES))
    model.register_buffer("heat", torch.tensor(2.0))
    expected, logits = model(x)[1], always_lazy(debug, model)(x)[1]
    model.queue.zero_()
    model.heat.zero_()
    assert_same(logits, expected)


def test_threads_that_read_at_once_compute_them_once(debug):
    model, x = Encoder(), batch()
    logits, barrier = debug(model)(x)[1], threading.Barrier(4)

    def read(_):
        barrier.wait()
        return logits.data_ptr(), logits + 0

    with ThreadPoolExecutor(4) as pool:
        addresses, values = zip(*pool.map(read, range(4)))
    assert len(set(addresses)) == 1 and counts("deferred_computed") == [1]
    assert_same(values, [model(x)[1]] * 4)


def test_each_cast_rounds_and_has_memory_of_its_own(debug):
    def program(compile):
        logits = compile(Encoder())(batch())[1].detach()
        narrow, again, other = logits.bfloat16(), logits.bfloat16().float(), logits.to(copy=True)
        assert compile is eager or all(map(is_lazy, (narrow, again, other)))
        assert torch.equal(again, again.bfloat16().float())
        logits.add_(1)
        other.sub_(1)
        return logits + 0, other + 0, (narrow - again).abs().max(), logits.long()

    check(program, debug, reaches_backward=False)


def doubled_in_place(logits):
    return logits.mul_(2).tanh().mean() + logits[1].sum()


@pytest.mark.parametrize(
    ("backend", "dynamic"), [("inductor", False), ("lazybwd", False), ("aot_eager", True), ("lazybwd_eager", True)]
)
@pytest.mark.limit("Lazy logits passed to compiled code")
def test_a_compiled_function_can_differentiate_and_change_them_or_their_view(debug, backend, dynamic):
    def program(compile):
        model, x = Encoder(), batch()
        forward, reader, found = (
            always_lazy(compile, model),
            compile(doubled_in_place, backend=backend, dynamic=dynamic),
            [],
        )
        for stance in ("default", "fail_on_recompile"):
            for select in (lambda logits: logits, lambda logits: logits[2:])[: 1 + dynamic]:
                model.zero_grad()
                logits = forward(x)[1]
                with torch.compiler.set_stance(stance):
                    reader(select(logits)).backward()
                found.append((grads(model), logits.detach() + 0))
        return found

    check(program, debug, 1e-4)


def test_pytorch_is_not_patched_while_they_live(debug):
    def functions():
        modules = (
            torch,
            torch.autograd,
            torch.utils.dlpack,
            torch.Tensor,
            torch._subclasses.meta_utils.MetaTensorDescriber,
        )
        return [{name: each for name, each in vars(module).items() if callable(each)} for module in modules]

    forward = debug(Encoder())
    debug(lambda x: x.sin())(batch())  # Dynamo patches some of its own.
    before, (hidden, logits) = functions(), forward(batch())
    hidden.sum().backward()
    assert is_lazy(logits) and functions() == before
