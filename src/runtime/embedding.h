#pragma once

#include <functional>
#include <vector>

#include "checkpoint/stored_model.h"
#include "runtime/activation_store.h"
#include "runtime/cost.h"

namespace shardpress {

/// The embedding is read in pieces of about this many values.
constexpr Index kTableFloatsPerRead = Index{1} << 19;

/// Changes some whole rows of the token embedding, on the host.
using TableChange = std::function<void(std::vector<float>& rows)>;

/// Collective. The residual stream as it enters the first block. Each rank reads its own rows of
/// the embedding tables, in large pieces, and keeps only those that the batches use, a bounded
/// number at a time.
[[nodiscard]] ActivationStore embed(Worker worker, const StoredModel& model, Batches batches,
                                    ActivationPool& pool, const TableChange& change = {});

/// The back end's memory that `embed` takes while it runs. It takes twice as much of the host's.
[[nodiscard]] Index embedding_bytes(const Load& load);

}  // namespace shardpress
