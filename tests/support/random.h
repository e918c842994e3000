#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <random>
#include <string>

#include "base/range.h"

namespace shardpress {

/// The choices of one case of a property test. They are the same with every standard library.
class Random {
 public:
  explicit Random(Index seed) : engine_(seed) {}

  [[nodiscard]] Index below(Index end) { return static_cast<Index>(engine_() >> 1) % end; }
  [[nodiscard]] std::string pick(std::initializer_list<const char*> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }
  /// Up to `most` picks, joined.
  [[nodiscard]] std::string text(Index most, std::initializer_list<const char*> choices) {
    std::string joined;
    for (Index left = below(most + 1); left > 0; --left) joined += pick(choices);
    return joined;
  }

 private:
  std::mt19937_64 engine_;
};

/// Calls `check` with the seeds from 0 on, up to the first that fails, which is named.
template <class Check>
void for_seeds(Index seeds, const Check& check) {
  for (Index seed = 0; seed < seeds && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    check(random);
  }
}

}  // namespace shardpress
