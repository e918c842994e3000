#pragma once

// The limits on input. docs/limits.md lists them beside what real files need.

#include <string>
#include <string_view>

#include "base/range.h"

namespace shardpress {
namespace limits {

/// Bytes of one safetensors header, as the format itself limits them.
constexpr Index kHeaderBytes = 100'000'000;
/// Bytes of all the safetensors headers of a checkpoint together.
constexpr Index kAllHeaderBytes = 150'000'000;
constexpr Index kTensors = 1'000'000;
constexpr Index kWeightFiles = 100'000;
/// Bytes in the name of a tensor, or of a file in an index.
constexpr Index kNameBytes = 1024;
constexpr Index kDimensions = 64;
/// Elements of one tensor. The bytes of `kTensors` such tensors still fit in an `Index`.
constexpr Index kElements = 1'000'000'000'000;

/// A tensor takes about 12 values and 35 instructions in a pickle, and a value 120 bytes of memory.
constexpr Index kPickleValues = 2'000'000;
constexpr Index kPickleSteps = 8'000'000;
constexpr Index kPickleTextBytes = 50'000'000;

/// A GGUF file's header, which holds the vocabulary too.
constexpr Index kGgufHeaderBytes = 150'000'000;
constexpr Index kGgufKeys = 100'000;
constexpr Index kGgufValues = 5'000'000;
constexpr Index kGgufAlignment = 1 << 20;

constexpr Index kBlocks = 4096;
constexpr Index kHeads = 65'536;
constexpr Index kHeadSize = 4096;
constexpr Index kSharedExperts = 4096;

/// A JSON tree takes up to 160 bytes for a value that took 2 in the text, so both are limited.
struct JsonSize {
  Index bytes;
  Index values;
};
/// The size limits of config.json and of job files, whose trees are copied and kept.
constexpr JsonSize kSettings{50'000'000, 1'000'000};
/// The size limits of JSON other than settings, such as an index or a tokenizer.
constexpr JsonSize kJson{150'000'000, 5'000'000};
constexpr Index kYamlBytes = 4'000'000;
/// Levels of nesting in JSON, which the library copies and prints by recursion.
constexpr Index kJsonDepth = 128;
/// Keys in one JSON object. An index has one for each tensor.
constexpr Index kJsonKeys = kTensors;
/// Line breaks in a row in JSON. The library's error would spell each out, in several copies.
constexpr Index kJsonLineBreaks = 1'000'000;
/// Bytes in a line of JSON Lines. Plain text is read in passages, so its lines have no limit.
constexpr Index kLineBytes = 100'000'000;

/// Normalizers in a tokenizer, and likewise pre-tokenizers. Each stage calls the next.
constexpr Index kTokenizerStages = 128;
/// The factor by which normalizers, or pre-tokenizers, may lengthen a text. NFKC's can be 11.
constexpr Index kTextGrowth = 32;
constexpr Index kAddedTokenBytes = 8'000'000;

}  // namespace limits

/// Throws the `InputError` "WHERE: SUBJECT exceeds the limit of LIMIT UNIT".
[[noreturn]] void refuse_excess(const std::string& where, std::string_view subject, Index limit,
                                std::string_view unit, std::string_view remedy);

}  // namespace shardpress
