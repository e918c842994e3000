// MiniMax-M2, and M3, whose indexer chooses blocks of keys for each group of heads.
#include "models/decoder.h"

namespace shardpress {
namespace {

MixtureShape read_minimax_mixture(Decoder& decoder, Index experts, Index top_k) {
  const Fields& config = decoder.config();
  decoder.assume("scoring_func", "sigmoid");
  decoder.assume("use_routing_bias", true);
  decoder.assume("use_qk_norm", true);
  return {.expert = {decoder.mlp.width, {"block_sparse_moe", "w1", "w3", "w2"}},
          .experts = config.count("num_local_experts", config.count("num_experts", experts)),
          .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", top_k)),
                   .scoring = Scoring::kSigmoid},
          .bias = "e_score_correction_bias"};
}

Architecture describe_minimax_m2(const Fields& config, const TensorNames& tensors) {
  const double size = config.positive("head_dim", 128);
  Decoder decoder(config, tensors,
                  {.default_context = 196608,
                   .default_kv_heads = 8,
                   .default_head_size = 128,
                   .rope = RopeStyle{5e6, config.positive("rotary_dim", size) / size},
                   .head_norms = HeadNorms::kAcross});
  decoder.assume("qk_norm_type", "per_layer");
  const MixtureShape shape = read_minimax_mixture(decoder, 256, 8);
  for (BlockSpec& block : decoder.model.blocks) {
    decoder.add_attention(block);
    decoder.add_mixture(block, shape);
  }
  return std::move(decoder.model);
}

// The releases have their own keys, in an object of their own.
void add_block_sparse_attention(Decoder& decoder, BlockSpec& block) {
  const Fields& config = decoder.config();
  const Fields nested = config.object("sparse_attention_config");
  const Index heads =
      count_heads(nested, "sparse_num_index_heads", count_heads(config, "index_n_heads", 4));
  const Index size = count_head_features(nested, "sparse_index_dim",
                                         count_head_features(config, "index_head_dim", 128));
  AttentionOp op = decoder.attention_of(block);
  check_divides(config, "index_n_heads", heads, op.heads, "'num_attention_heads'");
  if (2 * std::ssize(op.rope.value().frequencies) > size)
    mark_unsupported(config, "index_head_dim", "is less than what RoPE rotates", decoder.model);
  op.indexer = {.heads = heads,
                .kept = nested.count("sparse_topk_blocks", config.count("index_topk_blocks", 16)),
                .queries = RowSource::of_layer(0, heads * size),
                .keys = {.values = RowSource::of_layer(1, size),
                         .norm = decoder.norm(block, "self_attn.index_k_norm", size),
                         .rope = op.rope},
                .query_norm = decoder.norm(block, "self_attn.index_q_norm", size),
                .rope = op.rope,
                .block = count_head_features(nested, "sparse_block_size",
                                             count_head_features(config, "index_block_size", 128)),
                .local_blocks = std::clamp<Index>(
                    nested.integer("sparse_local_block", config.integer("index_local_blocks", 1)),
                    0, limits::kBlocks)};
  const Index hidden = decoder.model.hidden;
  decoder.add_attention(block, op,
                        {{op.module + ".index_q_proj", heads * size, hidden},
                         {op.module + ".index_k_proj", size, hidden}});
}

Architecture describe_minimax_m3(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors,
                  {.default_context = 524288,
                   .default_kv_heads = 4,
                   .default_head_size = 128,
                   .activation_key = nullptr,
                   .rope = RopeStyle{5e6, 1},
                   .gain_offset = 1,
                   .head_norms = HeadNorms::kEach});
  decoder.assume("use_gemma_norm", true);
  decoder.assume("qk_norm_type", "per_head");
  MixtureShape shape = read_minimax_mixture(decoder, 128, 4);
  shape.rule.scale = static_cast<float>(config.number("routed_scaling_factor", 2));
  shape.shared = shared_experts(config.count("shared_intermediate_size", 3072));
  decoder.mlp.width = config.count("dense_intermediate_size", 12288);
  decoder.mlp.clamping = shape.expert.clamping = shape.shared.clamping = read_offset_swiglu(config);

  const std::vector<double> indexed =
      config.object("sparse_attention_config").numbers("sparse_attention_freq");
  const std::vector<bool> is_indexed =
      decoder.blocks_of_type("layer_types", "minimax_m3_sparse", "full_attention",
                             [&](Index i) { return i < std::ssize(indexed) && indexed[i] != 0; });
  const std::vector<double> sparse = numbers_by_block(decoder, "moe_layer_freq");
  const std::vector<bool> is_sparse =
      decoder.sparse_blocks([&](Index i) { return sparse.empty() || sparse[i] != 0; });
  for (Index i = 0; i < decoder.blocks(); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    is_indexed[i] ? add_block_sparse_attention(decoder, block) : decoder.add_attention(block);
    if (is_sparse[i]) {
      decoder.add_mixture(block, shape);
      continue;
    }
    decoder.mlp.names.mixture =
        decoder.pick(block.prefix, {"mlp", "block_sparse_moe"}, ".up_proj.weight");
    decoder.add_mlp(block);
  }
  const PredictionNames names{decoder.root + "mtp.layers.0."};
  if (BlockSpec* block = decoder.add_prediction_block(names)) {
    block->prefix += "transformer_layer.";
    add_block_sparse_attention(decoder, *block);
    decoder.add_mixture(*block, shape);
    block->prefix = names.prefix;
  }
  return std::move(decoder.model);
}

}  // namespace

extern const Family kMinimaxM2{"minimax_m2", describe_minimax_m2};
extern const Family kMinimaxM3{"minimax_m3_vl", describe_minimax_m3};

}  // namespace shardpress
