#pragma once

#include <functional>
#include <span>

#include "data/samples/samples.h"

namespace shardpress {

/// Consecutive token ids of one row, without their padding. A long row comes in several runs.
struct IdRun {
  std::span<const TokenId> ids;
  bool ends_row = true;
  /// Whether the row is a flat dataset: all of the data, rather than one sample.
  bool is_stream = false;
  bool had_mask = false;
};

/// Checks all token ids in the request's HDF5 file and passes them on in order, holding only a
/// piece of the file at a time. Throws `InputError`.
void read_hdf5_ids(const SampleRequest& request, const std::function<void(const IdRun&)>& take);

}  // namespace shardpress
