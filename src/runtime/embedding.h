#pragma once

#include "checkpoint/stored_model.h"
#include "runtime/activation_store.h"

namespace shardpress {

/// Collective. The residual stream as it enters the first block. Each rank reads its own rows of
/// the embedding tables, in large pieces, and keeps only those that the batches use, a bounded
/// number at a time.
[[nodiscard]] ActivationStore embed(Worker worker, const StoredModel& model, Batches batches,
                                    ActivationPool& pool);

/// That number.
[[nodiscard]] Index rows_embedded_at_once(const Architecture& model);

}  // namespace shardpress
