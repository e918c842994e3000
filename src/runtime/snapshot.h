#pragma once

// Residual streams in HDF5. A rank's file has the dataset STREAM/SAMPLE, of [its features, tokens],
// for each of its samples, so ranks that are arranged in any other way can read them.

#include <map>
#include <string>
#include <vector>

#include "runtime/activation_store.h"

namespace shardpress {

/// Float32 stores of the same batches and features, by name.
using NamedStores = std::map<std::string, ActivationStore*>;

struct SnapshotFile {
  Path path;
  Range features;
};

/// The file could not be written, and the stores are unharmed.
class UnwrittenSnapshot : public Error {
 public:
  explicit UnwrittenSnapshot(const Error& cause) : Error(cause) {}
};

/// Not collective. Throws `UnwrittenSnapshot`, or whatever a store throws.
[[nodiscard]] FileRecord write_snapshot(Backend& device, const NamedStores& stores,
                                        const SnapshotFile& file);

/// Not collective. Fills the stores, which are of these features.
void read_snapshot(Backend& device, const std::vector<SnapshotFile>& files, Range features,
                   const NamedStores& stores);

}  // namespace shardpress
