// Multi-head latent attention, and the indexer of DeepSeek's sparse attention.
#pragma once

#include "models/decoder.h"

namespace shardpress {

/// What a family's config assumes where it is silent.
struct LatentDefaults {
  /// 0 if the queries have no latent.
  Index queries;
  Index kv;
  Index nope;
  Index rope;
  Index values;
};

struct DsaShape {
  Index heads;
  Index head_size;
  /// The tokens that a query sees, and those in a pooled entry.
  Index budget;
  Index pool = 1;
  std::optional<Rope> rope;
  /// Whether each block chooses for itself, for later ones too, or not at all.
  std::vector<Sharing> sharing;
};

class LatentAttention {
 public:
  /// Gives `decoder.attention` its sizes. RoPE is left to the family.
  LatentAttention(Decoder& decoder, const LatentDefaults& defaults);

  /// Rotates the end of each head, and scales the scores as DeepSeek does under YaRN.
  void rotate(const RopeStyle& style);
  /// Reads an indexer. `attends` says which blocks have one, or share another's.
  void read_indexer(Index default_heads, const std::vector<bool>& attends);

  /// Appends the sites of the block with this number.
  void add(BlockSpec& block, Index number) const;

  /// The latents' norms disregard the config's, in most families.
  float epsilon = 1e-6F;
  std::optional<DsaShape> indexer;

 private:
  [[nodiscard]] IndexerSpec add_indexer(BlockSpec& block, const DsaShape& shape,
                                        Sharing sharing) const;

  Decoder& decoder_;
  LatentDefaults sizes_;
  bool has_bias_;
};

}  // namespace shardpress
