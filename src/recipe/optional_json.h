#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "base/json.h"

namespace shardpress {

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace shardpress
