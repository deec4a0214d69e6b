// Makes the simulated GPU compute. Each CUDA operator allocates its results, and queues its CPU kernel on the stream.
//
// As on a real GPU, the kernel runs later, without the GIL, and holds no reference to the memory that it uses.
// To learn the results' shapes beforehand, the operator is rehearsed once on zeros, for each shape of its arguments.
#include <ATen/Context.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "device.h"

namespace {

using at::Tensor;
using c10::IValue;
using Operator = c10::OperatorHandle;
using Stack = std::vector<IValue>;
using Tensors = std::vector<Tensor>;

// --- Tensors in arguments and results

IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value.toTensor();
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

Stack map_all(c10::ArrayRef<IValue> values, c10::function_ref<Tensor(const Tensor&)> change) {
  Stack changed;
  changed.reserve(values.size());
  for (const IValue& value : values) changed.push_back(map_tensors(value, change));
  return changed;
}

Tensors tensors_in(c10::ArrayRef<IValue> values) {
  Tensors found;
  for (const IValue& value : values)
    map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

size_t span_bytes(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

Tensor on_host(const Tensor& like, c10::DataPtr memory, c10::Allocator* for_growing) {
  c10::Storage storage({}, span_bytes(like), std::move(memory), for_growing, bool(for_growing));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKey::CPU, like.dtype());
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(like.sizes(), like.strides());
  impl._set_conj(like.is_conj()), impl._set_neg(like.is_neg());
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) impl.set_wrapped_number(true);
  return tensor;
}

Tensor host_copy(const Tensor& tensor, bool zeros = false) {
  Tensor copy = on_host(tensor, c10::GetCPUAllocator()->allocate(span_bytes(tensor)), c10::GetCPUAllocator());
  if (zeros) memset(copy.mutable_data_ptr(), 0, span_bytes(tensor));
  else memcpy(copy.mutable_data_ptr(), tensor.const_data_ptr(), span_bytes(tensor));
  return copy;
}

// A kernel sees device memory as it is when it runs, and a CPU tensor as it was at the launch.
Tensor for_kernel(const Tensor& tensor) {
  if (!tensor.is_cuda()) return host_copy(tensor);
  return on_host(tensor, {const_cast<void*>(tensor.const_data_ptr()), c10::Device(c10::kCPU)}, nullptr);
}

// Below autograd, autocast and whatever other modes the calling thread is in.
struct OnHost {
  c10::impl::ForceDispatchKeyGuard plain{c10::default_included_set, c10::default_excluded_set};
  c10::InferenceMode no_autograd;
};

// --- Arguments

// Raises as CUDA's operators do. Single numbers may be on the CPU, and so may indices.
c10::Device device_of(const Operator& op, const Stack& arguments) {
  std::optional<c10::Device> device;
  for (size_t i = 0; i < arguments.size(); i++) {
    const std::string& name = op.schema().arguments()[i].name();
    if (arguments[i].isDevice() && !device) device = arguments[i].toDevice();
    for (const Tensor& tensor : tensors_in(arguments[i])) {
      if (tensor.is_cpu() && (tensor.dim() == 0 || name == "indices" || name == "scalars")) continue;
      TORCH_CHECK(tensor.device() == device.value_or(tensor.device()), "Expected all tensors to be on the same device, "
                  "but found at least two devices, ", *device, " and ", tensor.device(), ", in ", op.operator_name());
      device = tensor.device();
    }
  }
  TORCH_CHECK(device && device->is_cuda(), "Expected all tensors to be on the same device, in ", op.operator_name());
  return *device;
}

// A CPU generator whose numbers follow from the GPU generator's seed and offset, so saving and restoring those works.
at::Generator draw_from(at::Generator generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  std::lock_guard lock(generator.mutex());
  uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return at::detail::createCPUGenerator((generator.current_seed() * 0x9e3779b97f4a7c15 + offset) * 0xbf58476d1ce4e5b9 >>
                                        32);
}

void address_to_cpu(const Operator& op, Stack& arguments, c10::Device device) {
  bool has_generator = false;
  for (size_t i = 0; i < arguments.size(); i++) {
    IValue& value = arguments[i];
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    if (op.schema().arguments()[i].name() != "generator") continue;
    value = draw_from(value.isNone() ? at::globalContext().defaultGenerator(device) : value.toGenerator());
    has_generator = true;
  }
  TORCH_CHECK(has_generator || !op.hasTag(at::Tag::nondeterministic_seeded),
              "the simulated GPU does not support ", op.operator_name(), ", which would draw from the CPU's generator");
}

// --- Rehearsals

// What a call does to shapes. Its tensors are CPU tensors whose values do not matter.
struct Outcome {
  Tensors arguments;  // afterwards, as an `out` argument may have been resized
  Stack results;
};

Outcome run_on_copies(const Operator& op, const Stack& arguments, bool zeros) {
  OnHost guard;
  Stack stack = map_all(arguments, [&](const Tensor& tensor) { return host_copy(tensor, zeros && tensor.is_cuda()); });
  for (IValue& value : stack)
    if (zeros && value.isGenerator()) value = value.toGenerator().clone();
  Tensors copies = tensors_in(stack);
  op.callBoxed(stack);
  return {copies, stack};
}

// All that the results' shapes may depend on. Numbers that change at every step do not, in an in-place operator.
void describe(const IValue& value, bool in_place, std::vector<int64_t>& words) {
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    words.insert(words.end(), {-1, int(tensor.scalar_type()), tensor.unsafeGetTensorImpl()->is_wrapped_number()});
    for (auto numbers : {tensor.sizes(), tensor.strides()}) words.insert(words.end(), numbers.begin(), numbers.end());
  } else if (value.isList()) {
    words.push_back(-2);
    for (const IValue& item : value.toListRef()) describe(item, in_place, words);
  } else if (value.isInt() || value.isBool() || value.isString() || (value.isDouble() && !in_place)) {
    words.insert(words.end(), {value.isDouble() ? -3 : -4, int64_t(IValue::hash(value))});
  } else {
    words.push_back(value.isNone() ? -5 : -6);
  }
}

