// A file of torch.save: its zip archive or legacy container, its pickle and its views.

#include "fuzz/foreign_file.h"

namespace shardpress {

void fuzz(std::string_view input) { fuzz_file("weights.pth", input); }

}  // namespace shardpress
