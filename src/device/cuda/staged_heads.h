#pragma once

#include "device/gpu_shapes.h"
#include "device/kernels/lanes.h"

namespace shardpress::cuda {

/// A `SampleGroup`, staged with a matrix for each head and sample, one below the other. Each has
/// `pitch` rows and the group's length.
struct GroupLayout {
  SampleGroup group;
  int head_size;
  int pitch;

  [[nodiscard]] static GroupLayout of(const SampleGroup& group, Index head_size) {
    return {group, static_cast<int>(head_size),
            static_cast<int>(round_up(head_size, SampleGroup::kPitchStep))};
  }

  /// One row of one head of one sample.
  struct Place {
    int head;
    int slot;
    int feature;
  };

  /// The place of a row, counted without the padding of the pitch.
  [[nodiscard]] constexpr Place place_of(Index row) const {
    const int matrix = static_cast<int>(row) / head_size;
    return {matrix / group.count, matrix % group.count, static_cast<int>(row) % head_size};
  }
  [[nodiscard]] constexpr Index staged_row(Place place) const {
    return (Index{place.head} * group.count + place.slot) * pitch + place.feature;
  }
  /// How many of these lanes are the sample's own tokens, and not padding.
  [[nodiscard]] constexpr int real_lanes(Place place, Index position, int lanes) const {
    const Index left = group.ends[place.slot] - group.begins[place.slot] - position;
    return left >= lanes ? lanes : static_cast<int>(left > 0 ? left : 0);
  }
};

/// Copies heads from a batch. Padding, and heads that the batch lacks, are zeros.
struct StageHeads {
  static constexpr bool kIsElementwise = true;

  Matrix batch;
  Operand staged;
  GroupLayout layout;
  /// Staged head h is the batch's (h + first_in_group) / group_size.
  int group_size;
  int first_in_group;

  [[nodiscard]] Extent extent() const {
    return {staged.rows / layout.pitch * layout.head_size, staged.columns};
  }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index position, int lanes) const {
    const GroupLayout::Place place = layout.place_of(row);
    const Index source =
        Index{(place.head + first_in_group) / group_size} * layout.head_size + place.feature;
    const int real = source < batch.rows ? layout.real_lanes(place, position, lanes) : 0;
    Strip values{};
    if (real > 0) values = load(batch.at(source, layout.group.begins[place.slot] + position), real);
    SHARDPRESS_EACH_LANE(l, lanes) { values[l] = l < real ? values[l] : 0; }
    store(values, staged, layout.staged_row(place), position, lanes);
  }
};

}  // namespace shardpress::cuda
