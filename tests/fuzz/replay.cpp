// Runs a target on a folder of seeds, without libFuzzer. A seed that is refused leads the fuzzer
// nowhere, so all must be accepted, but for those named "refused-*".

#include <fmt/format.h>

#include "base/error.h"
#include "fuzz/fuzz.h"

namespace shardpress {
namespace {

bool replay(const Path& folder) {
  Index seeds = 0;
  Index surprises = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const Path& seed = entry.path();
    const std::string refusal = try_input(read_file(seed));
    const bool is_expected = refusal.empty() != seed.filename().string().starts_with("refused-");
    fmt::print("{} {}: {}\n", is_expected ? "ok" : "FAILED", seed.filename().string(),
               refusal.empty() ? "accepted" : refusal);
    ++seeds;
    surprises += is_expected ? 0 : 1;
  }
  return seeds > 0 && surprises == 0;
}

}  // namespace
}  // namespace shardpress

int main(int argc, char** argv) {
  try {
    shardpress::require(argc == 2, "the one argument is a folder of seeds");
    return shardpress::replay(argv[1]) ? 0 : 1;
  } catch (const std::exception& error) {
    shardpress::print_error(error.what());
    return 1;
  }
}
