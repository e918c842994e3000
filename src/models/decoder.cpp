#include "models/decoder.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/strings.h"

namespace shardpress {
namespace {

struct NamedActivation {
  std::string_view name;
  Activation function;
};
constexpr std::array<NamedActivation, 9> kActivations{{{"silu", Activation::kSilu},
                                                       {"swish", Activation::kSilu},
                                                       {"gelu_new", Activation::kGeluTanh},
                                                       {"gelu_fast", Activation::kGeluTanh},
                                                       {"gelu_pytorch_tanh", Activation::kGeluTanh},
                                                       {"gelu", Activation::kGelu},
                                                       {"relu", Activation::kRelu},
                                                       {"relu2", Activation::kSquaredRelu},
                                                       {"sigmoid", Activation::kSigmoid}}};

// transformers has renamed these types of layer.
std::string current_type(const std::string& type) {
  if (type == "mamba") return "linear_attention";
  const bool is_full = type == "attention" || type == "indexed_attention" ||
                       type == "deepseek_sparse_attention" || type == "qwen_sparse_attention";
  return is_full ? "full_attention" : type;
}

AttentionOp read_heads(const Fields& config, Index hidden, const Variant& variant) {
  const Index heads = count_heads(config, "num_attention_heads", variant.default_heads);
  const Index kv_heads =
      config.is_null("num_key_value_heads")
          ? heads
          : config.count("num_key_value_heads", variant.default_kv_heads.value_or(heads));
  const Index size = variant.head_size_key == nullptr
                         ? 1
                         : count_head_features(config, variant.head_size_key,
                                               variant.default_head_size.value_or(hidden / heads));
  check_divides(config, "num_key_value_heads", kv_heads, heads, "'num_attention_heads'");
  if (size < 1) throw config.error("head_dim", fmt::format("comes to {}", size), kWrongConfig);
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_size = size,
          .score_scale = static_cast<float>(1 / std::sqrt(size))};
}

}  // namespace

void add_attention(BlockSpec& block, std::optional<NormSpec> norm, std::vector<LinearSpec> inputs,
                   AttentionOp attention, LinearSpec output, ResidualOp add) {
  if (!attention.queries.exists()) {
    const bool is_fused = inputs.size() == 1;
    std::size_t layer = is_fused ? 0 : inputs.size() - 3;
    Index first = 0;
    for (const auto& [rows, count] :
         {std::pair{&attention.queries, attention.heads * attention.head_size},
          {&attention.keys, attention.kv_heads * attention.head_size},
          {&attention.values, attention.kv_heads * attention.value_size}}) {
      *rows = is_fused ? RowSource::of_layer(0, count, std::exchange(first, first + count))
                       : RowSource::of_layer(layer++, count);
    }
  }
  std::optional<Producer> values;
  if (attention.values.exists() && !attention.value_norm) {
    values = {block.sites.size(), attention.is_latent ? attention.heads : 1, attention.value_size,
              attention.heads / attention.kv_heads};
  }
  block.sites.push_back({kResidual, std::move(norm), std::move(inputs), std::move(attention)});
  block.sites.push_back({kInner, {}, {std::move(output)}, std::move(add), values});
}

void add_mlp(BlockSpec& block, std::optional<NormSpec> norm, std::vector<LinearSpec> inputs,
             Activation function, LinearSpec output, Op last, Clamping clamping) {
  const bool is_gated = inputs.size() > 1 || inputs.front().rows != output.columns;
  const bool is_linear_in_up = is_gated && clamping.limit == 0 && clamping.up_offset == 0;
  const auto up = is_linear_in_up ? std::optional(Producer{block.sites.size()}) : std::nullopt;
  block.sites.push_back({kResidual, std::move(norm), std::move(inputs),
                         ActivationOp{function, output.columns, clamping}});
  block.sites.push_back({kInner, {}, {std::move(output)}, std::move(last), up});
}

Decoder::Decoder(const Fields& config, const TensorNames& tensors, const Variant& variant)
    : config_(config), tensors_(tensors), variant_(variant) {
  model.hidden = config.count("hidden_size", variant.default_hidden);
  attention = read_heads(config, model.hidden, variant);
  model.vocabulary = config.count("vocab_size", variant.default_vocabulary);
  model.context = config.count("max_position_embeddings", variant.default_context);
  const auto epsilon =
      static_cast<float>(config.number(variant.epsilon_key, variant.default_epsilon));
  if (variant.activation_key != nullptr)
    activation = read_activation(config, variant.activation_key, variant.default_activation, model);
  if (variant.rope) attention.rope = read_rope(config, attention.head_size, *variant.rope, model);
  root = locate_decoder(config, tensors, variant.names, variant.default_tied, model);
  model.final_norm = {root + variant.names.final_norm, model.hidden, epsilon, false,
                      variant.gain_offset};

  // transformers gives Kimi K2.5's blocks the name of its tower's when it saves them.
  block_stem_ = root + pick(root, {"layers.", "blocks."}, "0.input_layernorm.weight");
  blocks_ = variant.blocks
                ? *variant.blocks
                : count_blocks(config, "num_hidden_layers", tensors, variant.default_blocks);
  for (Index i = 0; i < blocks_; ++i)
    model.blocks.push_back({fmt::format("{}{}.", block_stem_, i)});
  if (variant.width_key != nullptr)
    mlp = {.width = config.count(variant.width_key, variant.default_width),
           .bias = variant.mlp_bias};
}

