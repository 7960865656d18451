// Every kernel is the CPU's kernel on an alias of the device's memory. It runs at once, unless the queue has its data.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>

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
  bool are_copies = false;  // and not aliases
  std::vector<std::pair<Storage, Storage>> storages;
  std::vector<std::pair<Tensor, Tensor>> tensors;

  Storage to_host(const Storage& storage) {
    for (auto& [sim, host] : storages)
      if (sim.is_alias_of(storage)) return host;
    const size_t size = storage.nbytes();
    auto* allocator = c10::GetCPUAllocator();
    auto data = are_copies ? allocator->allocate(size) : c10::DataPtr(storage.mutable_data(), at::kCPU);
    if (are_copies && size) std::memcpy(data.get(), storage.data(), size);
    return storages.emplace_back(storage, Storage({}, size, std::move(data), allocator, true)).second;
  }

  Memories memories() const {
    std::vector<Storage> on_device;
    for (auto& [sim, host] : storages) on_device.push_back(sim);
    return memories_of(on_device);
  }

  Tensor original_of(const Tensor& twin) const {
    for (auto& [sim, host] : tensors)
      if (host.is_same(twin)) return sim;
    return {};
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
    if (Tensor sim = original_of(tensor); sim.defined()) return sim;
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

using Uses = std::vector<std::pair<Tensor, bool>>;  // each tensor, and whether it is written

Use record(int device, const std::string& name, const Uses& used) {
  Use use = launch(device, name);
  for (auto& [tensor, writes] : used) touch(tensor, use, writes);
  return use;
}

void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView below;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Some random operators, such as native_dropout, take no generator. So the CPU's is seeded from the device's.
void run_random_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack, at::Generator own) {
  TORCH_CHECK(own.device().type() == SIM, "Expected a 'sim' device type for generator but found '",
              own.device().type(), "'");
  at::AutoDispatchBelowADInplaceOrView below;
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor cpu_state = cpu.get_state();
  cpu.set_current_seed((own.current_seed() * 0x9E3779B97F4A7C15 + own.get_offset()) * 0xBF58476D1CE4E5B9 >> 32);
  own.set_offset(own.get_offset() + 4);
  run_cpu_kernel(op, stack);
  cpu.set_state(cpu_state);
}

void enqueue(const Use& use, Memories memories, std::function<void()> kernel) {
  auto run = [use, kernel, is_inference = c10::InferenceMode::is_enabled()] {
    c10::InferenceMode mode(is_inference);
    at::AutoDispatchBelowADInplaceOrView below;
    try {
      kernel();
    } catch (const c10::Error&) {
      note("hazard", use.op + " failed on the device", use.site, use.site);
    }
  };
  queue.add({use.stream, use.tick, std::move(memories), run});
}

// Queues a kernel whose data is not there yet. A rehearsal on copies gives the host the shapes of its results.
// Returns false if the rehearsal fails on the unfinished data, or resizes an argument.
bool run_later(const c10::OperatorHandle& op, torch::jit::Stack* stack, Twins& twins, Uses used, int device) {
  at::AutoDispatchBelowADInplaceOrView below;
  const size_t count = op.schema().arguments().size();
  Twins copies{true};
  torch::jit::Stack arguments, rehearsal;
  for (const IValue& value : torch::jit::last(*stack, count)) {
    // The host may change a tensor of its own meanwhile.
    arguments.push_back(map_tensors(value, [&](auto& t) { return twins.original_of(t).defined() ? t : t.clone(); }));
    rehearsal.push_back(map_tensors(value, [&](const Tensor& tensor) {
      Tensor sim = twins.original_of(tensor);
      return sim.defined() ? copies.to_host(sim) : tensor;
    }));
  }
  try {
    run_cpu_kernel(op, &rehearsal);
  } catch (const c10::Error&) {
    return false;
  }
  for (auto& [sim, copy] : copies.tensors)
    if (sim.sizes() != copy.sizes() || sim.strides() != copy.strides()) return false;

  std::vector<Tensor> results;
  torch::jit::drop(*stack, count);
  for (const IValue& value : rehearsal)
    stack->push_back(map_tensors(value, [&](const Tensor& copy) {
      Tensor tensor = copies.to_device(copy, device);
      used.emplace_back(tensor, true);
      results.push_back(twins.to_host(tensor));
      return tensor;
    }));
  enqueue(record(device, op.schema().name(), used), twins.memories(), [op, arguments, results]() mutable {
    run_cpu_kernel(op, &arguments);
    auto result = results.begin();
    for (const IValue& value : arguments)
      map_tensors(value, [&](const Tensor& computed) {
        const Storage &from = computed.storage(), &to = result++->storage();
        TORCH_CHECK(from.nbytes() == to.nbytes());
        if (from.data() != to.data() && to.nbytes()) std::memcpy(to.mutable_data(), from.data(), to.nbytes());
        return computed;
      });
  });
  return true;
}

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
  Uses used;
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
  const bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  const bool moves_data = computes || name == "aten::resize_";
  if (moves_data && queue.uses(twins.memories())) {
    if (computes && !syncs && !is_random && run_later(op, stack, twins, used, index)) return;
    queue.wait_for(twins.memories());  // as a host does whose launch queue is full
  }
  if (is_random)
    run_random_kernel(op, stack, generator.value_or(at::detail::getPrivateUse1Hooks().getDefaultGenerator(index)));
  else
    run_cpu_kernel(op, stack);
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
  Use use = record(index, name, used);
  if (syncs) host_waits(clock_of(use.stream), name == "aten::_local_scalar_dense" ? "item" : name.c_str());
}

