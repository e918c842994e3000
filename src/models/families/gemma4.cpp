// Gemma 4: heads that differ by block, keys and values that later blocks share, experts beside the
// dense MLP, and an embedding for each block.
#include <cmath>
#include <nlohmann/json.hpp>

#include "models/decoder.h"

namespace shardpress {
namespace {

class Gemma4 {
 public:
  Gemma4(Decoder& decoder, bool is_unified)
      : decoder_(decoder),
        config_(decoder.config()),
        slides_(decoder.sliding_blocks([](Index i) { return (i + 1) % 6 != 0; })),
        first_shared_(
            decoder.blocks() -
            std::clamp<Index>(config_.integer("num_kv_shared_layers", 0), 0, decoder.blocks())),
        window_(config_.count("sliding_window", is_unified ? 1024 : 512)),
        usual_(decoder.attention),
        width_(decoder.mlp.width),
        has_experts_(!is_unified && config_.flag("enable_moe_block", false)) {
    slides_.back() = false;
    constexpr const char* kInputs = "hidden_size_per_layer_input";
    if (!is_unified && !config_.is_null(kInputs) && config_.integer(kInputs, 256) != 0)
      input_width_ = count_head_features(config_, kInputs, 256);
  }

  void add_block(Index number) {
    BlockSpec& block = decoder_.model.blocks[number];
    if (number == 0 && input_width_ > 0)
      block.append(AddOp{kResidual, {.into = kTokenEmbedding, .replaces = true}});
    add_attention(block, number);
    const bool is_wide = number >= first_shared_ && config_.flag("use_double_wide_mlp", false);
    decoder_.mlp.width = (is_wide ? 2 : 1) * width_;
    const ResidualOp add{decoder_.norm(block, "post_feedforward_layernorm")};
    if (has_experts_) {
      add_experts(block);
      block.append(AddOp{kSublayerSum, add});
    } else {
      decoder_.add_mlp(block, "pre_feedforward_layernorm", add);
    }
    if (input_width_ > 0) add_per_layer_input(block, number);
    block.append(AddOp{
        kResidual, {.replaces = true, .factor = TensorShape{block.prefix + "layer_scalar", {1}}}});
  }

 private:
  void read_heads(Index number) {
    const bool slides = slides_[number];
    AttentionOp& op = decoder_.attention = usual_;
    const Fields own = layer_settings(decoder_, number, {"head_dim", "num_key_value_heads"});
    if (!slides && !config_.has("per_layer_config")) {
      op.head_size = count_head_features(config_, "global_head_dim", 512);
      if (keys_are_values(number))
        op.kv_heads = config_.count("num_global_key_value_heads", op.kv_heads);
    }
    op.value_size = op.head_size = count_head_features(own, "head_dim", op.head_size);
    op.kv_heads = own.count("num_key_value_heads", op.kv_heads);
    check_divides(config_, "num_global_key_value_heads", op.kv_heads, op.heads,
                  "'num_attention_heads'");
    op.score_scale = 1;
    op.window = slides ? window_ : 0;
    op.value_norm = decoder_.bare_norm(op.head_size);

    static const Json assumed = Json::parse(R"({"sliding_attention": {}, "full_attention":
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}})");
    const Fields ropes =
        config_.has("rope_parameters") ? config_.object("rope_parameters") : Fields(assumed, "");
    const char* kind = slides ? "sliding_attention" : "full_attention";
    if (!ropes.has(kind))
      mark_unsupported(config_, "rope_parameters", "lacks a kind of attention", decoder_.model);
    op.rope =
        read_rope(config_, "rope_parameters", ropes.object(kind), op.head_size, {}, decoder_.model);
  }

  [[nodiscard]] bool keys_are_values(Index number) const {
    return !slides_[number] && config_.flag("attention_k_eq_v", false);
  }

  /// Gives a block the keys and values of the last block of its kind that has its own.
  void share(AttentionOp& op, Index number) {
    op.kv_sharing = Sharing::kTakes;
    op.key_norm.reset();
    for (Index i = first_shared_ - 1; i >= 0; --i) {
      if (slides_[i] != slides_[number]) continue;
      auto& keeper = std::get<AttentionOp>(decoder_.model.blocks[i].sites.front().then);
      if (keeper.head_size != op.head_size || keeper.kv_heads != op.kv_heads) break;
      keeper.kv_sharing = Sharing::kKeeps;
      return;
    }
    throw config_.error("num_kv_shared_layers", "leaves a layer no keys to share", kWrongConfig);
  }