const char* Decoder::pick(const std::string& before, std::initializer_list<const char*> names,
                          const std::string& after) const {
  const auto* found =
      std::ranges::find_if(names, [&](const char* name) { return has(before + name + after); });
  return found == names.end() ? *names.begin() : *found;
}

NormSpec Decoder::norm(const BlockSpec& block, const std::string& name,
                       std::optional<Index> size) const {
  return {block.prefix + name, size.value_or(model.hidden), model.final_norm.epsilon, false,
          variant_.gain_offset};
}

std::optional<NormSpec> Decoder::input_norm(const BlockSpec& block, const char* name) const {
  return variant_.has_input_norms ? std::optional(norm(block, name)) : std::nullopt;
}

std::vector<bool> Decoder::blocks_of_type(const char* key, const char* chosen, const char* other,
                                          const std::function<bool(Index)>& by_default) {
  const std::vector<std::string> types = config_.texts(key);
  const Index surplus = std::ssize(types) - blocks_;
  if (!types.empty() && (surplus < 0 || surplus > config_.integer("num_nextn_predict_layers", 0)) &&
      surplus != 0)
    throw config_.error(key, "does not have one entry for each layer", kWrongConfig);
  std::vector<bool> are_chosen;
  for (Index i = 0; i < blocks_; ++i) {
    are_chosen.push_back(types.empty() ? by_default(i) : current_type(types[i]) == chosen);
    if (!types.empty() && !are_chosen.back() && current_type(types[i]) != other)
      mark_unsupported(config_, key, "holds '" + types[i] + "'", model);
  }
  return are_chosen;
}

std::vector<bool> Decoder::sliding_blocks(const std::function<bool(Index)>& by_default) {
  return blocks_of_type("layer_types", "sliding_attention", "full_attention", by_default);
}

std::vector<bool> Decoder::sparse_blocks(const std::function<bool(Index)>& by_default) {
  return blocks_of_type("mlp_layer_types", "sparse", "dense", by_default);
}

void Decoder::assume(const char* key, bool value) {
  if (config_.flag(key, value) != value)
    mark_unsupported(config_, key, value ? "is false" : "is true", model);
}

void Decoder::assume(const char* key, const char* value) {
  if (const std::string found = config_.text(key, value); found != value)
    mark_unsupported(config_, key, "is '" + found + "'", model);
}

AttentionOp Decoder::attention_of(const BlockSpec& block, const char* module) const {
  AttentionOp op = attention;
  op.module = block.prefix + module;
  if (variant_.head_norms == HeadNorms::kNone) return op;
  const bool spans = variant_.head_norms == HeadNorms::kAcross;
  op.query_norm =
      norm(block, std::string(module) + ".q_norm", (spans ? op.heads : 1) * op.head_size);
  op.key_norm =
      norm(block, std::string(module) + ".k_norm", (spans ? op.kv_heads : 1) * op.head_size);
  return op;
}

std::vector<LinearSpec> Decoder::inputs_of(const AttentionOp& op) const {
  const auto input = [&](const char* name, Index heads) {
    return LinearSpec{op.module + name, heads * op.head_size, model.hidden, variant_.qkv_bias};
  };
  return {input(".q_proj", (variant_.gated_queries ? 2 : 1) * op.heads),
          input(".k_proj", op.kv_heads), input(".v_proj", op.kv_heads)};
}

LinearSpec Decoder::output_of(const AttentionOp& op) const {
  return {op.module + ".o_proj", model.hidden, op.heads * op.value_size, variant_.output_bias};
}

void Decoder::add_attention(BlockSpec& block, AttentionOp op, std::vector<LinearSpec> further,
                            const std::optional<ResidualOp>& own) const {
  if (variant_.gated_queries) {
    const Index size = op.head_size;
    op.queries = RowSource::of_layer(further.size(), op.heads * size).in_runs(size, 2 * size);
    op.gates = RowSource::of_layer(further.size(), op.heads * size, size).in_runs(size, 2 * size);
    op.keys = RowSource::of_layer(further.size() + 1, op.kv_heads * size);
    op.values = RowSource::of_layer(further.size() + 2, op.kv_heads * size);
  }
  std::ranges::move(inputs_of(op), std::back_inserter(further));
  shardpress::add_attention(block, input_norm(block), std::move(further), op, output_of(op),
                            own.value_or(add));
}

