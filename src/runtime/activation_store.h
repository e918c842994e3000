#pragma once

#include <optional>

#include <vector>

#include "device/transfer.h"
#include "runtime/batch.h"
#include "runtime/pools.h"

namespace shardpress {

/// A rank's features of some activations, for every batch. Across ranks each value is stored once.
///
/// Batches that do not fit on the device live on the host or on disk, and pass through a few
/// slots: one leaves and the next arrives while two are worked on. So a view is valid only until a
/// batch two or more away is asked for; with a single slot, until any other is.
class ActivationStore {
 public:
  /// The batches that a store usually holds on the device beyond its pool.
  static constexpr Index kSlots = 3;

  ActivationStore(Backend& device, Batches batches, Index features, Precision precision,
                  ActivationPool& pool, Index slots = kSlots);

  [[nodiscard]] Batches batches() const { return batches_; }
  /// The most features that a batch can hold.
  [[nodiscard]] Index features() const { return features_; }

  [[nodiscard]] Precision precision() const { return precision_; }

  /// A batch's first `features` rows, to be filled. What it held before is lost.
  [[nodiscard]] Operand write(Index batch, Index features);
  /// The rows that were last written.
  [[nodiscard]] Operand read(Index batch) { return access(batch, Access::kRead); }
  /// The rows that were last written, to be changed.
  [[nodiscard]] Operand update(Index batch) { return access(batch, Access::kUpdate); }

  void assign(ActivationStore& other);

 private:
  enum class Access : std::uint8_t { kRead, kUpdate, kWrite };
  static constexpr Index kNoBatch = -1;

  struct Slot {
    Buffer<std::byte> memory;
    Index batch = kNoBatch;
    bool changed = false;
    /// The end of a transfer that operations on the slot have yet to wait for.
    Mark ready;
  };
  struct Home {
    Quota::Lease lease;
    Buffer<std::byte> on_device;
    PinnedBuffer on_host;
    /// The batch's bytes in `file_`.
    Range on_disk;
    Index features = 0;
  };

  [[nodiscard]] Operand access(Index batch, Access access);
  [[nodiscard]] Operand view(const Buffer<std::byte>& memory, Index batch) const;
  [[nodiscard]] bool is_spilled(Index batch) const;
  /// Starts emptying the batch's slot and, if `with_values`, bringing the batch into it.
  void make_way_for(Index batch, bool with_values);

  [[nodiscard]] Slot& slot_of(Index batch) { return slots_[batch % slots_.size()]; }
  void put_away(Slot& slot);
  void fetch(Slot& slot);

  Backend* device_;
  Batches batches_;
  Index features_;
  Precision precision_;
  // The homes go first when this is destroyed, and wait for the transfers that use the slots.
  std::vector<Slot> slots_;
  std::vector<Home> homes_;
  std::optional<ScratchFile> file_;
};

}  // namespace shardpress