  void add_attention(BlockSpec& block, Index number) {
    read_heads(number);
    AttentionOp op = decoder_.attention_of(block);
    std::vector<LinearSpec> inputs = decoder_.inputs_of(op);
    if (keys_are_values(number)) inputs.pop_back();
    op.queries = RowSource::of_layer(0, inputs.front().rows);
    if (number >= first_shared_) {
      share(op, number);
      // The releases keep the unused layers, and engines fuse them with the queries'.
      std::erase_if(inputs, [&](const LinearSpec& each) {
        return !each.module.ends_with("q_proj") && !decoder_.has(each.weight());
      });
    } else {
      op.keys = RowSource::of_layer(1, inputs[1].rows);
      op.values = RowSource::of_layer(inputs.size() - 1, inputs[1].rows);
    }
    shardpress::add_attention(block, decoder_.input_norm(block), inputs, op, decoder_.output_of(op),
                              {decoder_.norm(block, "post_attention_layernorm")});
  }

  /// The dense MLP and the experts each have norms of their own, and meet in `kSublayerSum`.
  void add_experts(BlockSpec& block) const {
    const Index experts = config_.count("num_experts");
    MixtureSpec& mixture =
        decoder_.add_mixture(block,
                             {.expert = {config_.count("moe_intermediate_size"),
                                         {"", "gate_proj", "up_proj", "down_proj"}},
                              .experts = experts,
                              .rule = {.top_k = static_cast<int>(config_.count("top_k_experts"))},
                              .router = "router.proj"},
                             "pre_feedforward_layernorm_2");
    mixture.router_norm.emplace(decoder_.norm(block, "router.scale")).weight_suffix = "";
    mixture.logit_scale = static_cast<float>(1 / std::sqrt(decoder_.model.hidden));
    mixture.expert_scales = {block.prefix + "router.per_expert_scale", {experts}};
    mixture.into = kRouted;
    decoder_.add_mlp(
        block, "pre_feedforward_layernorm",
        ResidualOp{decoder_.norm(block, "post_feedforward_layernorm_1"), 1, kSublayerSum, true});
    block.await_experts();
    block.append(
        AddOp{kRouted, {decoder_.norm(block, "post_feedforward_layernorm_2"), 1, kSublayerSum}});
  }

  void add_per_layer_input(BlockSpec& block, Index number) const {
    Architecture& model = decoder_.model;
    const Index all = decoder_.blocks() * input_width_;
    const Index rows = config_.count("vocab_size_per_layer_input", 262144);
    if (rows < model.vocabulary)
      mark_unsupported(config_, "vocab_size_per_layer_input", "is less than 'vocab_size'", model);
    block.append(
        PerLayerInputOp{{decoder_.root + "embed_tokens_per_layer.weight", {rows, all}},
                        {decoder_.root + "per_layer_model_projection.weight", {all, model.hidden}},
                        decoder_.norm({decoder_.root}, "per_layer_projection_norm", input_width_),
                        number,
                        kSpare});
    block.sites.push_back({kResidual,
                           {},
                           {{block.prefix + "per_layer_input_gate", input_width_, model.hidden}},
                           ActivationOp{decoder_.activation, input_width_, {}, kSpare}});
    block.sites.push_back({kInner,
                           {},
                           {{block.prefix + "per_layer_projection", model.hidden, input_width_}},
                           ResidualOp{decoder_.norm(block, "post_per_layer_input_norm")}});
  }

  Decoder& decoder_;
  const Fields& config_;
  std::vector<bool> slides_;
  Index first_shared_;
  Index window_;
  AttentionOp usual_;
  Index width_;
  bool has_experts_;
  /// The features of each block's own embedding; 0 if there are none.
  Index input_width_ = 0;
};

template <bool IsUnified>
Architecture describe_gemma4(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  Decoder decoder(config, tensors,
                  {.default_context = IsUnified ? 262144 : 131072,
                   .default_vocabulary = 262144,
                   .default_heads = 8,
                   .default_kv_heads = 4,
                   .default_head_size = 256,
                   .default_tied = true,
                   .activation_key = "hidden_activation",
                   .default_activation = "gelu_pytorch_tanh",
                   .rope = {},
                   .qkv_bias = bias,
                   .output_bias = bias,
                   .head_norms = HeadNorms::kEach});
  Architecture& model = decoder.model;
  model.needs_start_token = true;
  model.embedding_scale = static_cast<float>(std::sqrt(model.hidden));
  model.logit_cap = read_cap(config, "final_logit_softcapping");
  Gemma4 gemma(decoder, IsUnified);
  for (Index i = 0; i < decoder.blocks(); ++i) gemma.add_block(i);
  return std::move(model);
}

}  // namespace

extern const Family kGemma4{
    .model_type = "gemma4", .describe = describe_gemma4<false>, .reads_layer_settings = true};
extern const Family kGemma4Unified{.model_type = "gemma4_unified",
                                   .describe = describe_gemma4<true>,
                                   .reads_layer_settings = true};

}  // namespace shardpress
