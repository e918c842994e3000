#pragma once

// Choices that take a pass over the whole model. They come before any layer is compressed, and the
// journal keeps them, so that every run of a job works from the same ones.

#include "methods/prune/allocation.h"
#include "resume/journal.h"

namespace shardpress {

/// Collective. Completes `method` with the journal's decisions, or makes and records them. So far
/// there is one: the sparsity of each layer, under OWL or a scope of the whole model.
/// `survey` runs the samples through the dense model, and is called only if a decision needs that.
void make_decisions(const HostContext& context, const StoredModel& model,
                    const std::function<Survey()>& survey, Journal& journal, Method& method);

}  // namespace shardpress
