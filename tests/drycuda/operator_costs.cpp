// Models the device time of each operator that launches a kernel: the bytes of its tensors at the memory bandwidth,
// or attention's FLOPs. runtime/cublas.cpp models matrix products, from cuBLAS's own arguments.
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <string_view>

extern "C" long drycuda_get_thread_launch_count();
extern "C" void drycuda_add_operator_time(double seconds);

namespace {

// In bytes per second.
constexpr double kContiguousBandwidth = 2.7e12;
constexpr double kStridedBandwidth = 1.6e12;
// In FLOPs per second.
constexpr double kFlashAttentionThroughput = 330e12;
constexpr double kEfficientAttentionThroughput = 150e12;

struct MemoryTraffic {
  double bytes = 0;
  bool is_contiguous = true;

  void add_value(const c10::IValue& value) {
    if (value.isTensorList()) {
      for (const auto& item : value.toListRef()) add_value(item);
    } else if (value.isTensor()) {
      add_tensor(value.toTensor());
    }
  }

  void add_tensor(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cuda() || tensor.key_set().has(c10::DispatchKey::Python)) return;
    if (tensor.layout() != at::kStrided || tensor.is_nested()) return;
    // Broadcast and overlapping elements are read once, and then from the cache.
    double tensor_bytes = tensor.element_size();
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) tensor_bytes *= tensor.stride(dim) ? tensor.size(dim) : 1;
    bytes += std::min<double>(tensor_bytes, tensor.storage().nbytes());
    is_contiguous &= tensor.is_contiguous();
  }
};

// Operators nest, and a launch is attributed to the innermost one.
thread_local long attributed_launch_count;

long count_unattributed_launches() { return drycuda_get_thread_launch_count() - attributed_launch_count; }

struct OperatorContext : at::ObserverContext {
  long earlier_launch_count = count_unattributed_launches();
  MemoryTraffic inputs;
  double first_input_bytes = 0;  // what an in-place operator writes
  double attention_seconds = 0;
};

bool contains_any(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [name](auto part) { return name.find(part) != name.npos; });
}

// For _flash_attention_* and _efficient_attention_*, whose query and key are (batch, length, heads, head size).
double compute_attention_seconds(std::string_view name, c10::ArrayRef<const c10::IValue> inputs) {
  bool is_backward = name.ends_with("backward");
  bool is_flash = contains_any(name, {"flash"});
  const auto& query = inputs[is_backward ? 1 : 0].toTensor();
  const auto& key = inputs[is_backward ? 2 : 1].toTensor();
  // The arguments `is_causal` and `custom_mask_type`.
  bool is_causal = is_flash ? inputs[is_backward ? 11 : 8].toBool() : inputs[is_backward ? 14 : 9].toInt();
  double flops = 4.0 * query.numel() * key.size(1) * (is_causal ? 0.5 : 1) * (is_backward ? 2.5 : 1);
  return flops / (is_flash ? kFlashAttentionThroughput : kEfficientAttentionThroughput);
}

double compute_memory_seconds(const at::RecordFunction& call, const OperatorContext& context) {
  std::string_view name = call.name();
  MemoryTraffic outputs;
  for (const auto& output : call.outputs()) outputs.add_value(output);
  double read_bytes = context.inputs.bytes;
  double written_bytes = call.outputs().empty() ? context.first_input_bytes : outputs.bytes;
  if (contains_any(name, {"::copy_", "::fill_", "::zero_", "::normal_", "::uniform_"})) {
    read_bytes -= context.first_input_bytes;  // overwritten without being read
  }
  if (contains_any(name, {"::index", "::gather", "::nll_loss", "::embedding"})) {
    read_bytes = std::min(read_bytes, written_bytes);  // only the selected elements are read
  }
  if (contains_any(name, {"::_fused_adam"})) written_bytes *= 3;  // the parameters and both moments
  bool ignores_strides = contains_any(name, {"mm", "attention", "::sum"});
  bool is_contiguous = context.inputs.is_contiguous && outputs.is_contiguous;
  return (read_bytes + written_bytes) / (is_contiguous || ignores_strides ? kContiguousBandwidth : kStridedBandwidth);
}

std::unique_ptr<at::ObserverContext> enter_operator(const at::RecordFunction& call) {
  auto context = std::make_unique<OperatorContext>();
  for (const auto& input : call.inputs()) {
    context->inputs.add_value(input);
    if (!context->first_input_bytes) context->first_input_bytes = context->inputs.bytes;
  }
  std::string_view name = call.name();
  if (name.starts_with("aten::_flash_attention_") || name.starts_with("aten::_efficient_attention_")) {
    context->attention_seconds = compute_attention_seconds(name, call.inputs());
  }
  return context;
}

void exit_operator(const at::RecordFunction& call, at::ObserverContext* observer_context) {
  const auto& context = *static_cast<OperatorContext*>(observer_context);
  long launch_count = count_unattributed_launches() - context.earlier_launch_count;
  if (!launch_count) return;
  attributed_launch_count += launch_count;
  drycuda_add_operator_time(std::max(compute_memory_seconds(call, context), context.attention_seconds));
}

const auto callback_handle = at::addGlobalCallback(at::RecordFunctionCallback(enter_operator, exit_operator)
                                                       .needsInputs(true)
                                                       .needsOutputs(true)
                                                       .scopes({at::RecordScope::FUNCTION}));

}  // namespace
