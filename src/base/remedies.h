#pragma once

// Remedies that errors in several files give.

namespace shardpress {

constexpr const char* kCopyModelAgain = "copy or download the model again";
constexpr const char* kDamaged = "the checkpoint is damaged; repair it, or get an intact copy";
constexpr const char* kDecompressElsewhere =
    "decompress the model with the tool that made it, or use its dense original";
constexpr const char* kWrongConfig = "use the config.json that belongs to these weights";

}  // namespace shardpress
