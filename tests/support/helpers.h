#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <string_view>

#include "base/error.h"
#include "support/temporary_folder.h"

namespace shardpress {

inline std::string repeated(std::string_view text, Index times) {
  std::string result;
  result.reserve(text.size() * times);
  for (Index i = 0; i < times; ++i) result += text;
  return result;
}

/// The message of the `InputError` that `action` must throw.
template <class Action>
std::string refusal_of(const Action& action) {
  try {
    static_cast<void>(action());
  } catch (const InputError& error) {
    return error.what();
  }
  ADD_FAILURE() << "the input was accepted";
  return {};
}

}  // namespace shardpress