void Decoder::add_shaped_mlp(BlockSpec& block, std::optional<NormSpec> norm,
                             const std::string& prefix, const MlpShape& shape, Index features,
                             Op last) const {
  const auto [module, gate, up, down] = shape.names;
  std::vector<LinearSpec> inputs;
  if (gate != nullptr)
    inputs.push_back({prefix + gate, (up != nullptr ? 1 : 2) * shape.width, features, shape.bias});
  if (up != nullptr) inputs.push_back({prefix + up, shape.width, features, shape.bias});
  shardpress::add_mlp(block, std::move(norm), std::move(inputs), activation,
                      {prefix + down, features, shape.width, shape.bias}, std::move(last),
                      shape.clamping);
}

void Decoder::add_mlp(BlockSpec& block, const char* norm_name,
                      const std::optional<ResidualOp>& own) const {
  add_shaped_mlp(block, input_norm(block, norm_name), block.prefix + mlp.names.mixture + ".", mlp,
                 model.hidden, own.value_or(add));
}

void Decoder::check_mixture(const MixtureShape& shape) const {
  // Counted over all blocks, or a few tensors could have the square of their number described.
  const auto is_mixed = [](const BlockSpec& block) { return block.mixture.has_value(); };
  if ((std::ranges::count_if(model.blocks, is_mixed) + 1) * shape.experts > tensors_.count) {
    throw config_.error(
        "model_type",
        fmt::format("calls for {} experts, and the weights hold fewer", shape.experts),
        kWrongConfig);
  }
  const RouterRule& rule = shape.rule;
  if (shape.experts % rule.groups != 0 || rule.kept_groups > rule.groups) {
    throw config_.error("n_group", "does not divide the experts, or is less than 'topk_group'",
                        kWrongConfig);
  }
  if (rule.top_k > shape.experts / rule.groups * rule.kept_groups) {
    throw config_.error("num_experts_per_tok", "exceeds the experts that can be chosen",
                        kWrongConfig);
  }
}

MixtureSpec& Decoder::add_mixture(BlockSpec& block, const MixtureShape& shape,
                                  const char* norm_name) const {
  check_mixture(shape);
  const std::string module = shape.expert.names.mixture;
  const std::string prefix = block.prefix + (module.empty() ? "" : module + ".");
  MixtureSpec& mixture =
      block.mixture.emplace(MixtureSpec{.position = block.sites.size(),
                                        .norm = input_norm(block, norm_name),
                                        .router = prefix + shape.router + ".weight",
                                        .rule = shape.rule,
                                        .into = add.into});
  mixture.rule.scale *= add.scale;
  if (shape.bias != nullptr) mixture.bias = {prefix + shape.bias, {shape.experts}};
  if (shape.shared.width > 0) {
    ResidualOp own = add;
    if (shape.shared_gate != nullptr) own.gate = kSpare;
    add_shaped_mlp(block, mixture.norm, prefix + shape.shared.names.mixture + ".", shape.shared,
                   model.hidden, own);
    if (own.gate) {
      Site& site = block.sites[mixture.position];
      site.linears.insert(site.linears.begin(), {prefix + shape.shared_gate, 1, model.hidden});
      site.stored[0] = *own.gate;
    }
  }
  mixture.experts.resize(shape.experts);
  for (Index i = 0; i < shape.experts; ++i) {
    BlockSpec& expert = mixture.experts[i] = {fmt::format("{}experts.{}.", prefix, i), true};
    add_shaped_mlp(expert, {}, expert.prefix, shape.expert, shape.features.value_or(model.hidden),
                   StoreOp());
    expert.sites.back().stored[0] = kResidual;
  }
  return mixture;
}

bool Decoder::predicts_by(const PredictionNames& names) const {
  return tensors_.with_prediction_layer &&
         std::ranges::all_of(std::array{names.projection, names.embedding_norm, names.hidden_norm},
                             [&](const std::string& module) { return has(module + ".weight"); });
}

BlockSpec* Decoder::add_prediction_block(const PredictionNames& names) {
  if (!predicts_by(names)) return nullptr;
  BlockSpec& block = model.blocks.emplace_back(BlockSpec{names.prefix});
  if (names.follows_final_norm)
    block.append(AddOp{kResidual, {.norm = model.final_norm, .replaces = true}});
  block.append(
      PredictionInputOp{norm({}, names.embedding_norm), norm({}, names.hidden_norm), kSpare});
  block.sites.push_back({.input = kSpare,
                         .linears = {{names.projection, model.hidden, 2 * model.hidden}},
                         .then = ResidualOp{.replaces = true}});
  return &block;
}

