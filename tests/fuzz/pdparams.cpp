// A file of paddle.save.

#include "fuzz/foreign_file.h"

namespace shardpress {

void fuzz(std::string_view input) { fuzz_file("weights.pdparams", input); }

}  // namespace shardpress
