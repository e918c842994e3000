#pragma once

// llama.cpp's format. docs/gguf.md describes it.

#include "formats/output_format.h"

namespace shardpress {

constexpr const char* kGgufName = "model.gguf";
constexpr const char* kRopeFactorsName = "rope_freqs.weight";

/// The types of GGUF's tensors of floats, with the `general.file_type` of a file of them.
struct GgufFloats {
  DType dtype;
  std::uint32_t id;
  int file_type;
};
constexpr std::array<GgufFloats, 3> kGgufFloats{{{kF32, 0, 0}, {kF16, 1, 1}, {kBF16, 30, 32}}};

[[nodiscard]] LastPassInput check_gguf_job(const ExportRequest& request);
/// Throws `InputError` at a model that llama.cpp would not run as its makers do.
[[nodiscard]] Exported export_gguf(const ModelTensors& model, const ExportRequest& request);

/// The GGUF file that a location means, or the first of its splits. Throws `InputError` if a folder
/// has several.
[[nodiscard]] std::optional<Path> find_gguf(const ModelLocation& location);
/// Reads the file with its splits, and adds them to `files`. Throws `InputError`.
[[nodiscard]] ModelTensors read_gguf(const Path& file, std::set<Path>& files);

}  // namespace shardpress
