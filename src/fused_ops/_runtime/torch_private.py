"""The private PyTorch names that the package leans on. Check them after an upgrade.

A name that is missing never breaks the import. If it only saves time, a public way takes its place.
If it guards a result, the operators run their references, and `patch` fuses nothing.
"""

import contextlib
import functools
import inspect
import pkgutil
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import or_
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

MISSING_GUARDS: list[str] = []
"""The names that this torch lacks, among those that tell whether fusing is safe."""


def _find(name: str, otherwise: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return otherwise


def _guard(name: str, otherwise: Any = lambda *_: False) -> Any:
    if (found := _find(name, None)) is None:
        MISSING_GUARDS.append(name.replace(":", "."))
    return otherwise if found is None else found


def _any_requires_grad(*args: Any) -> bool:
    return any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)


def _is_any_autocast_enabled() -> bool:
    return any(torch.is_autocast_enabled(device) for device in AUTOCAST_KEYS)


if TYPE_CHECKING:
    Overload = torch._ops.OpOverload
else:
    Overload = _find("torch._ops:OpOverload", Any)
FunctionalTensorMode = _find("torch._subclasses.functional_tensor:FunctionalTensorMode", None)
# The last two take the place of the first two while a graph is traced.
PLAIN_TENSORS = (
    torch.nn.Parameter,
    torch.Tensor,
    _find("torch._subclasses.fake_tensor:FakeTensor", torch.Tensor),
    _find("torch._subclasses.functional_tensor:FunctionalTensor", torch.Tensor),
)

any_requires_grad: Callable[..., bool] = _find("torch._C:_any_requires_grad", _any_requires_grad)
is_any_autocast_enabled: Callable[[], bool] = _find(
    "torch._C:_is_any_autocast_enabled", _is_any_autocast_enabled
)
tracing_state: Callable[[], Any] = _guard("torch._C:_get_tracing_state")  # Of torch.jit.trace.
_is_profiler_enabled = _find("torch._C:_autograd._profiler_enabled", lambda: True)
_is_excluded = _find("torch._C:_dispatch_tls_is_dispatch_key_excluded", lambda _: True)
_FunctionBase = _find("torch._C:_FunctionBase", None)
_ExcludeKeys = _find("torch._C:_ExcludeDispatchKeyGuard", None)
_TensorGuards = _find("torch._C:_dynamo.guards.TensorGuards", None)
attention_priorities = _find("torch._C:_get_sdp_priority_order", tuple)
_AUTOGRAD = torch.DispatchKey.AutogradFunctionality
_is_inference_mode_enabled = torch.is_inference_mode_enabled

below_autograd = _guard("torch._C:_AutoDispatchBelowAutograd", contextlib.nullcontext)
is_batched = _guard("torch._C:_functorch.is_legacy_batchedtensor")  # From `is_grads_batched=True`.
saved_tensor_hooks = functools.partial(
    _guard("torch._C:_autograd._top_saved_tensors_default_hooks"), False
)
has_function_modes = _guard("torch._C:_is_torch_function_mode_enabled")
count_dispatch_modes = _guard("torch._C:_len_torch_dispatch_stack")
_count_function_modes = _guard("torch._C:_len_torch_function_stack")
_function_mode_at = _guard("torch._C:_get_function_stack_at")
_dispatch_modes = _guard("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
_without_dispatch_modes = _guard(
    "torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext
)
_without_function_modes = _guard("torch._C:DisableTorchFunction", contextlib.nullcontext)
TorchDispatchMode = _guard("torch.utils._python_dispatch:TorchDispatchMode", object)
flatten_tree = _guard("torch.utils._pytree:tree_flatten")
unflatten_tree = _guard("torch.utils._pytree:tree_unflatten")
_guard("torch:_unpack_dual")
_guard("torch.autograd.forward_ad:_current_level")
_guard("torch.utils.checkpoint:_CheckpointFrame")
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
for _name in _HOOKS:
    _guard(f"torch.nn.modules.module:_global{_name}")
# Module.__getattr__ takes microseconds, which a patched block would pay some thirty times a call.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
MISSING_GUARDS += (
    f"torch.nn.Module.{name}"
    for name in (*_HOOKS, CHILDREN, PARAMETERS, BUFFERS)
    if name not in vars(torch.nn.Module())
)
_in_func_transform = _guard("torch._C:_are_functorch_transforms_active")
# Every operator runs its reference under a transform, which is also right when in doubt.
in_func_transform: Callable[[], bool] = (lambda: True) if MISSING_GUARDS else _in_func_transform

_traced_a_tangent = False


def has_tangent(args: tuple[Any, ...]) -> bool:
    """Whether forward-mode autograd tracks any argument."""
    global _traced_a_tangent
    # Looking costs microseconds, so look only inside a dual level. torch.compile opens levels
    # without recording them, but it first traces with tensor subclasses: once that has shown us a
    # tangent, always look.
    subclass = type(args[0]) is not torch.Tensor
    if not (subclass or _traced_a_tangent or forward_ad._current_level >= 0):
        return False
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.layout == torch.strided]
    found = any(torch._unpack_dual(tensor, 0)[1] is not None for tensor in tensors)
    if found and subclass:
        _traced_a_tangent = True
    return found


