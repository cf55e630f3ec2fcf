// Every other operator runs the CPU's kernel on aliases of the device's memory.
// at::native::cpu_fallback will not do: it copies, and so loses batch norm's running statistics.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "kernels.h"

namespace sim {

using c10::IValue;
using Stack = std::vector<IValue>;

struct Operand {
  Tensor tensor;
  bool written;
};

struct Alias {
  Tensor on_cpu;
  Tensor on_device;
};

// Random CPU kernels draw from the CPU's default generator, so it stands in for another for a while.
class BorrowedCpuGenerator {
 public:
  explicit BorrowedCpuGenerator(at::Generator generator) : generator_(std::move(generator)) { swap_states(); }
  BorrowedCpuGenerator(const BorrowedCpuGenerator&) = delete;
  ~BorrowedCpuGenerator() { swap_states(); }

 private:
  void swap_states() {
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    Tensor cpu_state = cpu.get_state();
    cpu.set_state(generator_.get_state());
    generator_.set_state(cpu_state);
  }

  at::Generator generator_;
};

inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& convert) {
  if (value.isTensor() && value.toTensor().defined()) {
    return convert(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) {
    list.set(i, map_tensors(list.get(i), convert));
  }
  return list;
}

inline std::vector<Operand> operands_of(const c10::FunctionSchema& schema, const Stack& stack) {
  std::vector<Operand> operands;
  size_t position = stack.size() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    const IValue& value = stack[position++];
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    for (const IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef<IValue>(&value, 1)) {
      if (item.isTensor() && item.toTensor().defined()) {
        operands.push_back({item.toTensor(), written});
      }
    }
  }
  return operands;
}

inline std::optional<Device> first_device(const std::vector<Operand>& operands) {
  for (const Operand& operand : operands) {
    if (!operand.tensor.is_cpu()) {
      return operand.tensor.device();
    }
  }
  return std::nullopt;
}

// The CPU kernels of such operators accept tensors of any device.
inline bool touches_only_metadata(const c10::FunctionSchema& schema) {
  for (const auto& argument : schema.arguments()) {
    if (argument.alias_info() && !argument.alias_info()->isWrite()) {
      return true;  // a view
    }
  }
  const std::string& name = schema.name();
  return name == "aten::set_" || name == "aten::resize_" || name == "aten::is_set_to";
}

// As in CUDA, only scalars and indices may stay on the CPU.
inline void check_same_device(const std::string& name, const std::vector<Operand>& operands, Device device) {
  bool indexes = name.find("index") != std::string::npos;
  for (const Operand& operand : operands) {
    const Tensor& tensor = operand.tensor;
    TORCH_CHECK(
        tensor.device() == device || (tensor.is_cpu() && (tensor.dim() == 0 || indexes)),
        "Expected all tensors to be on the same device, but ", name, " got ", device, " and ",
        tensor.device());
  }
}

// Leaves CPU results on the stack, and returns the aliases that stood in for the arguments.
inline std::vector<Alias> run_on_cpu(const c10::OperatorHandle& op, Stack& stack) {
  std::vector<Alias> aliases;
  auto to_cpu = [&](const Tensor& tensor) {
    if (tensor.is_cpu()) {
      return tensor;
    }
    aliases.push_back({cpu_alias(tensor), tensor});
    return aliases.back().on_cpu;
  };
  at::Generator generator = state.generators[current_device];
  for (size_t i = stack.size() - op.schema().arguments().size(); i < stack.size(); i++) {
    IValue& value = stack[i];
    if (value.isDevice()) {
      value = Device(c10::kCPU);
    } else if (value.isGenerator()) {
      generator = value.toGenerator();
      value = IValue();
    } else {
      value = map_tensors(value, to_cpu);
    }
  }
  std::optional<BorrowedCpuGenerator> borrowed;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    borrowed.emplace(generator);
  }
  op.redispatchBoxed(kCpuKeys, &stack);
  return aliases;
}

// A kernel that resizes an out= argument has resized only its alias.
inline void follow_resize(const Alias& alias) {
  const auto& [on_cpu, on_device] = alias;
  if (on_cpu.sizes() != on_device.sizes()) {
    on_device.resize_({on_cpu.numel()});
    on_device.unsafeGetTensorImpl()->set_sizes_and_strides(on_cpu.sizes(), on_cpu.strides());
    cpu_alias(on_device).copy_(on_cpu);
  }
}

inline Tensor result_on_device(const Tensor& result, const std::vector<Alias>& aliases) {
  for (const Alias& alias : aliases) {
    if (alias.on_cpu.is_same(result)) {
      return alias.on_device;  // in-place and out= operators return their argument
    }
  }
  Device device(kSim, current_device);
  Tensor moved = sim::empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device, {});
  cpu_alias(moved).copy_(result);
  return moved;
}

inline void fallback(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  std::vector<Operand> operands = operands_of(schema, *stack);
  std::optional<Device> device = first_device(operands);
  c10::OptionalDeviceGuard guard(device);
  if (touches_only_metadata(schema)) {
    op.redispatchBoxed(kCpuKeys, stack);
    return;
  }
  if (device) {
    check_same_device(schema.name(), operands, *device);
  }

  Lock lock;
  int queue = current_queue(current_device);
  tick(queue);
  run_until(clock_of(queue));
  for (const Operand& operand : operands) {
    note_access(operand.tensor, queue, operand.written, schema.name());
  }

  std::vector<Alias> aliases = run_on_cpu(op, *stack);
  for (const Alias& alias : aliases) {
    follow_resize(alias);
  }
  auto to_device = [&](const Tensor& result) { return result_on_device(result, aliases); };
  for (size_t i = stack->size() - schema.returns().size(); i < stack->size(); i++) {
    (*stack)[i] = map_tensors((*stack)[i], to_device);
  }
  if (schema.name() == "aten::_local_scalar_dense" || schema.name() == "aten::equal") {
    host_wait(clock_of(queue));  // they return a Python scalar, so they block the host
  }
}

}  // namespace sim
