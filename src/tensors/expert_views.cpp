#include "tensors/expert_views.h"

#include "base/limits.h"
#include "base/remedies.h"

namespace shardpress {

void note_for_mixtures(const std::string& name, DType dtype, const std::vector<Index>& shape,
                       ShapesByName& floats) {
  if (may_belong_to_mixture(name, shape.size()) && float_type_of(dtype) && elements_of(shape) > 0)
    floats.emplace_hint(floats.end(), name, shape);
}

void check_split_count(const std::vector<FusedMixture>& mixtures, Index tensors,
                       const std::function<Path(const std::string& tensor)>& file_of) {
  for (const FusedMixture& mixture : mixtures) {
    for (const FusedTensor& fused : mixture.stored) {
      tensors += fused.experts * std::ssize(fused.projections);
      if (tensors <= limits::kTensors) continue;
      refuse_excess(file_of(fused.name), "with the experts of '" + fused.name + "', the checkpoint",
                    limits::kTensors, "tensors", kCopyModelAgain);
    }
  }
}

NamedTensors split_experts(const FusedTensor& fused, const LazyTensor& whole) {
  const Index rows = fused.part_rows();
  const Index columns = fused.part_columns();
  const Index count = std::ssize(fused.projections);
  const LazyTensor by_expert = reshaped(whole, {fused.experts, fused.expert_elements()});
  const std::vector<std::string> names = fused.parts();
  NamedTensors parts;
  for (Index i = 0; i < fused.experts; ++i) {
    LazyTensor expert = rows_of(by_expert, {i, i + 1});
    if (fused.transposed) expert = transposed_whole(reshaped(expert, {columns, count * rows}));
    expert = reshaped(expert, {fused.expert_elements()});
    for (Index j = 0; j < count; ++j) {
      const Range own{j, j + 1};
      const LazyTensor part =
          fused.interleaved
              ? columns_of(reshaped(expert, {rows, count * columns}), own.scaled(columns))
              : rows_of(expert, own.scaled(rows * columns));
      parts.emplace_back(names[i * count + j], reshaped(part, fused.part_shape));
    }
  }
  return parts;
}

LazyTensor fuse_experts(const FusedTensor& fused, std::vector<LazyTensor> parts) {
  const Index rows = fused.part_rows();
  const Index columns = fused.part_columns();
  const Index count = std::ssize(fused.projections);
  const bool is_mixed =
      std::ranges::count(parts, parts.front().dtype, &LazyTensor::dtype) < std::ssize(parts);
  for (LazyTensor& part : parts)
    part = reshaped(is_mixed ? cast(part, FloatType::kF32, fused.name) : part, {rows, columns});
  std::vector<LazyTensor> experts;
  for (auto first = parts.begin(); first != parts.end(); first += count) {
    const std::vector<LazyTensor> own(first, first + count);
    LazyTensor expert =
        reshaped(fused.interleaved ? join_columns(own) : stack_rows(own), {count * rows, columns});
    if (fused.transposed) expert = transposed_whole(expert);
    experts.push_back(reshaped(expert, {fused.expert_elements()}));
  }
  return reshaped(stack_rows(std::move(experts)), fused.shape);
}

}  // namespace shardpress
