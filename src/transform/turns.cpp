#include "transform/turns.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/regex.h"

namespace shardpress {
namespace {

/// The tensors whose outputs a multimodal model puts among the tokens' embeddings.
struct KnownProjector {
  std::string_view wrapper;
  const char* modules;
};

constexpr const char* kQwenMergers = R"(visual\.(merger|deepstack_merger_list\.\d+)\.linear_fc2)";
constexpr const char* kLlavaProjector = R"(multi_modal_projector\.linear_2)";
constexpr const char* kConnector = R"(connector\.modality_projection\.proj)";
constexpr auto kProjectors = std::to_array<KnownProjector>({
    {"glm5_next", R"(visual\.merger\.down_proj)"},
    {"idefics3", kConnector},
    {"kimi_k25", R"(mm_projector\.proj\.2)"},
    {"llama4", R"(multi_modal_projector\.linear_1)"},
    {"llava", kLlavaProjector},
    {"minimax_m3_vl", R"(patch_merge_mlp\.linear_2)"},
    {"mistral3", kLlavaProjector},
    {"qwen2_5_vl", R"(visual\.merger\.mlp\.2)"},
    {"qwen3_5", kQwenMergers},
    {"qwen3_5_moe", kQwenMergers},
    {"qwen3_vl", kQwenMergers},
    {"qwen3_vl_moe", kQwenMergers},
    {"smolvlm", kConnector},
    {"step3p7", "vit_large_projector"},
});

using Gains = std::vector<Gain>;

class TurnFinder {
 public:
  explicit TurnFinder(const StoredModel& model) : model_(model), spec_(model.architecture()) {}

  Turns find() && {
    if (spec_.cannot_run) throw InputError(*spec_.cannot_run);
    if (!predicts_tokens(model_.checkpoint().config()))
      refuse("its outputs are no logits, and would be rotated too");
    for (const BlockSpec& block : spec_.blocks) add_block(block);
    const auto [embedding, head] =
        spec_.tied.value_or(Architecture::Untied{spec_.embedding, spec_.head});
    turns_.tensors[embedding].reads = {{}};
    turns_.tensors[head].reads = {spec_.has_final_norm ? fold(spec_.final_norm) : Gains()};
    add_undescribed();
    return std::move(turns_);
  }

 private:
  [[noreturn]] void refuse(const std::string& why) const {
    throw InputError(model_.checkpoint().folder(),
                     fmt::format("a '{}' model cannot be rotated: {}", spec_.family, why),
                     "remove 'rotate'");
  }

  Gains fold(const std::optional<NormSpec>& norm) {
    if (!norm || norm->is_bare()) return {};
    if (norm->centered) refuse(norm->module + " is a LayerNorm, which subtracts the mean");
    if (norm->size != spec_.hidden || norm->groups > 1)
      refuse(norm->module + " does not take one residual stream at a time");
    turns_.folded[norm->weight()] = norm->gain_offset;
    return {{norm->weight(), norm->gain_offset}};
  }

  void add_writer(const LinearSpec& linear) {
    turns_.tensors[linear.weight()].writes = true;
    if (linear.has_bias) turns_.tensors[linear.bias()].writes = true;
  }

  void check_addition(const ResidualOp& add) const {
    if (!add.norm || add.norm->is_bare()) return;
    refuse(add.norm->module + " scales each feature of a sublayer's output, after its last layer");
  }

  void add_op(const AddOp& op) {
    // A prediction layer begins with the model's final norm.
    if (op.how.norm && op.how.norm->module == spec_.final_norm.module) {
      pending_ = fold(op.how.norm);
      pending_.front().is_relative = true;
    } else {
      check_addition(op.how);
    }
  }

  void add_op(const ReadStreamsOp& op) {
    const auto* mixer = std::get_if<ReadStreamsOp::Sinkhorn>(&op.mixer);
    if (mixer == nullptr) refuse("it mixes its residual streams feature by feature");
    turns_.tensors[mixer->projection.name].reads.resize(op.streams);
  }

  void add_op(const PredictionInputOp& op) {
    Gains hidden = fold(op.hidden_norm);
    std::ranges::move(std::exchange(pending_, {}), std::back_inserter(hidden));
    inputs_[op.into] = {fold(op.embedding_norm)};
    inputs_[op.streams_into].push_back(std::move(hidden));
  }

  static void add_op(const WriteStreamsOp& /*op*/) {}
  void add_op(const PerLayerInputOp& op) const { refuse("it has the table " + op.table.name); }
  void add_op(const NgramLookUpOp& /*op*/) const { refuse("it has embeddings of n-grams"); }

  void add_site(const Site& site) {
    for (const LinearSpec& linear : site.linears) {
      if (site.input == kResidual) turns_.tensors[linear.weight()].reads = {fold(site.norm)};
      if (inputs_.contains(site.input)) turns_.tensors[linear.weight()].reads = inputs_[site.input];
    }
    // Later sites may use the value for something else.
    inputs_.erase(site.input);
    if (const auto* add = std::get_if<ResidualOp>(&site.then)) {
      check_addition(*add);
      add_writer(site.linears.back());
    }
  }

  // A gate for each feature does not commute with a rotation of the head.
  void add_value_heads(const Site& first, const Site& last) {
    const auto* op = std::get_if<AttentionOp>(&first.then);
    if (op == nullptr || op->gates.count > op->heads || op->pooled) return;
    const LinearSpec& linear = first.linears.back();
    const RowSource& rows = op->values;
    std::vector<Range> heads;
    for (Index head = 0; head < op->kv_heads; ++head) {
      const Index begin = rows.first + head * (rows.run > 0 ? rows.step : op->value_size);
      heads.push_back({begin, begin + op->value_size});
    }
    turns_.tensors[linear.weight()].heads = heads;
    if (linear.has_bias) turns_.tensors[linear.bias()].heads = heads;
    turns_.tensors[last.linears.back().weight()].reads_heads = op->value_size;
  }

