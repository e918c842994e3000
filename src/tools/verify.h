#pragma once

#include <string>
#include <vector>

#include "stream/work.h"

namespace shardpress {

struct Verdict {
  /// The number and the size of the files that the checksums list.
  Index files = 0;
  Index bytes = 0;
  /// Each fault starts with its file. Only rank 0 has the faults and the notes.
  std::vector<std::string> faults;
  /// What was not checked, and why.
  std::vector<std::string> notes;
  bool intact = false;
};

/// Collective. Checks an output's files against its checksums, and its index and config against
/// the files. Throws `InputError` if the folder is no output.
[[nodiscard]] Verdict verify_output(const HostContext& context, const Path& folder);

}  // namespace shardpress
