// Device memory and pinned memory. Each block lists its uses, and two that no clock orders are a hazard.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>

#include "clocks.h"

namespace {
void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  Lock lock(machine.mutex);
  for (auto& use : block->uses)
    if (!block->recorded.count(use.stream) && !is_over(use, block->stream)) machine.freed[block->stream].push_back(use);
  machine.allocated[block->device] -= block->size;
}

Block* block_of(const c10::DataPtr& pointer) { return pointer.cast_context<Block>(&release); }

Memories memories_of(const std::vector<Storage>& storages) {
  Memories memories;
  for (auto& storage : storages)
    if (auto* block = block_of(storage.data_ptr())) memories.push_back(block->bytes);
  return memories;
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    Lock lock(machine.mutex);
    int device = current_device, stream = current_key(device);
    void* data = size ? std::memset(std::aligned_alloc(64, (size + 63) / 64 * 64), 0xFF, size) : nullptr;  // NaNs
    // A caching allocator hands out what this stream's earlier kernels used, and what was freed to its pool.
    Use earlier{0, size, stream, machine.clocks[stream][stream], true, "memory's last owner", site};
    auto* block = new Block{std::shared_ptr<Bytes>(new Bytes{data}), size, device, stream, {}, {earlier}};
    if (size)
      for (auto& use : std::exchange(machine.freed[stream], {}))
        if (!is_over(use, stream))
          note("hazard", c10::str("freed to stream ", stream / DEVICES, " while ", describe(use)), use.site, site);
    machine.peak[device] = std::max(machine.peak[device], machine.allocated[device] += size);
    return {data, block, &release, Device(SIM, device)};
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t) override {}

  void recordStream(const c10::DataPtr& pointer, Stream stream) override {
    Lock lock(machine.mutex);
    if (auto* block = block_of(pointer)) block->recorded.insert(key(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = machine.allocated[device], stats.allocated_bytes[0].peak = machine.peak[device];
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex) override {}

  void resetPeakStats(DeviceIndex device) override { machine.peak[device] = machine.allocated[device]; }
};

DeviceMemory& memory = *new DeviceMemory;

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    Lock lock(machine.mutex);
    auto* data = static_cast<char*>(std::aligned_alloc(64, size / 64 * 64 + 64));
    machine.pinned[data] = size;
    auto unpin = [](void* data) {
      Lock lock(machine.mutex);
      machine.pinned.erase(static_cast<char*>(data));
      std::free(data);
    };
    return {data, data, unpin, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

PinnedMemory& pinned_memory = *new PinnedMemory;

bool is_pinned(const void* data) {
  Lock lock(machine.mutex);
  auto after = machine.pinned.upper_bound(static_cast<const char*>(data));
  return after != machine.pinned.begin() && data <= std::prev(after)->first + std::prev(after)->second;
}

void reallocate(const Storage& storage, size_t size, const void* contents, size_t kept) {
  auto before = std::exchange(current_device, storage.device().index());
  auto fresh = memory.allocate(size);
  current_device = before;
  if (kept) std::memcpy(fresh.get(), contents, kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

size_t end_of(const Tensor& tensor) {
  size_t last = tensor.storage_offset();
  for (int64_t d = 0; d < tensor.dim(); d++) last += (tensor.size(d) - 1) * tensor.stride(d);
  return (last + 1) * tensor.itemsize();
}

Use launch(int device, const std::string& op) {
  Lock lock(machine.mutex);
  int stream = current_key(device);
  return {0, 0, stream, ++machine.clocks[stream][stream], false, op, site};
}

void touch(const Tensor& tensor, Use now, bool writes) {
  auto* block = block_of(tensor.storage().data_ptr());
  if (!block || !tensor.numel()) return;
  Lock lock(machine.mutex);
  now.begin = tensor.storage_offset() * tensor.itemsize(), now.end = end_of(tensor), now.writes = writes;
  std::vector<Use> kept;
  for (auto& use : block->uses) {
    bool over = is_over(use, now.stream), inside = now.begin <= use.begin && use.end <= now.end;
    if (!over && (writes || use.writes) && use.begin < now.end && now.begin < use.end)
      note("hazard", describe(use) + ", then " + describe(now) + " without a wait", use.site, now.site);
    bool replaced = over && inside && (writes || (!use.writes && use.stream == now.stream));
    if (!replaced && use.tick > machine.host[use.stream]) kept.push_back(use);
  }
  kept.push_back(now);
  block->uses = std::move(kept);
}
}  // namespace