void copy_from(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const bool non_blocking = torch::jit::pop(*stack).toBool();
  const Tensor to = torch::jit::pop(*stack).toTensor(), from = torch::jit::pop(*stack).toTensor();
  stack->push_back(to);
  if (!to.numel()) return;
  check_alive(from, "copy_"), check_alive(to, "copy_"), find_site();
  at::AutoDispatchBelowADInplaceOrView below;
  Use use = record((from.is_cpu() ? to : from).device().index(), "aten::copy_", {{from, false}, {to, true}});
  Twins twins;
  const Tensor source = twins.to_host(from), target = twins.to_host(to), host = from.is_cpu() ? from : to;
  const bool must_queue = queue.uses(twins.memories());
  auto copy = [&](const Tensor& into, const Tensor& data) {
    if (!must_queue) return void(into.copy_(data));
    enqueue(use, twins.memories(), [into, data] { into.copy_(data); });
  };
  if (!host.is_cpu()) return copy(target, source);
  // The device keeps its own copies in order, so one that is still under way to this memory arrives first.
  for (auto& t : take_transfers([&](auto& t) {
         return t.pinned.is_alias_of(host) && t.pinned.data_ptr() == host.data_ptr() && (t.use.writes || to.is_cpu());
       }))
    if (t.use.writes) {
      queue.wait_until([&] { return has_run({{t.use.stream, t.use.tick}}); });
      t.pinned.copy_(t.bytes);
    }
  const bool is_transfer = non_blocking && is_pinned(host.storage().data());
  if (!is_transfer && (!non_blocking || to.is_cpu())) {
    queue.wait_for(twins.memories());
    target.copy_(source);
    return host_waits(clock_of(use.stream), to.is_cpu() ? "copy to host" : "blocking copy to device");
  }
  const Tensor bytes = host.clone();
  use.writes = to.is_cpu();
  use.writes ? copy(bytes, source) : copy(target, bytes);
  if (!is_transfer) return;
  if (use.writes && to.is_non_overlapping_and_dense())
    std::memset(to.data_ptr(), 0xFF, to.nbytes());  // until the host waits
  Lock lock(machine.mutex);
  machine.transfers.push_back({use, tensor_on(host.storage(), c10::DispatchKey::CPU, host), bytes});
}

// Queues a collective, and returns CPU aliases of what it reads and writes. They last until `sim_end_collective`.
void begin_collective(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const auto writes = torch::jit::pop(*stack).toTensorVector(), reads = torch::jit::pop(*stack).toTensorVector();
  const int device = index_of(torch::jit::pop(*stack).toDevice());
  find_site();
  Uses used;
  for (auto& tensor : reads) used.emplace_back(tensor, false);
  for (auto& tensor : writes) used.emplace_back(tensor, true);
  Twins twins;
  std::vector<Tensor> aliases;
  for (auto& [tensor, is_written] : used) check_alive(tensor, "a collective"), aliases.push_back(twins.to_host(tensor));
  Use use = record(device, "a collective", used);
  queue.add({use.stream, use.tick, twins.memories(), nullptr});
  stack->push_back(aliases);
}

void record_stream(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  Stream stream = torch::jit::pop(*stack).toStream();
  memory.recordStream(torch::jit::pop(*stack).toTensor().storage().data_ptr(), stream);
}

void default_generator(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->back() = at::detail::getPrivateUse1Hooks().getDefaultGenerator(stack->back().toInt());
}
}  // namespace
