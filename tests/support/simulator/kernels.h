// Every kernel runs at once, as the CPU's kernel on an alias of the device's memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include "runtime.h"

namespace {
void take_shape(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor tensor_on(Storage storage, c10::DispatchKey backend, const Tensor& like) {
  Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(backend), like.dtype());
  take_shape(tensor, like);
  tensor._set_conj(like.is_conj()), tensor._set_neg(like.is_neg());
  return tensor;
}

// The CPU twins of one call's tensors and storages. The originals are never relabelled: other threads may look at them.
struct Twins {
  std::vector<std::pair<Storage, Storage>> storages;
  std::vector<std::pair<Tensor, Tensor>> tensors;

  Storage to_host(const Storage& storage) {
    for (auto& [sim, host] : storages)
      if (sim.is_alias_of(storage)) return host;
    c10::DataPtr borrowed(storage.mutable_data(), at::kCPU);
    return storages
        .emplace_back(storage, Storage({}, storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true))
        .second;
  }

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
    for (auto& [sim, host] : tensors)
      if (sim.is_same(tensor)) return host;
    return tensors.emplace_back(tensor, tensor_on(to_host(tensor.storage()), c10::DispatchKey::CPU, tensor)).second;
  }

  Storage to_device(const Storage& storage, int device) {
    for (auto& [sim, host] : storages)
      if (host.is_alias_of(storage)) return sim;
    Storage made({}, 0, c10::DataPtr(nullptr, Device(SIM, device)), &memory, true);
    reallocate(made, storage.nbytes(), storage.data(), storage.nbytes());
    return storages.emplace_back(made, storage).first;
  }

  Tensor to_device(const Tensor& tensor, int device) {
    for (auto& [sim, host] : tensors)
      if (host.is_same(tensor)) return sim;
    return tensor_on(to_device(tensor.storage(), device), c10::DispatchKey::PrivateUse1, tensor);
  }

  void carry_back(int device) {  // what `out=`, `resize_` and `set_` did
    for (auto& [sim, host] : storages)
      if (sim.data() != host.data()) reallocate(sim, host.nbytes(), host.data(), host.nbytes());
    for (auto& [sim, host] : tensors) {
      if (auto storage = to_device(host.storage(), device); !storage.is_alias_of(sim.storage()))
        sim.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (sim.sizes() != host.sizes() || sim.strides() != host.strides() ||
          sim.storage_offset() != host.storage_offset())
        take_shape(sim, host);
    }
  }
};

template <class F>
IValue map_tensors(const IValue& value, F&& f) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(f(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, f));
  return mapped;
}

void check_alive(const Tensor& tensor, const std::string& op) {
  TORCH_CHECK(!tensor.numel() || end_of(tensor) <= tensor.storage().nbytes(), op,
              ": illegal memory access, the storage was freed");
}