def in_dual_level() -> bool:
    return bool(forward_ad._current_level >= 0)


def is_ordinary_call() -> bool:
    """Whether autograd is in play, and no mode, transform, tangent or tracer."""
    return not (
        _is_inference_mode_enabled()
        or has_function_modes()
        or count_dispatch_modes()
        or in_func_transform()
        or tracing_state()
        or _traced_a_tangent
        or forward_ad._current_level >= 0
    )


def likeness_test(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A quick test that others have these tensors' classes, dtypes, devices, shapes and strides.

    It also compares layouts and `requires_grad`. It holds no tensor, and may say no when in doubt.
    """
    if not _TensorGuards or count_dispatch_modes():  # A mode's tensors may have symbolic sizes.
        return lambda *_: False
    guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


def has_foreign_dispatch_modes() -> bool:
    """Our own mode, which watches a capture, changes nothing."""
    modes = dispatch_modes() if count_dispatch_modes() else ()
    return not all(hasattr(mode, "only_watches") for mode in modes)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def versions_of(tensors: Iterable[Any]) -> list[int]:
    """Each tensor's version, which counts the writes to it.

    A tensor from `inference_mode` has none.
    """
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def written_arguments(op: Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if not op._schema.is_mutable:
        return []
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    written = (a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
    return [given.get(name) for name in written]


def abandon_pool(device: int, pool: Any) -> None:
    """After a broken capture, the allocator would go on taking it for one that is under way."""
    with contextlib.suppress(AttributeError, RuntimeError):  # Later releases do this themselves.
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)


def has_readable_values(tensor: torch.Tensor) -> bool:
    """Whether shapes may follow its values: no graph is being made, and vmap has not batched it."""
    if torch.compiler.is_compiling():
        return False
    functorch = torch._C._functorch
    while functorch.is_gradtrackingtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return not (
        type(tensor) is not torch.Tensor
        or tensor.is_meta
        or functorch.is_functorch_wrapped_tensor(tensor)
        or tracing_state()
        or any(mode.is_infra_mode() for mode in dispatch_modes())
    )


def records_unobserved() -> bool:
    """Whether the dispatcher would reach the Autograd key, with no profiler to see it pass."""
    return not (_is_profiler_enabled() or _is_excluded(_AUTOGRAD))


def overload(full_name: str) -> Overload:
    name, _, suffix = full_name.partition(".")
    found: Overload = getattr(getattr(torch.ops.fused_ops, name), suffix or "default")
    return found


def operator(full_name: str) -> Callable[..., Any]:
    """One of our operators, without its Python wrapper."""
    call: Callable[..., Any] = getattr(overload(full_name), "_op", overload(full_name))
    return call


def customise_calls(
    op: Any,
    on_error: Callable[[RuntimeError], Any],
    choose: Callable[..., Overload | None] | None = None,
) -> None:
    """Lets `choose(args, kwargs)` redirect each call of a packet or an overload to another
    overload.
    """

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return ((choose and choose(args, kwargs)) or self._op)(*args, **kwargs)
        except RuntimeError as error:
            on_error(error)

    op.__class__ = type(type(op).__name__, (type(op),), {"__call__": call})


def fast_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply` without its Python wrapper, which serves torch.func."""
    apply: Callable[..., Any] = (
        vars(_FunctionBase)["apply"].__get__(None, function) if _FunctionBase else function.apply
    )
    return apply


def with_zeros(ctx: Any, grads: Sequence[torch.Tensor | None], count: int) -> list[torch.Tensor]:
    """A Function's first `count` gradients, with zeros for the missing ones. One must be there."""
    device = next(grad.device for grad in grads if grad is not None)
    return [
        torch.zeros(output.shape, dtype=output.dtype, device=device) if grad is None else grad
        for grad, output in zip(grads[:count], ctx._input_metadata, strict=False)
    ]


class Schema:
    def __init__(self, op: Overload) -> None:
        arguments = op._schema.arguments
        self.names: tuple[str, ...] = tuple(argument.name for argument in arguments)
        self.tensors = tuple(a.name for a in arguments if a.type.isSubtypeOf(_OPTIONAL_TENSOR))
        self.types = {argument.name: str(argument.real_type) for argument in arguments}
        """Each parameter's type, such as "Optional[float]"."""
        self.floats = tuple((at, n) for at, n in enumerate(self.names) if "float" in self.types[n])
        """The positions and names of the parameters that take a float."""
        self.defaults = tuple(argument.default_value for argument in arguments)
        """Each parameter's default, or None where it has none."""
        self.results = len(op._schema.returns)


_OPTIONAL_TENSOR = torch._C.OptionalType.ofTensor()

TRACER_KEY = _find("torch._C:_dispatch_key_parse", lambda _: None)("Tracer")
AUTOCAST_KEYS = {
    "cpu": "AutocastCPU",
    "cuda": "AutocastCUDA",
    "xpu": "AutocastXPU",
    "mps": "AutocastMPS",
}
_AUTOCAST = functools.reduce(
    or_,
    (torch.DispatchKeySet(getattr(torch.DispatchKey, key)) for key in AUTOCAST_KEYS.values()),
)


def without_autocast() -> Any:
    """A context like `torch.autocast(enabled=False)` for every device, and far cheaper."""
    return _ExcludeKeys(_AUTOCAST) if _ExcludeKeys else _publicly_without_autocast()


@contextlib.contextmanager
def _publicly_without_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, AUTOCAST_KEYS):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def function_modes() -> list[Any]:
    return [_function_mode_at(i) for i in range(_count_function_modes())]


