#pragma once

#include <map>
#include "runtime/routing.h"

namespace shardpress {

/// Consecutive experts that are worked on at one time.
struct Wave {
  Range experts;
  /// Each expert's rank, among those of all groups.
  std::vector<int> owners;

  [[nodiscard]] int owner_of(Index expert) const { return owners[expert - experts.begin]; }
};

/// Assigns the experts so that the ranks have about as much to do. A wave is cut short where an
/// uneven router would overload a rank, unless one expert alone does.
[[nodiscard]] std::vector<Wave> plan_waves(const Routing& routing, Index hidden, int ranks,
                                           WaveShape shape, WaveLoad load);

/// All the features of one expert's tokens, on its rank.
struct ExpertTokens {
  CalibrationBatches batches;
  std::optional<ActivationStore> values;
};

/// Takes tokens to the experts of a wave, and their outputs back. What a rank sends and receives
/// follows from the routing, which all know, so none waits for a message that another skips.
class Dispatch {
 public:
  /// Not collective.
  Dispatch(Worker worker, const Architecture& model, const Routing& routing, const Wave& wave,
           ActivationPool& pool);

  /// Collective.
  void send(ActivationStore& inputs);
  /// Requires one of this rank's experts.
  [[nodiscard]] ExpertTokens& tokens_of(Index expert) { return arrived_.at(expert); }
  /// Collective. Adds what the tokens have become, times their weights, in the order of the
  /// experts.
  void bring_back(ActivationStore& residual);

  /// The memory of one wave, and the work of taking all of a block's tokens one way.
  [[nodiscard]] static Cost cost(const Load& load, WaveShape wave);

 private:
  /// An expert, and the number of one of its chunks.
  using Parcel = std::pair<Index, Index>;
  /// Parcels by the step, and then the turn, in which they travel.
  using Schedule = std::map<std::pair<Index, int>, std::vector<Parcel>>;
  enum class Way : std::uint8_t { kOut, kBack };

  /// Goes through this group's batches, with the exchanges between them.
  void travel(Way way, ActivationStore& store);
  [[nodiscard]] Schedule schedule(Way way) const;
  void exchange(Way way, const std::vector<Parcel>& parcels);
  /// What a route's tokens are multiplied by on their way; empty if they are not.
  [[nodiscard]] std::vector<float> factors(Way way, const Route& route) const;
  /// This rank's features of the chunk that is on its way to or from an expert.
  [[nodiscard]] Operand staged(Index expert, Index tokens) const;

  Worker worker_;
  const Routing& routing_;
  const Wave& wave_;
  Partition features_;
  bool weighs_input_;
  std::map<Index, ExpertTokens> arrived_;
  /// A buffer for each expert of the wave, while tokens travel.
  std::vector<Buffer<std::byte>> staging_;
};

}  // namespace shardpress
