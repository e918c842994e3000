#pragma once

// TensorRT-LLM checkpoints: config.json, and a safetensors file for each rank.

#include <set>

#include "formats/output_format.h"

namespace shardpress {

/// The file beside our outputs that holds what merging needs to give the source back exactly.
constexpr const char* kOriginName = "hf_origin.json";

constexpr const char* kTrtFp8 = "FP8";
constexpr const char* kTrtAwq = "W4A16_AWQ";
constexpr const char* kTrtSmoothQuant = "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN";

[[nodiscard]] bool is_trtllm(const Path& folder);
/// The rank files that the config calls for. Throws `InputError` if one is missing.
[[nodiscard]] std::vector<Path> trtllm_rank_files(const Path& folder, const Fields& config);

/// Merges the ranks, and dequantizes. Adds the files that it reads to `files`. Throws
/// `InputError`.
[[nodiscard]] ModelTensors read_trtllm(const Path& folder, std::set<Path>& files);

struct TrtQuantization {
  /// `quant_algo`; empty for none. For FP8, AWQ and SmoothQuant, the model's layers are as
  /// compressed-tensors stores them. For others they are floats, which the engine's builder
  /// quantizes.
  std::string algorithm;
  Index group_size = 0;
  bool fp8_kv_cache = false;
};

/// What resharding the checkpoint in this folder carries over, which is nothing if it is of another
/// kind. Throws `InputError` if it has scales, which depend on how it was cut.
[[nodiscard]] TrtQuantization quantization_to_reshard(const Path& folder);

/// Throws `InputError` unless the job gives all layers one scheme that the rank files can hold.
[[nodiscard]] LastPassInput check_trtllm_job(const ExportRequest& request);
/// How the rank files declare a job that has passed that check. Throws `InputError` if the job
/// leaves some layers unquantized.
[[nodiscard]] TrtQuantization quantization_of_job(const FormatJob& job);

/// Cuts the model into a file for each rank. Throws `InputError`.
[[nodiscard]] Exported export_trtllm(const ModelTensors& source, const ExportRequest& request);

/// Throws `InputError` unless the layout has a place for this kind of model.
void check_trtllm_family(const Fields& config);
/// `check_trtllm_family`, which also throws if TensorRT-LLM's config would describe another model.
void check_trtllm_source(const Fields& config);
/// TensorRT-LLM's config of the model, without its type, mapping and quantization.
[[nodiscard]] Json trtllm_config_of(const ModelTensors& model, const Architecture& architecture);
/// Hugging Face's config of a TensorRT-LLM checkpoint. Throws `InputError`.
[[nodiscard]] Json config_from_trtllm(const ModelTensors& checkpoint, bool has_head);

}  // namespace shardpress