def dispatch_modes() -> list[Any]:
    return list(_dispatch_modes())


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Real tensors and plain autograd, whatever the caller has switched on."""
    with _without_function_modes(), _without_dispatch_modes(), torch.inference_mode(False):
        yield


def checkpoint_of(hooks: Any) -> tuple[Any, Any] | None:
    """The non-reentrant checkpoint that has these hooks, and its recomputation or None."""
    if getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    enclosed = inspect.unwrap(hooks[0]).__closure__ or ()
    for value in (cell.cell_contents for cell in enclosed):
        frame = value() if isinstance(value, weakref.ref) else value
        if type(frame).__name__ == "_CheckpointFrame":
            return frame, None if frame is value else hooks[0]
    return None


def is_recomputation_selective() -> bool:
    """Whether a checkpoint's policy or a compiler's memory budget picks the results to keep."""
    if not count_dispatch_modes():
        return False
    modes = dispatch_modes()
    if any(cls.__module__ == "torch.utils.checkpoint" for m in modes for cls in type(m).__mro__):
        return True
    config = sys.modules.get("torch._functorch.config")
    if config is None or not any(mode.is_infra_mode() for mode in modes):
        return False
    annotations = torch.fx.traceback.get_current_meta().get("custom", {})
    budget = annotations.get("_region_activation_memory_budget", config.activation_memory_budget)
    return bool(budget < 1)


def is_exporting() -> bool:
    """In torch 2.11, the public function is also true under torch.compile."""
    return bool(getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting()))


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


@contextlib.contextmanager
def without_jit_trace() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if state := tracing_state():
            set_state = torch._C._set_tracing_state  # type: ignore[attr-defined]
            set_state(None)
            stack.callback(set_state, state)
        yield


@contextlib.contextmanager
def as_source_of_nodes(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """For the nodes that a graph gets while it is traced again."""
    meta = torch.fx.traceback.get_current_meta()
    before = dict(meta)
    meta["source_fn_stack"] = [*before.get("source_fn_stack", ()), (name, function)]
    try:
        yield
    finally:
        meta.clear()
        meta.update(before)


def tag_as_pt2_compliant(op: Overload) -> None:
    """The stable C interface takes no tags before torch 2.12. torch.compile reads this list."""
    op._tags = [*op.tags, torch.Tag.pt2_compliant_tag]


def constant_in_graphs(function: Callable[..., bool]) -> Callable[..., bool]:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def uncompiled(function: Any) -> Any:
    """What was given to `torch.compile`. Anything else is returned as it is."""
    return getattr(function, "_orig_mod", getattr(function, "_torchdynamo_orig_callable", function))


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def runs_only_forward(module: torch.nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else, global hooks aside."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def parameter(module: torch.nn.Module, name: str) -> Any:
    """`getattr`, which would look through the module's classes first, and take twice as long."""
    is_listed = name in module._parameters and name not in module.__dict__
    return module._parameters[name] if is_listed else getattr(module, name)


def hooks_of(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [hook for name in _HOOKS for hook in vars(module)[name].values()]


def call_with_forward(module: torch.nn.Module, forward: Callable[..., Any], *args: Any) -> Any:
    """Runs its forward hooks around another function. The module itself stays as it is."""
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            args, _ = hook(module, args, {}) or (args, None)
        elif (changed := hook(module, args)) is not None:
            args = changed if type(changed) is tuple else (changed,)
    result = forward(*args)
    for key, hook in module._forward_hooks.items():
        no_kwargs: list[Any] = [{}] if key in module._forward_hooks_with_kwargs else []
        changed = hook(module, args, *no_kwargs, result)
        result = result if changed is None else changed
    return result
