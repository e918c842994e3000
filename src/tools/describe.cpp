#include "tools/describe.h"

#include <map>
#include <set>

#include "models/fused_experts.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

// A description takes from a checkpoint which of a family's spellings it has. These are the
// releases': DeepSeek-V4 has names of its own, and a wrapper puts its language model one level
// down.
Architecture describe_as_released(const Fields& config) {
  TensorNames names{.contains = [](const std::string& name) { return name == "embed.weight"; },
                    .count = limits::kTensors / 3};
  Architecture model = describe_architecture(config, names);
  if (!config.has_content("text_config")) return model;
  const std::string_view embedding = model.embedding;
  const ShapesByName shapes{
      {"model.language_model" + std::string(embedding.substr(embedding.find('.'))),
       {model.vocabulary, model.hidden}}};
  names.shapes = &shapes;
  return describe_architecture(config, names);
}

/// The roles of the tensors that are not linear layers' weights.
class Roles {
 public:
  explicit Roles(const Architecture& model) {
    roles_[model.head] = "head";
    roles_[model.embedding] = "embedding";
    if (model.position_embedding) roles_[*model.position_embedding] = "position_embedding";
    add(model.final_norm);
    for (const BlockSpec& block : model.blocks) {
      for (const NormSpec* norm : block.parts().norms) add(*norm);
      for (const Site& site : block.sites) {
        if (const auto* scan = std::get_if<ScanOp>(&site.then)) add(*scan);
      }
      for (const ValueOp* op : block.value_ops()) add(*op);
      if (block.mixture) add(*block.mixture);
    }
  }

  [[nodiscard]] std::string_view of(const TensorShape& tensor) const {
    if (const auto found = roles_.find(tensor.name); found != roles_.end()) return found->second;
    return tensor.shape.size() == 1 ? "bias" : "matrix";
  }

 private:
  void add(const std::optional<TensorShape>& tensor, std::string_view role) {
    if (tensor) roles_[tensor->name] = role;
  }
  void add(const NormSpec& norm) {
    roles_[norm.weight()] = norm.gain_offset == 0 ? "gain" : "gain_less_one";
  }
  void add(const ScanOp& scan) {
    add(scan.log_rates, "log_decay_rate");
    add(scan.decay_bias, "step_bias");
    add(scan.skips, "gain");
  }
  void add(const ValueOp& op) {
    if (const auto* sum = std::get_if<AddOp>(&op)) add(sum->how.factor, "gain");
    if (const auto* input = std::get_if<PerLayerInputOp>(&op)) add(input->table, "embedding");
    const auto* read = std::get_if<ReadStreamsOp>(&op);
    if (read == nullptr) return;
    if (const auto* mixer = std::get_if<ReadStreamsOp::Sinkhorn>(&read->mixer))
      add(mixer->scales, "gain");
  }
  void add(const MixtureSpec& mixture) {
    roles_[mixture.router] = "router";
    add(mixture.bias,
        mixture.rule.scoring == Scoring::kSoftmax ? "probability_bias" : "score_bias");
    add(mixture.expert_scales, "gain");
  }

  std::map<std::string, std::string_view> roles_;
};

std::vector<DescribedTensor> linear_weights(const Architecture& model) {
  std::vector<DescribedTensor> tensors;
  Index number = 0;
  for (const BlockSpec* block : model.blocks_and_experts()) {
    for (const Site& site : block->sites) {
      for (const LinearSpec& linear : site.linears) {
        const bool is_usual = !linear.transposed && is_block_linear(linear.weight()) &&
                              !is_dense_by_custom(linear.module);
        tensors.push_back({linear.weight(), linear.stored_shape(),
                           is_usual ? "linear" : "dense_linear", linear.columns, number});
      }
      ++number;
    }
  }
  return tensors;
}

void fuse_experts_for_loading(const Fields& config, std::vector<DescribedTensor>& tensors) {
  ShapesByName shapes;
  for (const DescribedTensor& tensor : tensors) shapes[tensor.name] = tensor.shape;
  std::set<std::string> parts;
  for (const FusedMixture& mixture : find_fused_mixtures(config, shapes)) {
    for (const FusedTensor& fused : mixture.loadable) {
      for (std::string& part : fused.parts()) parts.insert(std::move(part));
      tensors.push_back(fused.holds_biases() ? DescribedTensor{fused.name, fused.shape, "bias"}
                                             : DescribedTensor{fused.name, fused.shape, "experts",
                                                               fused.part_columns()});
    }
  }
  std::erase_if(tensors, [&](const DescribedTensor& each) { return parts.contains(each.name); });
}

}  // namespace

ConfigDescription describe_config(const Fields& config) {
  if (const std::optional<InputError> reason = why_undescribed(config)) throw InputError(*reason);
  const Architecture model = describe_as_released(config);
  for (const BlockSpec& block : model.blocks) {
    for (const ValueOp* op : block.value_ops()) {
      if (!std::holds_alternative<NgramLookUpOp>(*op)) continue;
      throw text_config(config).error("ple_layer_ids",
                                      "asks for n-gram tables, whose sizes only their files tell",
                                      "remove the key, or run `shardpress inspect` on the weights");
    }
  }
  ConfigDescription found{model.vocabulary, linear_weights(model)};
  if (model.cannot_run) found.cannot_run = model.cannot_run->what();
  const Roles roles(model);
  // Several ops may read one tensor.
  std::set<std::string> listed;
  for (const TensorShape& tensor : model.other_tensors()) {
    if (listed.insert(tensor.name).second)
      found.tensors.push_back({tensor.name, tensor.shape, roles.of(tensor)});
  }
  for (const TensorShape& table : model.integer_tensors()) {
    found.tensors.push_back(
        {table.name, table.shape, "hash_table", std::ssize(model.mixture()->experts)});
  }
  fuse_experts_for_loading(config, found.tensors);
  std::ranges::sort(found.tensors, comes_before, &DescribedTensor::name);
  return found;
}

}  // namespace shardpress
