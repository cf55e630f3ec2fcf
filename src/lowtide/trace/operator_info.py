"""The properties of each operator that recording depends on, derived once from its schema and name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _torch
from ..sizes import KIB
from .tensors import flatten
from .threads import is_thread_independent


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Names are aten's, without an in-place operator's trailing underscore.
_NEVER_REPLAYED = _parse_names(
    "resize resize_as _resize_output put _assert_async linalg_lstsq "
    # `_cudnn_rnn` updates its dropout state without declaring that.
    "_cudnn_rnn _cudnn_init_dropout_state _cudnn_rnn_flatten_weight miopen_rnn "
    # Which index these return for a tie is unspecified, and their results are small.
    "topk kthvalue median nanmedian mode"
)
# These race between threads on any device; the next set, only on accelerators.
_RACY = _parse_names("index_put _index_put_impl _unsafe_index_put index_copy max_unpool2d max_unpool3d")
_RACY_ON_ACCELERATORS = _parse_names(
    "index_add index_reduce scatter scatter_add scatter_reduce bincount histc multinomial nll_loss2d_forward _ctc_loss "
    "_cudnn_ctc_loss miopen_ctc_loss _embedding_bag _embedding_bag_forward_only _unsafe_masked_index_put_accumulate"
)
# They do not race if no element is written twice, as when a mixture of experts restores its token order.
_DIMENSION_INDEXING, _SUBSCRIPT_INDEXING = (
    _parse_names("index_copy index_add index_reduce"),
    _parse_names("index_put _index_put_impl"),
)
_MIN_INDEX_CHECK_BYTES = 64 * KIB  # of the target. Checking the indices synchronizes with the device
# A forward can call backward kernels through `autograd.grad`. Most others than these use atomics on accelerators.
_REPEATABLE_BACKWARDS = _parse_names(
    "elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid logit mish sigmoid silu softplus "
    "softshrink tanh threshold _softmax _log_softmax native_dropout native_layer_norm _fused_rms_norm mse_loss "
    "select slice diagonal"
)
_COPIES = _parse_names("_to_copy copy _foreach_copy")
_GROUPED_PRODUCTS = _parse_names("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
_CONVOLUTIONS = _parse_names("convolution _convolution")
_CUBLAS_PRODUCTS = _parse_names("mm addmm bmm baddbmm")
_ATTENTIONS = _parse_names(
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable _flash_attention_forward _efficient_attention_forward "
    "_cudnn_attention_forward"
)
_PADDED = {
    **dict.fromkeys(_ATTENTIONS, range(1, 9)),  # the log-sum-exp, sequence offsets, Philox state and debug mask
    **dict.fromkeys(("cudnn_batch_norm", "_batch_norm_with_update", "_batch_norm_with_update_functional"), (3,)),
    **dict.fromkeys(("_batch_norm_no_update", "_embedding_bag", "_embedding_bag_forward_only"), (1, 2, 3)),
    **dict.fromkeys(("_ctc_loss", "log_sigmoid_forward", "nll_loss_forward", "nll_loss2d_forward"), (1,)),
    "mkldnn_rnn_layer": (3,),
    "_lstm_mps": (3, 4, 5),
}
_EMPTY_FACTORIES = _parse_names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_FILLS = _parse_names("copy fill zero bernoulli normal uniform random exponential cauchy geometric log_normal")
_VIEWS = _parse_names("set _unsafe_view unsafe_split unsafe_split_with_sizes record_stream is_pinned")
_TUNED = ("mm", "conv", "attention", "linear", "rnn", "norm", "mv", "dot", "dist", "linalg", "affine_grid")
# Writes that the schema leaves out.
_STATISTICS = _parse_names(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats "
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts"
)


type Arguments = Mapping[str, Any]  # by their names in the schema. Those left at their defaults may be absent
type Predicate = Callable[[OperatorInfo, Arguments], bool]


@dataclass(frozen=True, slots=True)
class OperatorInfo:
    func: _torch.Operator  # referenced, since its id is the key in OPERATOR_INFOS
    name: str
    view: bool = False  # accesses no data, so it is not recorded
    foreign: bool = False  # not an aten operator, so it is not known to be repeatable
    has_hidden_writes: bool = False  # may write any argument, now or later
    replayable: bool = False
    racy: frozenset[bool] = frozenset()  # the values of "on the CPU" for which it may not be repeatable
    is_repeatable: Predicate | None = None  # decides that for one call
    padded: frozenset[int] = frozenset()  # indices of the returned tensors that may have uninitialized bytes
    parameter_names: Sequence[str] = ()
    writes: Sequence[tuple[int, str]] = ()
    training: int | None = None  # the index of a flag without which `writes` do not happen
    returns_new: bool = True
    empty: bool = False
    fills: bool = False  # sets every element of what it writes, and reads none
    random: bool = False
    tuned: bool = False  # chooses its kernel by global flags
    cuda_flags: _torch.FlagSelection = _torch.ALL_FLAGS  # those that its CUDA kernel reads
    convolution: bool = False
    own_workspace: bool = False  # its first argument has an attribute `workspace`
    dynamic: bool = False  # the size of its result may depend on the data

    def get_written_tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if self.training is not None and not args[self.training]:
            return []
        found = [args[index] if index < len(args) else kwargs.get(name) for index, name in self.writes]
        flat = [item for arg in found for item in (arg if isinstance(arg, (list, tuple)) else (arg,))]
        return [item for item in flat if isinstance(item, torch.Tensor)]

    def fills_target(self, args: Sequence[Any]) -> bool:
        """Whether this call sets every element of what it writes, and reads none."""
        if self.name == "index_copy" and not self.fills:  # `is_repeatable` checks for unique indices
            return bool(args[0].dim() and args[2].numel() == args[0].size(args[1]))
        return self.fills

    def is_call_repeatable(self, args: Sequence[Any], on_cpu: bool, kwargs: Arguments) -> bool:
        """For a racy operator, whether this call is repeatable nevertheless."""
        if on_cpu not in self.racy:
            return True
        arguments = dict(zip(self.parameter_names, args), **kwargs)
        return self.is_repeatable is not None and self.is_repeatable(self, arguments)

    def read_flags(self, baseline: _torch.KernelFlags, on_cuda: bool) -> _torch.KernelFlags:
        """The flags for replay: `baseline` itself, unless one that this operator reads has changed."""
        return _torch.refresh_kernel_flags(baseline, self.cuda_flags if on_cuda else _torch.ALL_FLAGS)


def _is_determinism_enforced(*_: object) -> bool:
    """With `warn_only=True`, an operator that has no deterministic kernel runs its usual one."""
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def _is_indexing_repeatable(op_info: OperatorInfo, arguments: Arguments) -> bool:
    if op_info.name == "index_copy" and op_info.fills_target([*arguments.values()]):
        return _has_unique_indices(arguments["self"], [arguments["index"]])
    if _is_determinism_enforced():
        return True
    indices = arguments["indices"] if op_info.name in _SUBSCRIPT_INDEXING else [arguments["index"]]
    return _has_unique_indices(arguments["self"], [index for index in indices if index is not None])


def _is_scan_repeatable(op_info: OperatorInfo, arguments: Arguments) -> bool:
    """CUB scans a single row with decoupled look-back, whose order of operations depends on timing."""
    tensor = arguments["self"]
    dtype = arguments.get("dtype") or arguments.get("out", tensor).dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        return True
    if op_info.name == "cumsum":  # the only scan with a deterministic kernel
        return _is_determinism_enforced()
    return bool(tensor.dim() and tensor.numel() != tensor.size(arguments["dim"]))


def _is_sort_stable(op_info: OperatorInfo, arguments: Arguments) -> bool:
    return bool(arguments.get("stable"))


def _is_copy_synchronous(op_info: OperatorInfo, arguments: Arguments) -> bool:
    """For a copy to the host. Replay would omit the synchronization by which the model waits for a non-blocking one."""
    sources = flatten(arguments.get("src", arguments["self"])) if arguments.get("non_blocking") else ()
    return all(tensor.is_cpu for tensor in sources)


def _is_output_initialized(op_info: OperatorInfo, arguments: Arguments) -> bool:
    """A grouped product does not write the rows or columns after its last offset. This waits for the device."""
    left, right = list(arguments.values())[:2]
    if (offsets := arguments.get("offs")) is None or left.dim() == right.dim():
        return True
    with _torch.disable_modes():
        return bool(offsets.numel() and int(offsets[-1]) == (left.size(0) if left.dim() == 2 else right.size(1)))


def _is_convolution_repeatable(op_info: OperatorInfo, arguments: Arguments) -> bool:
    cudnn = torch.backends.cudnn
    if cudnn.benchmark or "out" in arguments:  # backward's thread would benchmark again
        return False
    if arguments["transposed"] and not (cudnn.deterministic or _is_determinism_enforced()):
        return False  # cuDNN's may use atomics
    return not (arguments["input"].is_cuda and cudnn.enabled) or is_thread_independent(
        op_info.func, [*arguments.values()]
    )


def _has_unique_indices(target: torch.Tensor, indices: Sequence[torch.Tensor]) -> bool:
    """Whether `indices` are known to select no element of `target` twice."""
    if len(indices) != 1 or 0 in target.stride():
        return False
    if (index := indices[0]).dtype is torch.bool:
        return True
    if target.nbytes < max(_MIN_INDEX_CHECK_BYTES, 16 * index.nbytes):  # sorting takes memory too
        return False
    with _torch.disable_modes():
        ordered = index.flatten().sort().values
        return bool((ordered[1:] > ordered[:-1]).all() & (ordered[:1] >= 0).all())


OPERATOR_INFOS: dict[int, OperatorInfo] = {}


def get_operator_info(func: _torch.Operator) -> OperatorInfo:
    op_info = OPERATOR_INFOS[id(func)] = _derive_operator_info(func)
    return op_info


def _derive_operator_info(func: _torch.Operator) -> OperatorInfo:
    if (schema := _torch.get_schema(func)) is None:
        return OperatorInfo(func, func.name(), foreign=True, has_hidden_writes=True)
    namespace, _, full_name = schema.name.partition("::")
    name, tags = full_name.removesuffix("_"), func.tags
    arguments = list(enumerate(schema.arguments))
    writes = [(i, arg.name) for i, arg in arguments if arg.alias_info and arg.alias_info.is_write]
    results = [result for result in schema.returns if "Tensor" in str(result.type)]
    returns_new = any(result.alias_info is None for result in results)
    if namespace in ("prim", "profiler"):
        return OperatorInfo(func, name, view=True)
    if namespace != "aten":
        undeclared = not writes and (full_name != name or not results)
        return OperatorInfo(
            func, name, foreign=True, has_hidden_writes=namespace == "c10d" or undeclared, writes=writes
        )

    aliases = bool(results) and not returns_new and not writes
    if name in _VIEWS or aliases or (torch.Tag.inplace_view in tags and name not in _NEVER_REPLAYED):
        return OperatorInfo(func, name, view=True)
    training = None
    if name in _STATISTICS:
        writes = [(i, arg.name) for i, arg in arguments if arg.name.startswith("running_")]
        training = next((i for i, arg in arguments if arg.name == "training"), None)
    elif name == "rrelu_with_noise":
        writes = sorted({*writes, (1, "noise")})
    racy, is_repeatable = _classify_races(name)
    flagless = name in _ATTENTIONS or name in ("native_layer_norm", "native_group_norm", "linalg_vector_norm")
    return OperatorInfo(
        func,
        name,
        replayable=bool(results or writes) and name not in _NEVER_REPLAYED,
        racy=frozenset(racy),
        is_repeatable=is_repeatable,
        padded=frozenset(_PADDED.get(name, ())),
        parameter_names=[arg.name for arg in schema.arguments],
        writes=writes,
        training=training,
        returns_new=returns_new,
        empty=name in _EMPTY_FACTORIES and not writes,
        fills=name in _FILLS or (bool(writes) and all(schema.arguments[i].is_out for i, _ in writes)),
        random=torch.Tag.nondeterministic_seeded in tags,
        tuned=any(word in name for word in _TUNED) or (bool(racy) and name not in _COPIES),
        cuda_flags=(
            _torch.CUBLAS_FLAGS if name in _CUBLAS_PRODUCTS else _torch.DTYPE_FLAGS if flagless else _torch.ALL_FLAGS
        ),
        convolution=name in _CONVOLUTIONS,
        dynamic=torch.Tag.dynamic_output_shape in tags,
    )


def _classify_races(name: str) -> tuple[Sequence[bool], Predicate | None]:
    """`OperatorInfo.racy` and `OperatorInfo.is_repeatable` for an aten operator."""
    on_cpu, on_accelerators, anywhere = (True,), (False,), (True, False)
    if name in _RACY or name in _RACY_ON_ACCELERATORS:
        predicate = (
            _is_indexing_repeatable if name in _DIMENSION_INDEXING | _SUBSCRIPT_INDEXING else _is_determinism_enforced
        )
        return anywhere if name in _RACY else on_accelerators, predicate
    if name in ("cumsum", "cumprod", "logcumsumexp", "_logcumsumexp"):
        return on_accelerators, _is_scan_repeatable
    if name == "sort":
        return anywhere, _is_sort_stable
    if name in _COPIES:
        return on_cpu, _is_copy_synchronous
    if name in _GROUPED_PRODUCTS:
        return anywhere, _is_output_initialized
    if name in _CONVOLUTIONS:
        return on_accelerators, _is_convolution_repeatable
    forward_name, backward, _ = name.partition("_backward")
    return on_accelerators if backward and forward_name not in _REPEATABLE_BACKWARDS else (), None


def estimate_workspace(op_info: OperatorInfo, args: Sequence[Any], result: torch.Tensor) -> int:
    """The temporary bytes that a kernel allocates and frees internally."""
    if op_info.convolution:  # oneDNN and cuDNN copy their operands into a layout of their own
        return int(args[1].nbytes + max(args[0].nbytes, result.nbytes))
    return int(args[0].workspace) if op_info.own_workspace else 0
