#pragma once

// What is settled before a forward pass starts, for calibration and evaluation alike.

#include <span>
#include <string>

#include "base/log.h"
#include "checkpoint/stored_model.h"
#include "cluster/cluster.h"
#include "data/samples/samples.h"

namespace shardpress {

/// 2048 tokens, or the model's context if that is shorter.
[[nodiscard]] Index default_sample_length(const Architecture& model);

/// Throws `InputError` if the forward pass cannot run the model on these samples, and warns if they
/// exceed its context.
void check_runnable(const StoredModel& model, std::span<const Sample> samples, Log& log);
void check_runnable(const StoredModel& model, Index longest, Log& log);

/// A checksum of the samples' lengths and token ids.
[[nodiscard]] std::string checksum_of(std::span<const Sample> samples);

/// Collective. Ranks that had read different settings, headers or samples would wait for each other
/// for ever. Weights are not compared, since no two ranks read the same ones.
void check_same_inputs(const Cluster& cluster, const StoredModel& model,
                       std::span<const Sample> samples, const std::string& settings);

}  // namespace shardpress
