// Finds a language model among a checkpoint's tensors, whatever model is around it.
#pragma once

#include "models/architecture.h"

namespace shardpress {

/// The names of what lies outside a family's blocks.
struct RootNames {
  const char* root = "model.";
  const char* embedding = "embed_tokens.weight";
  const char* final_norm = "norm";
  const char* head = "lm_head.weight";
};

/// Names the embedding and the head of a model that has its sizes, and returns the root. `tied` is
/// what the family assumes where the config is silent.
std::string locate_decoder(const Fields& config, const TensorNames& tensors, const RootNames& names,
                           bool tied, Architecture& model);

/// Names the embedding and the head. If they are tied, either may stand in for the other.
void describe_embeddings(const std::string& embedding, bool tied, const TensorNames& tensors,
                         Architecture& model, const std::string& head = "lm_head.weight");

}  // namespace shardpress
