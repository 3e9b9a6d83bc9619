"""PyTorch's own DDP tests, from the installed wheel, with the hook and one bucket a parameter."""

from torch_suite import load_suite, run_test

from prerequisites import needs_packages
from ranks import run_ranks

# Those that reduce gradients without a hook of their own, and need no GPU. Those of DDP's own
# logging and profiling are left out: they expect its default buckets and its own collectives.
NAMES = """
    DistributedDataParallelCPU
    DistributedDataParallelCPU_grad_is_view
    DistributedDataParallel_with_amp_and_grad_is_view
    accumulate_gradients_no_sync
    accumulate_gradients_no_sync_grad_is_view
    ddp_broadcast_buffer
    ddp_broadcast_buffer_via_hook
    ddp_buffer_hook_allreduce
    ddp_buffer_hook_allreduce_return_future
    ddp_control_flow_different_across_ranks
    ddp_control_flow_same_across_ranks
    ddp_create_graph
    ddp_forward_backward_hook
    ddp_grad_div_uneven_inputs
    ddp_hook_parity_allreduce
    ddp_ignore_params_arg
    ddp_join_model_equivalence
    ddp_new_tensor_in_fwd
    ddp_new_tensor_in_fwd_static_graph
    ddp_remove_autograd_hooks
    ddp_returns_tensor_with_no_grad
    ddp_shared_grad_acc_unused_params
    ddp_sink_noclone
    ddp_static_graph_nested_types
    ddp_uneven_input_join_disable
    ddp_uneven_inputs
    detect_ddp_is_actually_static
    different_graph_across_ranks
    grads_same_across_ranks_with_no_sync
    invalid_static_graph
    output_unused_in_loss_dict_module
    output_unused_in_loss_tuple_module
    post_localSGD_optimizer_parity
    post_localSGD_optimizer_parity_grad_is_view
    post_localSGD_optimizer_parity_with_hierarchical_sgd
    post_localSGD_optimizer_parity_with_hierarchical_sgd_grad_is_view
    post_localSGD_optimizer_step_reload
    static_graph_api_cpu
    static_graph_multi_forward
    undefined_grad_parity_unused_parameters
""".split()  # noqa: SIM905
# These expect DDP's own errors, or reduce nothing.
WITHOUT_A_WHOLE_PASS = """
    ddp_multiple_nested_unused_params_err_ignore_params
    ddp_multiple_nested_unused_params_error
    ddp_python_error_logged
    ddp_uneven_input_exception
    ddp_unused_params_rebuild_buckets_exception
    ddp_zero_output_features
""".split()  # noqa: SIM905


def _all(folder):
    suite = load_suite(folder)
    return {name: run_test(suite, f"test_{name}") for name in NAMES + WITHOUT_A_WHOLE_PASS}


@needs_packages("expecttest")
def test_pytorchs_ddp_tests_pass_through_the_hook(tmp_path):
    """One set of processes runs them all, as importing the suite takes seconds."""
    for passes in run_ranks(2, _all, tmp_path, timeout=900):
        assert [name for name in NAMES if passes[name] == 0] == []
