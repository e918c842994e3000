#pragma once

// A whole model as one file of PyTorch or MindSpore.

#include "formats/layouts.h"

namespace shardpress {

/// These two throw `InputError` at a tensor that the file cannot hold.
[[nodiscard]] Exported export_torch(const ModelTensors& model, const LayoutRequest& request);
/// ChatGLM gets MindFormers' names. The texts list the tensors, before any cast and as written.
[[nodiscard]] Exported export_mindspore(const ModelTensors& model, const LayoutRequest& request);

/// Whether a file that starts like this is one of those lists.
[[nodiscard]] bool is_listing(std::string_view text);

}  // namespace shardpress
