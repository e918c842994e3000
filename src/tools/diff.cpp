#include "tools/diff.h"

#include <fmt/format.h>

#include <cmath>

namespace shardpress {
namespace {

struct Distance {
  Index differing = 0;
  /// The differing values that are not finite on one side, which the errors leave out.
  Index non_finite = 0;
  double largest = 0;
  double squared_error = 0;
  double squared_size = 0;

  void add(const Distance& other) {
    differing += other.differing;
    non_finite += other.non_finite;
    largest = std::max(largest, other.largest);
    squared_error += other.squared_error;
    squared_size += other.squared_size;
  }
};

Distance between_floats(const std::vector<float>& a, const std::vector<float>& b) {
  Distance distance;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const double error = std::abs(double{a[i]} - double{b[i]});
    if (std::isfinite(error)) {
      distance.add({error > 0 ? 1 : 0, 0, error, error * error, double{a[i]} * double{a[i]}});
    } else if (a[i] != b[i] && !(std::isnan(a[i]) && std::isnan(b[i]))) {
      distance.add({1, 1});
    }
  }
  return distance;
}

// Types narrower than a byte are counted in bytes.
Distance between_bytes(const Bytes& a, const Bytes& b, DType dtype) {
  const Index width = ceil_div(dtype.bits, 8);
  Distance distance;
  for (Index i = 0; i < std::ssize(a); i += width) {
    distance.differing += std::memcmp(&a[i], &b[i], width) != 0 ? 1 : 0;
  }
  return distance;
}

struct Pair {
  const LogicalTensor* a = nullptr;
  const LogicalTensor* b = nullptr;

  [[nodiscard]] bool are_floats() const {
    return float_type_of(a->dtype) && float_type_of(b->dtype);
  }

  // Why their values cannot be compared, if they cannot.
  [[nodiscard]] std::optional<std::string> mismatch() const {
    if (a == nullptr || b == nullptr) return a == nullptr ? "only in B" : "only in A";
    const bool are_scalars = a->scales_activations && a->elements() == 1 && b->elements() == 1;
    if (a->shape != b->shape && !are_scalars) {
      return fmt::format("shape {} in A, {} in B", format_shape(a->shape), format_shape(b->shape));
    }
    if (are_floats() || a->dtype == b->dtype) return std::nullopt;
    return fmt::format("type {} in A, {} in B", a->dtype.name, b->dtype.name);
  }

  [[nodiscard]] std::string describe(const Distance& distance) const {
    std::string text = fmt::format("{} of {} values differ", distance.differing, a->elements());
    if (are_floats() && distance.differing > distance.non_finite) {
      text += fmt::format(", by at most {:.6g}", distance.largest);
      if (distance.squared_size > 0) {
        text += fmt::format("; relative error {:.6g}",
                            std::sqrt(distance.squared_error / distance.squared_size));
      }
    }
    if (distance.non_finite > 0) text += fmt::format("; {} not finite", distance.non_finite);
    return text;
  }
};

// Experts are compared one by one, unless both sides fuse them alike.
LogicalTensors comparable_tensors(const LogicalCheckpoint& own, const LogicalCheckpoint& other) {
  return own.with_split_experts([&](const FusedMixture& mixture) {
    return std::ranges::count(other.mixtures(), mixture.stored, &FusedMixture::stored) == 0;
  });
}

}  // namespace

Comparison compare(const HostContext& context, const LogicalCheckpoint& a,
                   const LogicalCheckpoint& b) {
  const LogicalTensors of_a = context.cluster.agreed([&] { return comparable_tensors(a, b); });
  const LogicalTensors of_b = context.cluster.agreed([&] { return comparable_tensors(b, a); });
  std::map<std::string_view, Pair> by_name;
  for (const auto& [name, tensor] : of_a) by_name[name].a = &tensor;
  for (const auto& [name, tensor] : of_b) by_name[name].b = &tensor;

  Comparison comparison;
  std::vector<Pair> pairs;
  std::vector<std::vector<Range>> pieces;
  for (const auto& [name, pair] : by_name) {
    const bool is_alone = pair.a == nullptr || pair.b == nullptr;
    if (is_alone && (pair.a == nullptr ? pair.b : pair.a)->scales_activations) {
      ++comparison.unmatched_scales;
    } else if (const std::optional<std::string> mismatch = pair.mismatch()) {
      comparison.differences.push_back({std::string(name), *mismatch});
    } else {
      pairs.push_back(pair);
      pieces.push_back(pieces_of(pair.a->shape));
    }
  }
  comparison.tensors = std::ssize(by_name) - comparison.unmatched_scales;

  const std::vector<Distance> distances =
      measure_pieces(context, "comparing", pieces, [&](Index item, Range piece) {
        const Pair& pair = pairs[item];
        return pair.are_floats()
                   ? between_floats(a.read_floats(*pair.a, piece), b.read_floats(*pair.b, piece))
                   : between_bytes(a.read(*pair.a, piece), b.read(*pair.b, piece), pair.a->dtype);
      });
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    if (distances[i].differing > 0) {
      comparison.differences.push_back({pairs[i].a->name, pairs[i].describe(distances[i])});
    } else if (pairs[i].a->storage() != pairs[i].b->storage()) {
      ++comparison.stored_differently;
    }
  }
  std::ranges::sort(comparison.differences, {}, &Difference::tensor);
  return comparison;
}

}  // namespace shardpress