  void add_mixture(const MixtureSpec& mixture) {
    const Gains gains = fold(mixture.norm);
    turns_.tensors[mixture.router].reads = {mixture.router_norm ? fold(mixture.router_norm)
                                                                : gains};
    if (mixture.is_latent) return;
    for (const BlockSpec& expert : mixture.experts) {
      for (const LinearSpec& linear : expert.sites.front().linears)
        turns_.tensors[linear.weight()].reads = {gains};
      add_writer(expert.sites.back().linears.back());
    }
  }

  void add_block(const BlockSpec& block) {
    for (const ValueOp* op : block.value_ops())
      std::visit([this](const auto& each) { this->add_op(each); }, *op);
    for (const Site& site : block.sites) {
      add_site(site);
      if (site.producer) add_value_heads(block.sites[site.producer->site], site);
    }
    if (block.mixture) add_mixture(*block.mixture);
  }

  /// The tensors that the forward pass does not read, and that have a side which could be the
  /// residual stream's.
  [[nodiscard]] std::vector<const LogicalTensor*> list_undescribed() const {
    std::set<std::string> known;
    for (const LinearSpec* linear : spec_.linears()) known.insert(linear->weight());
    for (const TensorShape& tensor : spec_.other_tensors()) known.insert(tensor.name);
    std::vector<const LogicalTensor*> tensors;
    for (const auto& [name, tensor] : model_.logical().tensors()) {
      const auto fits = [&](Index side) { return side > 0 && side % spec_.hidden == 0; };
      if (!known.contains(name) && tensor.form != LogicalTensor::Form::kFused &&
          float_type_of(tensor.dtype) && std::ranges::any_of(tensor.shape, fits))
        tensors.push_back(&tensor);
    }
    return tensors;
  }

  [[noreturn]] void refuse_tensor(const LogicalTensor& tensor) const {
    refuse(fmt::format("it is not known whether tensor '{}' reads or writes the residual stream",
                       tensor.name));
  }

  void add_towers(const std::vector<const LogicalTensor*>& tensors) {
    if (tensors.empty()) return;
    const auto* known = std::ranges::find(kProjectors, spec_.family, &KnownProjector::wrapper);
    if (known == kProjectors.end()) refuse_tensor(*tensors.front());
    const Regex last_layer(fmt::format(R"((^|\.){}\.(weight|bias)$)", known->modules), "rotate");
    bool is_found = false;
    for (const LogicalTensor* tensor : tensors) {
      if (tensor->shape.front() != spec_.hidden || !last_layer.find(tensor->name)) continue;
      turns_.tensors[tensor->name].writes = is_found = true;
    }
    if (!is_found) refuse("its projector does not have the usual names");
  }

  // A prediction layer may have copies of the model's tables, and a last norm of its own.
  void add_prediction_ends(const std::vector<const LogicalTensor*>& tensors) {
    const LogicalTensor* head = nullptr;
    std::optional<NormSpec> norm;
    for (const LogicalTensor* tensor : tensors) {
      const std::string& name = tensor->name;
      const bool is_table = tensor->shape == std::vector{spec_.vocabulary, spec_.hidden};
      if (is_table && name.find("emb") != name.npos) {
        turns_.tensors[name].reads = {{}};
      } else if (is_table && head == nullptr) {
        head = tensor;
      } else if (name.ends_with("hc_head_fn")) {
        turns_.tensors[name].reads.resize(tensor->shape.back() / spec_.hidden);
      } else if (!norm && name.ends_with("norm.weight") && tensor->elements() == spec_.hidden) {
        norm.emplace(spec_.final_norm).module = tensor->module();
      } else {
        refuse_tensor(*tensor);
      }
    }
    if (head != nullptr) {
      turns_.tensors[head->name].reads = {fold(norm.value_or(spec_.final_norm))};
    } else if (norm) {
      turns_.before_shared_head = {norm->weight(), norm->gain_offset};
    }
  }

  void add_undescribed() {
    const std::span further = std::span(spec_.blocks).subspan(model_.main_blocks().size());
    const std::string root =
        spec_.final_norm.module.substr(0, spec_.final_norm.module.rfind('.') + 1);
    std::vector<const LogicalTensor*> in_towers;
    std::vector<const LogicalTensor*> in_prediction;
    for (const LogicalTensor* tensor : list_undescribed()) {
      const std::string& name = tensor->name;
      const auto holds = [&](const BlockSpec& block) { return name.starts_with(block.prefix); };
      if (std::ranges::any_of(further, holds) || (!further.empty() && is_in_draft_head(name))) {
        in_prediction.push_back(tensor);
      } else if (!is_in_draft_head(name) && (!name.starts_with(root) || !tower_of(name).empty())) {
        in_towers.push_back(tensor);
      } else {
        refuse_tensor(*tensor);
      }
    }
    add_towers(in_towers);
    add_prediction_ends(in_prediction);
  }

  const StoredModel& model_;
  const Architecture& spec_;
  Turns turns_;
  /// The gains of a norm that the residual stream has passed, and that no layer has yet read.
  Gains pending_;
  /// The values that hold residual streams, one above the other.
  std::map<ValueId, std::vector<Gains>> inputs_;
};

}  // namespace

Turns find_turns(const StoredModel& model) { return TurnFinder(model).find(); }

}  // namespace shardpress