bool depends_on_values(const Operator& op, const Stack& arguments) {
  if (op.schema().name() == "aten::index") {
    Tensors indices = tensors_in(arguments[1]);
    return std::any_of(indices.begin(), indices.end(), [](const Tensor& index) { return index.itemsize() == 1; });
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// Null if the operator must wait for its stream: it needs the real values, or it raises and should do so now.
std::shared_ptr<Outcome> rehearse(const Operator& op, const Stack& arguments) {
  static thread_local auto& known = *new std::map<std::vector<int64_t>, std::shared_ptr<Outcome>>;
  if (depends_on_values(op, arguments)) return nullptr;
  std::vector<int64_t> key{reinterpret_cast<int64_t>(&op.schema()), int(c10::get_default_dtype_as_scalartype())};
  for (const IValue& value : arguments) describe(value, op.schema().name().back() == '_', key);
  if (auto found = known.find(key); found != known.end()) return found->second;
  std::shared_ptr<Outcome> outcome;
  try {
    outcome = std::make_shared<Outcome>(run_on_copies(op, arguments, true));
  } catch (const c10::Error&) {
    return nullptr;
  }
  for (const IValue& result : outcome->results)
    if (!result.isTensor() && !result.isTensorList()) return nullptr;
  for (const Tensors& tensors : {outcome->arguments, tensors_in(outcome->results)})
    for (const Tensor& tensor : tensors)
      tensor.storage().set_data_ptr_noswap({nullptr, c10::kCPU});  // keep shapes only
  if (known.size() > 10'000) known.clear();
  return known[key] = outcome;
}

// --- Running an operator

// Resizes the arguments as the outcome says, and returns the results: those arguments, or new tensors on the device.
Stack allocate_results(const Outcome& outcome, const Tensors& given, c10::Device device) {
  for (size_t i = 0; i < given.size(); i++) {
    const Tensor& after = outcome.arguments[i];
    if (given[i].sizes() != after.sizes()) given[i].resize_(after.sizes()).as_strided_(after.sizes(), after.strides());
  }
  return map_all(outcome.results, [&](const Tensor& result) {
    for (size_t i = 0; i < given.size(); i++)
      if (result.is_same(outcome.arguments[i])) return given[i];
    return at::empty_strided(result.sizes(), result.strides(), result.options().device(device));
  });
}

void store(const Tensors& values, const Tensors& places) {
  for (size_t i = 0; i < places.size(); i++)
    if (values[i].const_data_ptr() != places[i].const_data_ptr()) places[i].copy_(values[i]);
}

Stack run_later(const Operator& op, const Stack& arguments, const Outcome& outcome, c10::Device device) {
  Stack results = allocate_results(outcome, tensors_in(arguments), device);
  OnHost guard;
  auto kernel = [op, arguments = map_all(arguments, for_kernel), places = tensors_in(map_all(results, for_kernel))] {
    OnHost guard;
    Stack stack = arguments;
    op.callBoxed(stack);
    store(tensors_in(stack), places);
  };
  C10_CUDA_CHECK(simulated::launch_once(c10::cuda::getCurrentCUDAStream(), std::move(kernel)));
  return results;
}

Stack run_now(const Operator& op, const Stack& arguments, c10::Device device) {
  c10::cuda::getCurrentCUDAStream().synchronize();
  Outcome outcome = run_on_copies(op, arguments, false);
  Tensors given = tensors_in(arguments);
  Stack results = allocate_results(outcome, given, device);
  OnHost guard;
  for (size_t i = 0, first = 0; i < arguments.size(); first += tensors_in(arguments[i++]).size()) {
    const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
    for (size_t j = 0; alias && alias->isWrite() && j < tensors_in(arguments[i]).size(); j++)
      for_kernel(given[first + j]).copy_(outcome.arguments[first + j]);
  }
  store(tensors_in(outcome.results), tensors_in(map_all(results, for_kernel)));
  return results;
}

bool spans_devices(const Tensors& tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [&](const Tensor& t) { return t.device() != tensors[0].device(); });
}

void run(const Operator& op, Stack* stack) {
  const std::string& name = op.schema().name();
  size_t count = op.schema().arguments().size();
  Stack arguments(stack->end() - count, stack->end());
  if (name.starts_with("aten::_foreach_") && spans_devices(tensors_in(arguments)))  // CUDA's too go one by one then
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  stack->resize(stack->size() - count);
  if (name == "aten::copy_" && spans_devices(tensors_in(arguments)))  // torch's own does this with cudaMemcpyAsync
    return stack->push_back(at::native::copy_(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool()));
  c10::Device device = device_of(op, arguments);
  c10::cuda::CUDAGuard on_device(device);
  address_to_cpu(op, arguments, device);
  auto outcome = rehearse(op, arguments);
  for (IValue& result : outcome ? run_later(op, arguments, *outcome, device) : run_now(op, arguments, device))
    stack->push_back(std::move(result));
}

// Others launch no kernel, or are in cuda_only.py, or fail when they launch theirs.
bool is_taken_over(const Operator& op) {
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::") || !op.hasSchema()) return false;
  for (auto own : {"empty", "resize_", "set_", "is_set_to", "record_stream", "_local_scalar_dense", "_efficientzero",
                   "_fused_sdp_choice", "native_dropout"})
    if (name.starts_with(std::string("aten::") + own)) return false;
  for (const c10::Argument& result : op.schema().returns())
    if (result.alias_info() && !result.alias_info()->isWrite()) return false;  // a view
  bool has_cuda_kernel = op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) || name == "aten::copy_";
  return has_cuda_kernel && op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

EXPORT void take_over_operators() {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  IgnoreWarnings of_overriding;
  c10::WarningUtils::WarningHandlerGuard guard(&of_overriding);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames())
    if (is_taken_over(*c10::Dispatcher::singleton().findOp(name)))
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run>());
}
