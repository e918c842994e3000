#pragma once

// Fused experts as a matrix for each expert and projection, and the reverse.

#include "models/fused_experts.h"
#include "tensors/foreign_files.h"

namespace shardpress {

/// Adds a tensor to what `find_fused_mixtures` is given, if it belongs there.
void note_for_mixtures(const std::string& name, DType dtype, const std::vector<Index>& shape,
                       ShapesByName& floats);

/// Throws an `InputError` if splitting would add too many to so many `tensors`. A few bytes of a
/// header can call for any number.
void check_split_count(const std::vector<FusedMixture>& mixtures, Index tensors,
                       const std::function<Path(const std::string& tensor)>& file_of);

/// The parts of `whole`, in their order. A transposed expert is read once, and held whole.
[[nodiscard]] NamedTensors split_experts(const FusedTensor& fused, const LazyTensor& whole);
/// Joins the experts' matrices into the fused tensor. Parts of several float types give float32.
[[nodiscard]] LazyTensor fuse_experts(const FusedTensor& fused, std::vector<LazyTensor> parts);

}  // namespace shardpress
