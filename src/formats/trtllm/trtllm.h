#pragma once

// TensorRT-LLM checkpoints: config.json, and a safetensors file for each rank.

#include <set>

#include "formats/model_tensors.h"
#include "tensors/exported.h"

namespace shardpress {

/// Beside our outputs: what merging needs to give the source back exactly.
constexpr const char* kOriginName = "hf_origin.json";

constexpr const char* kTrtFp8 = "FP8";
constexpr const char* kTrtAwq = "W4A16_AWQ";
constexpr const char* kTrtSmoothQuant = "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN";

[[nodiscard]] bool is_trtllm(const Path& folder);
/// Throws `InputError` if one of those that the config calls for is missing.
[[nodiscard]] std::vector<Path> trtllm_rank_files(const Path& folder, const Fields& config);

/// Merges the ranks, and decodes what is quantized. Adds the files that it stands for. Throws
/// `InputError`.
[[nodiscard]] ModelTensors read_trtllm(const Path& folder, std::set<Path>& files);

struct TrtQuantization {
  /// `quant_algo`; empty for none. For the three above, the model's layers are as
  /// compressed-tensors stores them. For others they are floats, which the engine's builder
  /// quantizes.
  std::string algorithm;
  Index group_size = 0;
  bool fp8_kv_cache = false;
};

/// What resharding the checkpoint in this folder carries over, which is nothing if it is of another
/// kind. Throws `InputError` if it has scales, which depend on how it was cut.
[[nodiscard]] TrtQuantization quantization_to_reshard(const Path& folder);

/// Throws `InputError`.
[[nodiscard]] Exported export_trtllm(ModelTensors model, const FormatOptions& options,
                                     const TrtQuantization& quantization = {});

}  // namespace shardpress
