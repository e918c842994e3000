// A file of MindSpore.

#include "fuzz/foreign_file.h"

namespace shardpress {

void fuzz(std::string_view input) { fuzz_file("weights.ckpt", input); }

}  // namespace shardpress