// Their results' sizes or values go to the host, so CUDA's kernels wait for the stream.
const std::set<std::string> SYNCING = {"aten::_local_scalar_dense",
                                       "aten::equal",
                                       "aten::nonzero",
                                       "aten::masked_select",
                                       "aten::bincount",
                                       "aten::_unique",
                                       "aten::_unique2",
                                       "aten::unique_dim",
                                       "aten::unique_consecutive",
                                       "aten::repeat_interleave"};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const bool is_empty = name == "aten::empty" || name == "aten::empty_strided";
  // The CPU's views serve any device. Through a twin they would turn into inference tensors in inference mode.
  if (!schema.returns().empty() && schema.returns()[0].alias_info() && !schema.returns()[0].alias_info()->isWrite())
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  const bool computes = !is_empty && !op.hasTag(at::Tag::inplace_view) && name != "aten::is_set_to";
  const bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";
  bool syncs = SYNCING.count(name);
  find_site();

  Twins twins;
  std::optional<Device> device;
  std::optional<at::Generator> generator;
  std::vector<std::pair<Tensor, bool>> used;
  auto require_device = [&](Device other) {
    TORCH_CHECK(!device || *device == other,
                "Expected all tensors to be on the same device, but found at least two devices, ", *device, " and ",
                other, "! (", name, ")");
    device = other;
  };
  IValue* value = &*stack->end() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    const bool writes = argument.alias_info() && argument.alias_info()->isWrite(),
               is_index = indexes && argument.name() == "indices";
    if (value->isDevice())
      require_device(Device(SIM, index_of(value->toDevice()))), *value = Device(at::kCPU);
    else if (value->isStorage())
      require_device(value->toStorage().device()), *value = twins.to_host(value->toStorage());
    else if (value->isGenerator())
      generator = value->toGenerator(), *value = IValue();
    else
      *value = map_tensors(*value, [&](const Tensor& tensor) {
        syncs |= is_index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool);
        if (tensor.is_cpu() && !writes && (tensor.dim() == 0 || is_index)) return tensor;  // CUDA takes these too
        require_device(tensor.device());
        if (computes) check_alive(tensor, name), used.emplace_back(tensor, writes);
        return twins.to_host(tensor);
      });
    value++;
  }
  const int index = device ? device->index() : current_device;
  {
    at::AutoDispatchBelowADInplaceOrView below;
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    Tensor cpu_state;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) {  // some, such as native_dropout, take no generator
      at::Generator own = generator.value_or(at::detail::getPrivateUse1Hooks().getDefaultGenerator(index));
      TORCH_CHECK(own.device().type() == SIM, "Expected a 'sim' device type for generator but found '",
                  own.device().type(), "'");
      cpu_state = cpu.get_state();
      cpu.set_current_seed((own.current_seed() * 0x9E3779B97F4A7C15 + own.get_offset()) * 0xBF58476D1CE4E5B9 >> 32);
      own.set_offset(own.get_offset() + 4);
    }
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    if (cpu_state.defined()) cpu.set_state(cpu_state);
  }
  twins.carry_back(index);
  for (value = &*stack->end() - schema.returns().size(); value != &*stack->end(); value++)
    *value = map_tensors(*value, [&](const Tensor& host) {
      if (is_empty && host.storage().nbytes())
        std::memset(host.storage().mutable_data(), 0xFF, host.storage().nbytes());
      Tensor tensor = twins.to_device(host, index);
      if (computes) used.emplace_back(tensor, true);
      return tensor;
    });
  if (!computes) return;
  Use use = launch(index, name);
  for (auto& [tensor, writes] : used) touch(tensor, use, writes);
  if (syncs) host_waits(clock_of(use.stream), name == "aten::_local_scalar_dense" ? "item" : name.c_str());
}

void copy_from(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const bool non_blocking = torch::jit::pop(*stack).toBool();
  const Tensor to = torch::jit::pop(*stack).toTensor(), from = torch::jit::pop(*stack).toTensor();
  stack->push_back(to);
  if (!to.numel()) return;
  check_alive(from, "copy_"), check_alive(to, "copy_"), find_site();
  at::AutoDispatchBelowADInplaceOrView below;
  Use use = launch((from.is_cpu() ? to : from).device().index(), inside_collective ? "a collective" : "aten::copy_");
  touch(from, use, false), touch(to, use, true);
  Twins twins;
  const Tensor source = twins.to_host(from), target = twins.to_host(to), host = from.is_cpu() ? from : to;
  if (!host.is_cpu() || inside_collective) return void(target.copy_(source));
  // The device keeps its own copies in order, so one that is still under way to this memory arrives first.
  for (auto& t : take_transfers([&](auto& t) {
         return t.pinned.is_alias_of(host) && t.pinned.data_ptr() == host.data_ptr() && (t.use.writes || to.is_cpu());
       }))
    if (t.use.writes) t.pinned.copy_(t.bytes);
  target.copy_(source);
  if (non_blocking && is_pinned(host.storage().data())) {
    use.writes = to.is_cpu();
    Transfer transfer{use, tensor_on(host.storage(), c10::DispatchKey::CPU, host), host.clone()};
    if (use.writes && to.is_non_overlapping_and_dense())
      std::memset(to.data_ptr(), 0xFF, to.nbytes());  // until the host waits
    Lock lock(machine.mutex);
    machine.transfers.push_back(std::move(transfer));
  } else if (!non_blocking || to.is_cpu()) {
    host_waits(clock_of(use.stream), to.is_cpu() ? "copy to host" : "blocking copy to device");
  }
}

void record_stream(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  Stream stream = torch::jit::pop(*stack).toStream();
  memory.recordStream(torch::jit::pop(*stack).toTensor().storage().data_ptr(), stream);
}

void default_generator(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->back() = at::detail::getPrivateUse1Hooks().getDefaultGenerator(stack->back().toInt());
}
}  // namespace
