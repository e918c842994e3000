#include "io/shape.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace shardpress {

std::string format_shape(const std::vector<Index>& shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

}  // namespace shardpress
