#pragma once

// A whole model as one file of PyTorch or MindSpore.

#include "formats/output_format.h"

namespace shardpress {

/// Throws `InputError` at a tensor that a file of `torch.save` cannot hold.
[[nodiscard]] Exported export_torch(const ModelTensors& model, const ExportRequest& request);
/// ChatGLM gets MindFormers' names. The texts list the tensors, before any cast and as written.
[[nodiscard]] Exported export_mindspore(const ModelTensors& model, const ExportRequest& request);

/// Whether a file that starts like this is a list of tensors from `export_mindspore`.
[[nodiscard]] bool is_listing(std::string_view text);

}  // namespace shardpress
