#pragma once

#include "fuzz/fuzz.h"
#include "tensors/checkpoint.h"

namespace shardpress {

/// Opens the input as a file of this name, and reads the start and the end of each tensor.
inline void fuzz_file(const std::string& name, std::string_view input) {
  constexpr Index kMostBytes = 4096;
  const Checkpoint checkpoint = Checkpoint::of_files({put_file(name, input)});
  for (const auto& [own, tensor] : checkpoint.tensors()) {
    const Index bytes = std::min(tensor.bytes(), kMostBytes);
    for (const Index begin : {Index{0}, tensor.bytes() - bytes})
      require(std::ssize(checkpoint.read(tensor, {begin, begin + bytes})) == bytes,
              "a tensor can be read");
  }
}

}  // namespace shardpress
