#include <cmath>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

constexpr Index kWrittenSamples = 75;

struct CachedHeads {
  static constexpr Index kHeads = 4;
  static constexpr Index kKvHeads = 2;
  static constexpr Index kGroupSize = 3;
  static constexpr Index kFirstInGroup = 1;
  static constexpr Index kHeadSize = 7;
  static constexpr Index kValueSize = 5;
  static constexpr Index kKeyRows = kKvHeads * kHeadSize;
  static constexpr Index kPositionRows = kKeyRows + kKvHeads * kValueSize;
  static constexpr Range kSeen{2, 9};
  static constexpr float kScale = 1.5F;

  const Table& queries;
  const Table& cache;
  const Table* sinks;
  double cap;

  double operator()(Index row, Index sample) const {
    const Index head = row / kValueSize;
    const Index kv_head = (head + kFirstInGroup) / kGroupSize;
    double mass = sinks != nullptr ? std::exp((*sinks)(0, head)) : 0;
    double sum = 0;
    for (Index first = kSeen.begin * kPositionRows; first < kSeen.end * kPositionRows;
         first += kPositionRows) {
      double score = 0;
      for (Index i = 0; i < kHeadSize; ++i) {
        score += kScale * queries(head * kHeadSize + i, sample) *
                 cache(first + kv_head * kHeadSize + i, sample);
      }
      const double weight = std::exp(cap > 0 ? cap * std::tanh(score / cap) : score);
      mass += weight;
      sum += weight * cache(first + kKeyRows + kv_head * kValueSize + row % kValueSize, sample);
    }
    return sum / mass;
  }
};

void check_attend_to_cache(Trial& trial) {
  using Shape = CachedHeads;
  const DeviceTable queries =
      trial.matrix(trial.random(Shape::kHeads * Shape::kHeadSize, kWrittenSamples));
  const DeviceTable sinks = trial.array(trial.random(1, Shape::kHeads));
  for (const Precision precision : {Precision::kFloat32, Precision::kBfloat16}) {
    const DeviceTable cache = trial.matrix(
        trial.random(10 * Shape::kPositionRows, kWrittenSamples).rounded(precision), precision);
    for (const bool is_plain : {true, false}) {
      const float cap = is_plain ? 0 : 2;
      const DeviceTable output =
          trial.matrix({Shape::kHeads * Shape::kValueSize, kWrittenSamples, kUnwritten});
      trial.device.launch(AttendToCache{
          queries.matrix(), cache.operand(), Shape::kPositionRows, Shape::kKeyRows, Shape::kSeen,
          output.matrix(), Shape::kHeadSize, Shape::kValueSize, Shape::kGroupSize,
          Shape::kFirstInGroup, Shape::kScale, cap, is_plain ? nullptr : sinks.as<float>()});
      const Shape plain{queries, cache, is_plain ? nullptr : &sinks, cap};
      trial.compare(is_plain ? "plain" : "with sinks and a cap",
                    {output.rows, output.columns, plain}, output, {1e-5});
    }
  }
}

void check_gumbel_noise(Trial& trial) {
  constexpr std::uint64_t kSeed = 5;
  constexpr Index kFirstId = 1000;
  constexpr Index kFirstSample = 300;
  const DeviceTable logits = trial.matrix(trial.random(211, kWrittenSamples));
  trial.device.launch(AddGumbelNoise{logits.matrix(), kSeed, kFirstId, kFirstSample});
  const Table expected(logits.rows, logits.columns, [&](Index id, Index sample) {
    const std::uint64_t bits = split_mix(split_mix(kSeed, kFirstId + id), kFirstSample + sample);
    const double uniform = (static_cast<double>(bits >> 41) + 0.5) * 0x1p-23;
    return logits(id, sample) - std::log(-std::log(uniform));
  });
  trial.compare("noise", expected, logits, {1e-5});
}

}  // namespace

Checks generation_checks() {
  return {{"kernel/AttendToCache", check_attend_to_cache},
          {"kernel/AddGumbelNoise", check_gumbel_noise}};
}

}  // namespace shardpress::selftest
