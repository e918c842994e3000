#pragma once

#include "device/quantized_rows.h"
#include "methods/method.h"

namespace shardpress {

/// Takes rows that the source stores in `format` as they are, but for float scales that the output
/// must round. `weights` hold what `source` decodes to, and come to hold what a loader will decode.
[[nodiscard]] QuantizedRows pass_codes(Backend& device, const Method& method,
                                       const WeightFormat& format, QuantizedMatrix source,
                                       Matrix weights);

}  // namespace shardpress
