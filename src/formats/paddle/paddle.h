#pragma once

// ERNIE 4.5 as Paddle and FastDeploy store it: fused, and as [inputs, outputs].

#include <set>

#include "formats/output_format.h"
#include "formats/paddle/paddle_codes.h"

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

/// Unfuses and dequantizes. Experts that are calibrated for w4a8 cannot be dequantized, and stay
/// fused, as I8 [inputs / 2, outputs]. Throws `InputError`.
[[nodiscard]] ModelTensors read_paddle(const ModelTensors& stored);
/// `read_paddle` for folders rank0, rank1 and so on, whose files it adds to `files`.
[[nodiscard]] ModelTensors read_paddle_ranks(const Path& folder, std::set<Path>& files);

/// The name of the first expert's weight that is calibrated for w4a8; empty if there is none.
[[nodiscard]] std::string find_w4a8_codes(const Checkpoint& source);

/// Throws `InputError` if the source has experts that are calibrated for w4a8.
void refuse_w4a8_codes(const Checkpoint& source);

/// Throws `InputError` unless the job only rounds an ERNIE 4.5 model, or repacks one for w4a8.
[[nodiscard]] LastPassInput check_paddle_job(const ExportRequest& request);
/// Fuses and transposes the layers, and in a job quantizes them. A cast spares the routers.
[[nodiscard]] Exported export_paddle(const ModelTensors& model, const ExportRequest& request);
/// `export_paddle`, into one pickled file in place of safetensors shards.
[[nodiscard]] Exported export_pdparams(const ModelTensors& model, const ExportRequest& request);

}  // namespace shardpress
