"""The private PyTorch names that the losses depend on. Run this file first after a torch upgrade."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from covlib.losses._autograd.checkpointing import get_checkpoint_phase
from covlib.losses._autograd.gradient_norms import AutogradGraph


def make_leaf():
    return torch.ones(3, requires_grad=True)


def compile_function(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def test_graph_task_id_differs_between_backward_passes():
    leaf, task_ids = make_leaf(), []
    leaf.register_hook(lambda _: task_ids.append(torch._C._current_graph_task_id()))
    leaf.register_hook(lambda _: task_ids.append(torch._C._current_graph_task_id()))
    for _ in range(2):
        leaf.sum().backward()
    assert task_ids[0] == task_ids[1] != task_ids[2] == task_ids[3]
    assert min(task_ids) >= 0


@pytest.mark.slow
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_call_stack_shows_checkpoint_phase(use_reentrant):
    phases = []

    def record_phase(tensor):
        phases.append(get_checkpoint_phase())
        return tensor.sin()

    record_phase(make_leaf())
    output = checkpoint(record_phase, make_leaf(), use_reentrant=use_reentrant).sum()
    assert AutogradGraph(output).has_reentrant_checkpoint() == use_reentrant
    output.backward()
    assert phases == [None, "forward", "recompute"]


@pytest.mark.slow
def test_checkpoint_phase_is_a_constant_to_dynamo():
    def scale_by_phase(tensor):
        return tensor * (2 if get_checkpoint_phase() else 1)

    def run_checkpoint(tensor):
        return checkpoint(scale_by_phase, tensor, use_reentrant=False)

    assert compile_function(scale_by_phase, fullgraph=True)(make_leaf())[0] == 1
    assert compile_function(run_checkpoint, fullgraph=True)(make_leaf())[0] == 2


def test_accumulator_node_exposes_its_leaf():
    leaf = make_leaf()
    (actual,) = AutogradGraph(leaf.sin().sum()).get_leaves()
    assert actual is leaf


def test_hook_handle_exposes_all_hooks_of_its_owner():
    leaf = make_leaf()
    node = leaf.sin().grad_fn
    for register in leaf.register_hook, node.register_prehook, node.register_hook:
        first, second = register(print), register(print)
        assert list(second.hooks_dict_ref()) == [first.id, second.id]


class Square(torch.autograd.Function):
    """Stores a tensor as an attribute of `ctx`, which torch.compile saves without a version check."""

    @staticmethod
    def forward(ctx, tensor):
        ctx.tensor = tensor
        return tensor * tensor

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.tensor * gradient


@pytest.mark.slow
def test_compiled_node_exposes_its_saved_tensors():
    def compute_output(vector, matrix):
        return Square.apply(vector) @ matrix

    output = compile_function(compute_output)(make_leaf(), torch.eye(3))
    node = output.grad_fn
    assert node.name() == "CompiledFunctionBackward"
    assert {saved.data.dtype for saved in node._raw_saved_tensors} == {torch.float32}
    assert {saved.dtype for saved in node._tensors_no_vc_check} == {torch.float32}
    with torch._functorch.config.patch(donated_buffer=False):
        assert not torch._functorch.config.donated_buffer
    assert torch._functorch.config.donated_buffer


# Forward mode loads its decompositions with torch.jit.script.
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_can_be_enabled_in_a_context():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(()), torch.ones(()))
        with forward_ad._set_fwd_grad_enabled(False):
            without_tangent = 2 * dual
            with forward_ad._set_fwd_grad_enabled(True):
                with_tangent = 2 * dual
        assert forward_ad.unpack_dual(without_tangent).tangent is None
        assert forward_ad.unpack_dual(with_tangent).tangent == 2


def test_parent_module_calls_the_methods_that_moments_overrides():
    calls = []

    class Child(nn.Module):
        def _apply(self, fn, recurse=True):
            calls.append("apply")

        def _load_from_state_dict(self, state_dict, prefix, *args):
            calls.append(prefix)

    nn.ModuleDict({"child": Child()}).half().load_state_dict({})
    assert calls == ["apply", "child."]
