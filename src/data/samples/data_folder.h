#pragma once

#include <vector>

#include "data/samples/samples.h"

namespace shardpress {

/// The files of data in and below the request's folder, by name. Of those that are named for a
/// split, calibration takes those for training, and evaluation those for testing. Throws
/// `InputError` if there are none.
[[nodiscard]] std::vector<Path> list_data_files(const SampleRequest& request);

}  // namespace shardpress