PredictionNames Decoder::one_more_block() const {
  return {fmt::format("{}{}.", block_stem_, blocks_)};
}

MixtureShape read_deepseek_mixture(Decoder& decoder, const MixtureDefaults& defaults) {
  const Fields& config = decoder.config();
  decoder.assume("topk_method", "noaux_tc");
  const auto count = [&](const char* key, const char* alias, Index fallback) {
    return static_cast<int>(config.count(key, config.count(alias, fallback)));
  };
  const Index width = config.count("moe_intermediate_size", defaults.width);
  const std::string shared = key_or_alias(config, "n_shared_experts", "num_shared_experts");
  const std::string normalizes = key_or_alias(config, "norm_topk_prob", "moe_renormalize");
  return {
      .expert = {width},
      .experts = count("n_routed_experts", "num_local_experts",
                       config.count("num_experts", defaults.experts)),
      .rule = {.top_k = count("num_experts_per_tok", "num_experts_per_token", defaults.top_k),
               .scoring = Scoring::kSigmoid,
               .groups = count("n_group", "num_expert_group", defaults.groups),
               .kept_groups = static_cast<int>(config.count("topk_group", defaults.kept_groups)),
               .normalizes = config.flag(normalizes, !config.is_null(normalizes)),
               .scale = static_cast<float>(config.number("routed_scaling_factor", defaults.scale))},
      .shared = shared_experts(
          config.is_null(shared) ? 0 : width * count_shared_experts(config, shared, 1)),
      .bias = "gate.e_score_correction_bias"};
}

Activation read_activation(const Fields& config, const std::string& key,
                           const std::string& fallback, Architecture& model) {
  const std::string name = config.text(key, fallback);
  const auto* found = std::ranges::find(kActivations, name, &NamedActivation::name);
  if (found != kActivations.end()) return found->function;
  mark_unsupported(config, key, "is '" + name + "'", model);
  return {};
}

Index read_window(const Fields& config) {
  constexpr Index kDefaultWindow = 4096;
  return config.is_null("sliding_window") ? 0 : config.count("sliding_window", kDefaultWindow);
}

float read_cap(const Fields& config, const char* key, double fallback) {
  return config.is_null(key) ? 0 : static_cast<float>(config.positive(key, fallback));
}

Clamping read_offset_swiglu(const Fields& config) {
  return {.limit = read_cap(config, "swiglu_limit", 7),
          .alpha = static_cast<float>(config.positive("swiglu_alpha", 1.702)),
          .up_offset = 1};
}

Fields layer_settings(Decoder& decoder, Index block,
                      std::initializer_list<std::string_view> known) {
  const Fields all = decoder.config().object("per_layer_config");
  // transformers pads the numbers with zeros.
  std::string key = std::to_string(block);
  for (std::string padded = key; padded.size() < 5; padded.insert(0, "0")) {
    if (all.has(padded)) key = padded;
  }
  Fields own = all.object(key);
  for (const std::string& setting : own.keys()) {
    if (std::ranges::count(known, setting) == 0)
      mark_unsupported(own, setting, "differs from layer to layer", decoder.model);
  }
  return own;
}

std::vector<double> numbers_by_block(const Decoder& decoder, const char* key) {
  std::vector<double> numbers = decoder.config().numbers(key);
  if (numbers.empty() || std::ssize(numbers) >= decoder.blocks()) return numbers;
  throw decoder.config().error(key, "does not have one entry for each layer", kWrongConfig);
}

void check_divides(const Fields& config, const std::string& key, Index divisor, Index count,
                   const char* what) {
  if (count % divisor != 0)
    throw config.error(key, fmt::format("does not divide {}", what), kWrongConfig);
}

std::string key_or_alias(const Fields& config, const char* key, const char* alias) {
  return config.has(alias) ? alias : key;
}

Index count_blocks(const Fields& config, const std::string& key, const TensorNames& tensors,
                   std::optional<Index> fallback) {
  const Index blocks = config.count_up_to(limits::kBlocks, "blocks", key, fallback);
  if (blocks > tensors.count) {
    throw config.error(
        key,
        fmt::format("is {}, but the weights hold {}", blocks, counted(tensors.count, "tensor")),
        kWrongConfig);
  }
  return blocks;
}

Index count_heads(const Fields& config, const std::string& key, std::optional<Index> fallback) {
  return config.count_up_to(limits::kHeads, "heads", key, fallback);
}

Index count_head_features(const Fields& config, const std::string& key, Index fallback) {
  return config.count_up_to(limits::kHeadSize, "features in a head", key, fallback);
}

Index count_shared_experts(const Fields& config, const std::string& key, Index fallback) {
  const Index count = config.integer(key, fallback);
  config.check_limit(key, count, limits::kSharedExperts, "shared experts");
  return count;
}

}  // namespace shardpress
