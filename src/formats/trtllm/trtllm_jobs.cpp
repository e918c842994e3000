// Which jobs TensorRT-LLM's rank files can hold.

#include "formats/trtllm/trtllm.h"

namespace shardpress {
namespace {

std::string scheme_name_of(const FormatJob& job) {
  return std::string(job.scheme ? job.scheme->name : "");
}

// The byte order of these codes depends on the GPU, so trtllm-build makes them from floats.
bool is_rounded_by_builder(const FormatJob& job) {
  const std::string scheme = scheme_name_of(job);
  return (scheme == "W8A16" || scheme == "W4A16") && job.only_rounds_rows;
}

}  // namespace

LastPassInput check_trtllm_job(const ExportRequest& request) {
  const FormatJob& job = *request.job;
  check_trtllm_source(job.source.config());
  const std::string scheme = scheme_name_of(job);
  const bool has_groups = scheme == "W4A16" && !job.has_row_scales;
  const bool stores_codes = job.scheme && !is_rounded_by_builder(job);
  if (job.has_overrides || (stores_codes && scheme != "FP8" && scheme != "W8A8" && !has_groups)) {
    throw InputError(job.name, "makes weights that TensorRT-LLM's format has no portable place for",
                     "use one of FP8, W8A8 and W4A16 with groups, or W8A16 or W4A16 with no other "
                     "setting, for all layers");
  }
  const Architecture& architecture = job.architecture();
  if ((stores_codes || job.fp8_kv_cache) &&
      (architecture.mixture() != nullptr || architecture.family == "gpt2")) {
    throw InputError(
        job.name,
        "the codes and scales of " + architecture.family + " cannot be written for TensorRT-LLM",
        "use the recipe trtllm-w8a16 or trtllm-w4a16");
  }
  return is_rounded_by_builder(job) ? LastPassInput::kSourceAsFloats : LastPassInput::kShards;
}

TrtQuantization quantization_of_job(const FormatJob& job) {
  if (!job.scheme) return {.fp8_kv_cache = job.fp8_kv_cache};
  for (const LinearSpec* linear : job.architecture().linears()) {
    if (job.layers.contains(linear->module)) continue;
    throw InputError(
        job.name,
        "leaves " + linear->module +
            " unquantized, and TensorRT-LLM's format takes one algorithm for all layers",
        "remove 'ignore'");
  }
  const std::string scheme = scheme_name_of(job);
  if (is_rounded_by_builder(job)) {
    job.log.warn(
        "the weights stay floats, so the output is no smaller; trtllm-build quantizes them for its "
        "GPU");
    return {scheme};
  }
  const char* algorithm = scheme == "FP8" ? kTrtFp8 : scheme == "W8A8" ? kTrtSmoothQuant : kTrtAwq;
  return {algorithm, job.scheme->weights.group_size, job.fp8_kv_cache};
}

}  // namespace shardpress
