"""Replaces torch's CUDA kernels with its CPU kernels, under CUDA's rules for devices and synchronization."""

import warnings
from functools import partial

import torch

from tests.support.emulated_gpu.launches import launch_on_host, list_tensors

# These only allocate memory or describe it, or else copy it through the runtime.
NATIVE_OPERATIONS = {
    "empty",
    "empty_strided",
    "resize_",
    "set_",
    "is_set_to",
    "record_stream",
    "_local_scalar_dense",
    "_fused_sdp_choice",
}
INDEXING_OPERATIONS = {"index", "_index_put_impl_"}
SYNCHRONIZING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
MATRIX_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "mv", "addmv", "dot"}

_library = torch.library.Library("aten", "IMPL")


def _accepts_host_tensor(operation, parameter_name, tensor):
    name = operation.overloadpacket.__name__
    if name in INDEXING_OPERATIONS and parameter_name == "indices":
        return True
    is_elementwise = torch.Tag.pointwise in operation.tags or name.startswith(("_foreach", "fill", "masked_fill"))
    return tensor.ndim == 0 and (is_elementwise or name in INDEXING_OPERATIONS or parameter_name == "lr")


def _is_synchronizing(operation, values):
    if operation.overloadpacket.__name__ in INDEXING_OPERATIONS:
        return any(index.is_cpu or index.dtype == torch.bool for index in list_tensors(values["indices"]))
    if "output_size" in values:
        return values["output_size"] is None
    return not SYNCHRONIZING_TAGS.isdisjoint(operation.tags) or "linalg_eigh" in operation.name()


def _check_arguments(operation, values):
    for name, value in values.items():
        for tensor in list_tensors(value):
            if tensor.is_cpu and not _accepts_host_tensor(operation, name, tensor):
                raise RuntimeError(f"{operation} needs all tensors on one device, but {name} is on the CPU")
    if operation.overloadpacket.__name__ in MATRIX_PRODUCTS and not values["self"].is_floating_point():
        raise NotImplementedError(f"{operation} is not implemented for {values['self'].dtype} on CUDA")


def _create_host_generator(generator):
    """Returns a CPU generator whose seed depends on the state of the CUDA `generator`, which it advances."""
    generator = generator or torch.cuda.default_generators[0]
    if generator.device.type != "cuda":
        raise RuntimeError("a random tensor on CUDA needs a CUDA generator")
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator().manual_seed(hash((generator.initial_seed(), offset)))


def _call_on_host(operation, values):
    # torch passes a Python kernel a number in place of a tensor that wraps one, which may need another overload.
    has_number = isinstance(values.get("other"), (int, float))
    return (operation.overloadpacket if has_number else operation)(**values)


def _run_operation(operation, *arguments, **keywords):
    parameters = operation._schema.arguments
    values = dict(zip((parameter.name for parameter in parameters), arguments, strict=False)) | keywords
    _check_arguments(operation, values)
    if _is_synchronizing(operation, values):
        torch.cuda.current_stream().synchronize()
    if any(parameter.name == "generator" for parameter in parameters):
        values["generator"] = _create_host_generator(values.get("generator"))
    modified = [parameter for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    output_names = [output.name for output in modified if output.is_out and torch.is_tensor(values[output.name])]
    if any(values[name].numel() == 0 for name in output_names):
        _resize_outputs(operation, values, output_names)
    modified_tensors = list_tensors([values[parameter.name] for parameter in modified])
    return launch_on_host(operation.name(), partial(_call_on_host, operation), values, modified_tensors)


def _resize_outputs(operation, values, output_names):
    """An alias can't be resized, so a first call finds the shapes of the `out` arguments."""

    def compute_shapes(host_values):
        outputs = {name: torch.empty(0, dtype=host_values[name].dtype) for name in output_names}
        _call_on_host(operation, host_values | outputs)
        return {name: list(output.shape) for name, output in outputs.items()}

    for name, shape in launch_on_host(operation.name(), compute_shapes, values).items():
        values[name].resize_(shape)


def _copy_tensor(native_copy, dispatch_keys, target, source, non_blocking=False):
    """Only a dense copy between the host and the device needs no kernel. It goes through the mock runtime."""
    if target.is_cuda and source.is_cuda:
        launch_on_host("copy_", lambda pair: pair[0].copy_(pair[1]), (target, source), [target])
        return target
    is_dense = target.is_contiguous() and source.is_contiguous()
    if is_dense and target.dtype == source.dtype and target.shape == source.shape:
        return native_copy.call_boxed(dispatch_keys, target, source, non_blocking)
    staged_source = torch.empty_like(target, device=source.device, memory_format=torch.contiguous_format).copy_(source)
    if target.is_contiguous():
        return target.copy_(staged_source, non_blocking)
    return target.copy_(staged_source.to(target.device))


def install_torch_kernels():
    native_copy = torch.library.get_kernel("aten::copy_", "CUDA")
    with warnings.catch_warnings(action="ignore"):  # torch warns about replacing a kernel.
        _library.impl("copy_", partial(_copy_tensor, native_copy), "CUDA", with_keyset=True, allow_override=True)
        for qualified_name in torch._C._dispatch_get_all_op_names():
            namespace, _, full_name = qualified_name.partition("::")
            name, _, overload_name = full_name.partition(".")
            if namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, "CUDA"):
                operation = getattr(getattr(torch.ops.aten, name), overload_name or "default")
                if name not in (*NATIVE_OPERATIONS, "copy_") and not operation.is_view:
                    _library.impl(operation, partial(_run_operation, operation), "CUDA", allow_override=True)
    # Attention and convolution then use only kernels that the CPU has too.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
