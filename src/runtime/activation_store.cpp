#include "runtime/activation_store.h"

namespace shardpress {

ActivationStore::ActivationStore(Backend& device, Batches batches, Index features,
                                 Precision precision, ActivationPool& pool, Index slots)
    : device_(&device),
      batches_(batches),
      features_(features),
      precision_(precision),
      slots_(slots),
      homes_(batches.size()) {
  Index file_bytes = 0;
  for (Index batch = 0; batch < std::ssize(batches); ++batch) {
    Home& home = homes_[batch];
    const Index bytes = padded_bytes(features, batches[batch].size(), precision);
    home.lease = pool.device.take(bytes);
    if (home.lease) {
      home.on_device = Buffer<std::byte>(device, bytes);
      continue;
    }
    home.lease = pool.host.take(bytes);
    if (home.lease) {
      home.on_host = PinnedBuffer(device, bytes);
    } else {
      home.lease = pool.disk.take(bytes);
      home.on_disk = {file_bytes, file_bytes + bytes};
      file_bytes += bytes;
    }
    Buffer<std::byte>& slot = slot_of(batch).memory;
    if (slot.size() == 0) slot = padded_buffer(device, features, widest(batches), precision);
  }
  if (file_bytes > 0) file_.emplace(pool.scratch, file_bytes);
}

Operand ActivationStore::view(const Buffer<std::byte>& memory, Index batch) const {
  return padded_view(memory, homes_[batch].features, batches_[batch].size(), precision_);
}

bool ActivationStore::is_spilled(Index batch) const {
  return batch < std::ssize(homes_) &&
         !(homes_[batch].on_host.bytes().empty() && homes_[batch].on_disk.empty());
}

void ActivationStore::put_away(Slot& slot) {
  Home& home = homes_[slot.batch];
  const std::span<std::byte> bytes = view(slot.memory, slot.batch).bytes();
  if (home.on_disk.empty()) {
    slot.ready = home.on_host.start_download(bytes, slot.ready);
  } else if (device_->memory()) {
    Bytes staged(bytes.size());
    device_->download(bytes.data(), staged);
    file_.value().write(home.on_disk.begin, staged);
  } else {
    file_.value().write(home.on_disk.begin, bytes);
  }
}

void ActivationStore::fetch(Slot& slot) {
  Home& home = homes_[slot.batch];
  const std::span<std::byte> bytes = view(slot.memory, slot.batch).bytes();
  if (home.on_disk.empty()) {
    slot.ready = home.on_host.start_upload(bytes, slot.ready);
  } else if (device_->memory()) {
    Bytes staged(bytes.size());
    file_.value().read(home.on_disk.begin, staged);
    slot.ready->hold_later_work();
    device_->upload(staged, bytes.data());
  } else {
    file_.value().read(home.on_disk.begin, bytes);
  }
}

void ActivationStore::make_way_for(Index batch, bool with_values) {
  Slot& slot = slot_of(batch);
  if (slot.batch == batch || (slot.batch == kNoBatch && !with_values)) return;
  if (slot.ready) slot.ready->hold_later_work();
  slot.ready = device_->mark();
  if (std::exchange(slot.changed, false)) put_away(slot);
  slot.batch = with_values ? batch : kNoBatch;
  if (with_values) fetch(slot);
}

Operand ActivationStore::access(Index batch, Access access) {
  const bool with_values = access != Access::kWrite;
  const Buffer<std::byte>* memory = &homes_[batch].on_device;
  if (is_spilled(batch)) {
    make_way_for(batch, with_values);
    Slot& slot = slot_of(batch);
    if (slot.ready) std::exchange(slot.ready, nullptr)->hold_later_work();
    slot.batch = batch;
    slot.changed = slot.changed || access != Access::kRead;
    memory = &slot.memory;
  }
  if (slots_.size() > 1 && is_spilled(batch + 1)) make_way_for(batch + 1, with_values);
  return view(*memory, batch);
}

Operand ActivationStore::write(Index batch, Index features) {
  homes_[batch].features = features;
  return access(batch, Access::kWrite);
}

void ActivationStore::assign(ActivationStore& other) {
  for (Index batch = 0; batch < std::ssize(batches_); ++batch) {
    const Operand from = other.read(batch);
    device_->copy(from.bytes(), write(batch, from.rows).data);
  }
}

}  // namespace shardpress
