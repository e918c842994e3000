#include "models/scan_layers.h"

namespace shardpress {

void add_gated_delta_net(Decoder& decoder, BlockSpec& block, bool is_fused, Activation gate) {
  const Fields& config = decoder.config();
  const Index heads = count_heads(config, "linear_num_value_heads", 32);
  const Index key_heads = count_heads(config, "linear_num_key_heads", 16);
  check_divides(config, "linear_num_key_heads", key_heads, heads, "'linear_num_value_heads'");
  const Index key_size = count_head_features(config, "linear_key_head_dim", 128);
  const Index value_size = count_head_features(config, "linear_value_head_dim", 128);
  const Index keys = key_heads * key_size;
  const Index values = heads * value_size;
  const std::string prefix = block.prefix + "linear_attn.";
  const TensorShape filters{
      prefix + "conv1d.weight",
      {2 * keys + values, 1, count_head_features(config, "linear_conv_kernel_dim", 4)}};
  ScanOp op{.heads = heads,
            .key_heads = key_heads,
            .queries = {RowSource::of_layer(0, keys), {filters}},
            .keys = {RowSource::of_layer(0, keys, keys), {filters, {}, keys}},
            .values = {RowSource::of_layer(0, values, 2 * keys), {filters, {}, 2 * keys}},
            .activation = decoder.activation,
            .decays = RowSource::of_layer(3, heads),
            .decay_bias = {prefix + "dt_bias", {heads}},
            .log_rates = {prefix + "A_log", {heads}},
            .strengths = RowSource::of_layer(2, heads),
            .norm = NormSpec{prefix + "norm", value_size, decoder.model.final_norm.epsilon},
            .gates = RowSource::of_layer(1, values),
            .gate_function = gate};
  const Index hidden = decoder.model.hidden;
  std::vector<LinearSpec> inputs{{prefix + "in_proj_qkv", 2 * keys + values, hidden},
                                 {prefix + "in_proj_z", values, hidden},
                                 {prefix + "in_proj_b", heads, hidden},
                                 {prefix + "in_proj_a", heads, hidden}};
  if (is_fused) {
    inputs = {{prefix + "in_proj_qkvz", 2 * (keys + values), hidden},
              {prefix + "in_proj_ba", 2 * heads, hidden}};
    const auto interleave = [&](std::size_t layer, std::initializer_list<RowSource*> parts) {
      Index first = 0;
      for (RowSource* part : parts) {
        const Index run = part->count / key_heads;
        *part = RowSource::of_layer(layer, part->count, std::exchange(first, first + run))
                    .in_runs(run, inputs[layer].rows / key_heads);
      }
    };
    interleave(0, {&op.queries.rows, &op.keys.rows, &op.values.rows, &op.gates});
    interleave(1, {&op.strengths, &op.decays});
  }
  block.sites.push_back({kResidual, decoder.input_norm(block), std::move(inputs), std::move(op)});
  block.sites.push_back({kInner, {}, {{prefix + "out_proj", hidden, values}}, decoder.add});
}

KdaShape::KdaShape(const Fields& config, Index default_heads)
    : heads(count_heads(config.object("linear_attn_config"), "num_heads",
                        count_heads(config, "linear_num_heads", default_heads))),
      head_size(count_head_features(config.object("linear_attn_config"), "head_dim",
                                    count_head_features(config, "linear_head_dim", 128))),
      taps(count_head_features(config.object("linear_attn_config"), "short_conv_kernel_size",
                               count_head_features(config, "linear_conv_kernel_dim", 4))) {}

void add_kimi_delta_attention(const Decoder& decoder, BlockSpec& block, const KdaShape& shape) {
  const std::string prefix = block.prefix + "self_attn.";
  const Index hidden = decoder.model.hidden;
  const Index size = shape.head_size;
  const Index features = shape.heads * size;
  // The decays and the gates each pass a bottleneck, so all else waits in values.
  Site first{.norm = decoder.input_norm(block), .then = StoreOp()};
  ValueId next = kSpare;
  const auto convolved = [&](const std::string& name) {
    return ScanOp::Convolved{first.store({prefix + name + "_proj", features, hidden}, next++),
                             {{prefix + name + "_conv1d.weight", {features, 1, shape.taps}}}};
  };
  ScanOp op{.heads = shape.heads,
            .key_heads = shape.heads,
            .queries = convolved("q"),
            .keys = convolved("k"),
            .values = convolved("v"),
            .activation = decoder.activation,
            .decay_bias = {prefix + "dt_bias", {features}},
            .log_rates = {prefix + "A_log", shape.rates},
            .decay_rule = shape.decay_rule,
            .strengths = first.store({prefix + "b_proj", shape.heads, hidden}, next++),
            .norm = decoder.norm(block, "self_attn.o_norm", size),
            .gates = RowSource::of_layer(0, features),
            .gate_function = Activation::kSigmoid};
  first.store({prefix + "f_a_proj", size, hidden}, next);
  first.store({prefix + "g_a_proj", size, hidden}, next + 1);
  block.sites.push_back(std::move(first));
  block.sites.push_back({.input = next, .then = StoreOp()});
  op.decays = block.sites.back().store({prefix + "f_b_proj", features, size}, next + 2);
  block.sites.push_back({next + 1, {}, {{prefix + "g_b_proj", features, size}}, std::move(op)});
  block.sites.push_back({kInner, {}, {{prefix + "o_proj", hidden, features}}, decoder.add});
}

void add_mamba(const Decoder& decoder, BlockSpec& block, const NormSpec& norm, const char* module,
               const MambaShape& shape) {
  const std::string prefix = block.prefix + module + ".";
  const Index hidden = decoder.model.hidden;
  const Index values = shape.heads * shape.head_size;
  const Index keys = shape.groups * shape.state;
  const Index channels = values + 2 * keys;
  // The one layer gives the gates, what is convolved, and the steps.
  const auto convolved = [&](Index count, Index first) {
    ScanOp::Convolved input{RowSource::of_layer(0, count, values + first),
                            {{prefix + "conv1d.weight", {channels, 1, shape.taps}}, {}, first}};
    if (shape.has_convolution_bias) input.convolution.bias = {prefix + "conv1d.bias", {channels}};
    return input;
  };
  block.sites.push_back(
      {kResidual,
       norm,
       {{prefix + "in_proj", values + channels + shape.heads, hidden, shape.has_bias}},
       ScanOp{.heads = shape.heads,
              .key_heads = shape.groups,
              .queries = convolved(keys, values + keys),
              .keys = convolved(keys, values),
              .values = convolved(values, 0),
              .activation = shape.activation,
              .decays = RowSource::of_layer(0, shape.heads, values + channels),
              .decay_bias = {prefix + "dt_bias", {shape.heads}},
              .log_rates = {prefix + "A_log", {shape.heads}},
              .decay_rule = shape.decay_rule,
              .skips = TensorShape{prefix + "D", {shape.heads}},
              .gates = RowSource::of_layer(0, values),
              .output = kScanned}});
  block.sites.push_back({kScanned,
                         NormSpec{.module = prefix + "norm",
                                  .size = values,
                                  .epsilon = norm.epsilon,
                                  .groups = shape.norm_groups},
                         {{prefix + "out_proj", hidden, values, shape.has_bias}},
                         decoder.add});
}

DecayRule read_step_limits(const Fields& config, const std::string& key) {
  const std::vector<double> bounds = config.numbers(key);
  if (bounds.empty()) return {};
  if (bounds.size() != 2) throw config.error(key, "is not a pair", kWrongConfig);
  return {static_cast<float>(bounds[0]), static_cast<float>(std::min(bounds[1], 3e38))};
}

}  // namespace shardpress
