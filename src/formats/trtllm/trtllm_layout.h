#pragma once

// Where each part of a model lies in a TensorRT-LLM checkpoint, for reading and for writing.

#include <string>
#include <vector>

#include "models/architecture.h"

namespace shardpress {

/// The sites of a block of the families that TensorRT-LLM's layout holds. A block with experts has
/// the first two, and each expert has an MLP's.
enum TrtSite : std::uint8_t { kQkv, kAttentionOutput, kMlpInput, kMlpOutput };

/// The inner features of a block's MLP, or of one of its experts.
[[nodiscard]] inline Index mlp_width(const BlockSpec& block) {
  return (block.mixture ? block.experts().front() : block).sites.back().columns();
}

constexpr const char* kTrtEmbedding = "transformer.vocab_embedding.weight";
constexpr const char* kTrtHead = "lm_head.weight";

struct TrtMapping {
  Index tp = 1;
  Index pp = 1;
  /// The groups of tensor-parallel ranks that hold different experts.
  Index moe_ep = 1;

  [[nodiscard]] Index ranks() const { return tp * pp; }
  /// Throws an `InputError` that names `where` unless it fits the model.
  void check(const Architecture& model, const std::string& where) const;
};

struct TrtLinear {
  /// A rectangle of a layer that is seen as [outputs, inputs].
  struct Part {
    const LinearSpec* linear;
    Range rows;
    Range columns;
  };

  std::string module;
  /// The rectangles that make up the tensor, stacked by rows.
  std::vector<Part> parts;
  bool is_cut_by_column = false;
  /// The number of experts in the tensor. If it has any, they are its first dimension.
  Index experts = 0;

  [[nodiscard]] Index rows() const;
  [[nodiscard]] Index columns() const { return parts.front().columns.size(); }
  [[nodiscard]] bool has_bias() const { return parts.front().linear->has_bias; }
  [[nodiscard]] std::vector<Index> shape() const;
};

/// A tensor that is whole on each rank that has it.
struct TrtWhole {
  std::string name;
  TensorShape source;
  bool is_router = false;
};

/// All that a rank has, but for the embedding and the head.
struct TrtRank {
  TrtRank(const Architecture& model, const TrtMapping& mapping, Index rank);

  bool has_embedding;
  bool has_head;
  /// The rank's rows of the head, which run past the vocabulary where that is padded.
  Range vocabulary;
  std::vector<TrtLinear> linears;
  std::vector<TrtWhole> wholes;
  /// The rank's blocks, each with the prefix of its tensors' names.
  std::vector<std::pair<std::string, const BlockSpec*>> blocks;
};

}  // namespace shardpress
