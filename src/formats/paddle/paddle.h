#pragma once

// ERNIE 4.5 as Paddle and FastDeploy store it: fused, and as [inputs, outputs].

#include <set>

#include "formats/model_tensors.h"
#include "formats/paddle/paddle_codes.h"
#include "tensors/exported.h"

namespace shardpress {

constexpr const char* kPdparamsName = "model_state.pdparams";
constexpr std::string_view kPaddleRoot = "ernie.";
constexpr std::string_view kHuggingFaceRoot = "model.";
/// Our own key in the config. Paddle's integer weights do not say which GPUs their order is for.
constexpr const char* kWeightOrderKey = "weight_order";
constexpr const char* kWeightOrder = "sm80";

/// Whether a tensor of this name and shape is transposed between the two layouts.
[[nodiscard]] inline bool is_paddle_linear(const std::string& name,
                                           const std::vector<Index>& shape) {
  return shape.size() == 2 && name.ends_with(".weight") && !name.ends_with("embed_tokens.weight");
}

[[nodiscard]] bool is_paddle_layout(const Checkpoint& stored);
[[nodiscard]] bool has_paddle_ranks(const Path& folder);

/// Decodes what is quantized. Experts that are calibrated for w4a8 cannot be decoded, and stay
/// fused, as I8 [inputs / 2, outputs]. Throws `InputError`.
[[nodiscard]] ModelTensors read_paddle(const ModelTensors& stored);
/// The same for folders rank0, rank1 and so on. Adds the files that it stands for.
[[nodiscard]] ModelTensors read_paddle_ranks(const Path& folder, std::set<Path>& files);

/// The first of those experts' weights; empty if there is none.
[[nodiscard]] std::string find_w4a8_codes(const Checkpoint& source);

/// Throws `InputError` if there is one.
void refuse_w4a8_codes(const Checkpoint& source);

struct PaddleRequest {
  FormatOptions options;
  /// Of all floats but the routers'.
  std::optional<FloatType> cast;
  bool as_pdparams = false;
  Index max_shard_bytes = 0;
  /// By a module's Hugging Face name. Null if nothing is quantized.
  std::function<PaddleType(const std::string&)> type_of;
};

/// These two throw `InputError`.
void check_paddle_family(const Fields& config);
[[nodiscard]] Exported export_paddle(ModelTensors model, const PaddleRequest& request);

}  // namespace shardpress
