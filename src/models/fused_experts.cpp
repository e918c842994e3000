#include "models/fused_experts.h"

#include <fmt/format.h>

#include <array>
#include <optional>
#include <set>
#include <span>

#include "models/decoder.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

enum class Content : std::uint8_t { kGateAndUp, kGate, kUp, kDown, kInputLinear, kOutputLinear };
using enum Content;

/// The name of a fused tensor, after that of the module that holds router and experts.
struct Spelling {
  std::string_view suffix;
  Content content;
  bool is_bias = false;
  /// It is a matrix, with the rows of one expert after those of another.
  bool is_flat = false;
  /// Gate and up alternate, whatever the model's type.
  bool interleaved = false;
};

// As transformers holds experts. Most types have the first two alone.
constexpr std::array kInMemory{Spelling{"experts.gate_up_proj", kGateAndUp},
                               Spelling{"experts.down_proj", kDown},
                               Spelling{"experts.gate_up_proj_bias", kGateAndUp, true},
                               Spelling{"experts.down_proj_bias", kDown, true},
                               Spelling{"experts.gate_proj", kGate},
                               Spelling{"experts.up_proj", kUp}};
// The last two are JetMoE's experts of attention.
constexpr std::array kParallel{Spelling{"input_linear.weight", kGateAndUp},
                               Spelling{"output_linear.weight", kDown},
                               Spelling{"experts.input_linear.weight", kInputLinear},
                               Spelling{"experts.output_linear.weight", kOutputLinear}};
constexpr std::array kStacked{Spelling{"gate_proj.weight", kGate}, Spelling{"up_proj.weight", kUp},
                              Spelling{"down_proj.weight", kDown}};
constexpr std::array kAria{Spelling{"experts.fc1.weight", kGateAndUp},
                           Spelling{"experts.fc2.weight", kDown}};
constexpr std::array kInkling{
    Spelling{.suffix = "experts.w13_weight", .content = kGateAndUp, .interleaved = true},
    Spelling{"experts.w2_weight", kDown}};
constexpr std::array kDbrx{Spelling{.suffix = "experts.mlp.w1", .content = kGate, .is_flat = true},
                           Spelling{.suffix = "experts.mlp.v1", .content = kUp, .is_flat = true},
                           Spelling{.suffix = "experts.mlp.w2", .content = kDown, .is_flat = true}};

using Fused = ExpertStorage::Fused;
using Orientation = ExpertStorage::Orientation;

std::span<const Spelling> spellings_of(Fused fused) {
  const std::array<std::span<const Spelling>, 6> all{
      {{}, kInMemory, kParallel, kStacked, kAria, kDbrx}};
  return all.at(static_cast<std::size_t>(fused));
}

constexpr ExpertStorage kNumbered{.split = {"mlp", "w1", "w3", "w2"}};

// Model types that have no `Family`, by what their names start with. From the modelling code and
// `conversion_mapping.py` of transformers 5.21, which loads the experts of other types split, or as
// `kInMemory`. The first row that matches counts.
constexpr auto kTypes = std::to_array<std::pair<std::string_view, ExpertStorage>>({
    {"aria", {Fused::kAria, Orientation::kTransposed}},
    {"dbrx", {Fused::kDbrx}},
    {"diffusion_gemma", {Fused::kInMemory}},
    {"gemma4", {Fused::kInMemory}},
    {"gpt_oss", {Fused::kInMemory, Orientation::kTransposed, true}},
    {"granitemoe_swa", {Fused::kInMemory}},
    {"hy_v4", {Fused::kInMemory}},
    {"inkling", {Fused::kInMemory}},
    {"jetmoe", {Fused::kParallel}},
    {"llama4", {Fused::kInMemory, Orientation::kTransposed, false, kUsualNames, true}},
    {"mistral4", {Fused::kInMemory}},
    {"muse_spark", {Fused::kInMemory}},
    {"openai_privacy_filter", {Fused::kInMemory, Orientation::kTransposed}},
    {"qwen3_vl_moe", {Fused::kInMemory, Orientation::kEither}},
    {"step3", {Fused::kStacked}},
    {"zaya", {Fused::kInMemory}},
    {"deepseek_v4", kNumbered},
    {"kimi_linear", kNumbered},
    {"lfm2_moe", kNumbered},
    {"minimax", kNumbered},
    {"phimoe", kNumbered},
});

std::vector<std::string> projections_of(Content content, const ExpertNames& names) {
  if (content == kGateAndUp) return {names.gate, names.up};
  if (content == kGate || content == kUp) return {content == kGate ? names.gate : names.up};
  if (content == kDown) return {names.down};
  return {content == kInputLinear ? "input_linear" : "output_linear"};
}

std::string part_name(const FusedTensor& tensor, Index expert, const std::string& projection,
                      bool is_bias) {
  return fmt::format("{}.{}.{}.{}", tensor.module, expert, projection, is_bias ? "bias" : "weight");
}

// The spelling with the longest suffix that fits the name.
const Spelling* spelling_of(const std::string& name, std::size_t dimensions) {
  const Spelling* best = nullptr;
  for (const auto all : std::initializer_list<std::span<const Spelling>>{
           kInMemory, kParallel, kStacked, kAria, kInkling, kDbrx}) {
    for (const Spelling& each : all) {
      if (dimensions != (each.is_bias || each.is_flat ? 2 : 3)) continue;
      if (!ends_with_parts(name, each.suffix)) continue;
      if (best == nullptr || each.suffix.size() > best->suffix.size()) best = &each;
    }
  }
  return best;
}

/// Recognizes the fused tensors of one model, and lays out those that it lacks.
class Finder {
 public:
  Finder(const Fields& config, const ShapesByName& floats)
      : config_(config), storage_(storage_of(config)), floats_(floats) {}

  /// `parent` is the name of the module that holds router and experts, with its dot.
  [[nodiscard]] std::optional<FusedMixture> stored(
      const std::string& parent, const std::vector<const Spelling*>& spellings) const {
    FusedMixture mixture = name_mixture(parent);
    for (const bool transposed : {false, true}) {
      if (storage_.orientation == (transposed ? Orientation::kPlain : Orientation::kTransposed))
        continue;
      std::vector<FusedTensor> tensors;
      for (const Spelling* spelling : spellings) {
        FusedTensor tensor = begin(parent, mixture.module, *spelling, transposed);
        if (take_stored_shape(*spelling, tensor)) tensors.push_back(tensor);
      }
      if (tensors.size() < spellings.size() || !fit_together(tensors)) continue;
      mixture.stored = tensors;
      mixture.loadable = unambiguous(tensors);
      return mixture;
    }
    return std::nullopt;
  }

  /// For experts that are stored split, under `module`.
  [[nodiscard]] std::optional<FusedMixture> split(const std::string& module) const {
    const std::string parent = module.substr(0, module.rfind('.') + 1);
    // Step's stacks have their own names only under the module's name in its releases.
    const bool is_renamed = storage_.fused == Fused::kStacked && !parent.ends_with(".moe.");
    std::vector<FusedTensor> tensors;
    std::set<std::string> taken;
    for (const Spelling& spelling : spellings_of(is_renamed ? Fused::kInMemory : storage_.fused)) {
      FusedTensor tensor =
          begin(parent, module, spelling, storage_.orientation != Orientation::kPlain);
      if (!take_shape_of_parts(spelling, tensor)) continue;
      const std::vector<std::string> parts = tensor.parts();
      if (taken.contains(parts.front())) continue;
      taken.insert(parts.begin(), parts.end());
      tensors.push_back(tensor);
    }
    if (tensors.empty() || !fit_together(tensors)) return std::nullopt;
    return FusedMixture{.module = module, .loadable = unambiguous(tensors)};
  }

  [[nodiscard]] bool loads_only_fused() const { return storage_.fused != Fused::kNo; }

 private:
  [[nodiscard]] FusedMixture name_mixture(const std::string& parent) const {
    constexpr std::string_view kUsual = "mlp.";
    if (!parent.ends_with(kUsual)) return {parent + "experts"};
    const std::string block = parent.substr(0, parent.size() - kUsual.size());
    const std::string released = block + storage_.split.mixture + ".";
    FusedMixture mixture{released + "experts"};
    const auto rename = [&](const std::string& from, const std::string& to) {
      if (from != to && floats_.contains(from)) mixture.renames.emplace(from, to);
    };
    rename(parent + "gate.weight", released + "gate.weight");
    rename(parent + "gate.moe_statics.e_score_correction_bias", block + kErnieBias);
    return mixture;
  }

  // A fused tensor with everything set but its sizes.
  [[nodiscard]] FusedTensor begin(const std::string& parent, const std::string& module,
                                  const Spelling& spelling, bool transposed) const {
    return {.name = parent + std::string(spelling.suffix),
            .module = module,
            .projections = projections_of(spelling.content, storage_.split),
            .transposed =
                spelling.is_flat ? spelling.content == kDown : transposed && !spelling.is_bias,
            .interleaved =
                spelling.content == kGateAndUp && (spelling.interleaved || storage_.interleaved)};
  }

  [[nodiscard]] bool take_stored_shape(const Spelling& spelling, FusedTensor& tensor) const {
    tensor.shape = floats_.at(tensor.name);
    std::vector<Index> shape = tensor.shape;
    if (spelling.is_flat) {
      const Fields ffn = config_.object("ffn_config");
      if (!ffn.has("moe_num_experts")) return false;
      const Index experts = ffn.count("moe_num_experts");
      if (shape[0] % experts != 0) return false;
      shape = {experts, shape[0] / experts, shape[1]};
    }
    tensor.experts = shape.front();
    tensor.part_shape.assign(shape.begin() + 1, shape.end());
    if (tensor.transposed) std::ranges::reverse(tensor.part_shape);
    if (tensor.part_rows() % std::ssize(tensor.projections) != 0) return false;
    tensor.part_shape.front() /= std::ssize(tensor.projections);
    return true;
  }

  [[nodiscard]] bool take_shape_of_parts(const Spelling& spelling, FusedTensor& tensor) const {
    const auto find = [&](Index expert) {
      return floats_.find(part_name(tensor, expert, tensor.projections.front(), spelling.is_bias));
    };
    while (find(tensor.experts) != floats_.end()) ++tensor.experts;
    if (tensor.experts == 0 || floats_.contains(tensor.name)) return false;
    tensor.part_shape = find(0)->second;
    if (tensor.part_shape.size() != (spelling.is_bias ? 1 : 2)) return false;
    tensor.shape = fused_shape(tensor);
    if (spelling.is_flat) tensor.shape = {tensor.shape[0] * tensor.shape[1], tensor.shape[2]};
    return std::ranges::all_of(tensor.parts(), [&](const std::string& part) {
      return floats_.contains(part) && floats_.at(part) == tensor.part_shape;
    });
  }

  [[nodiscard]] static std::vector<Index> fused_shape(const FusedTensor& tensor) {
    std::vector<Index> shape = tensor.part_shape;
    shape.front() *= std::ssize(tensor.projections);
    if (tensor.transposed) std::ranges::reverse(shape);
    shape.insert(shape.begin(), tensor.experts);
    return shape;
  }

  // Each expert must come back to the width that it started from, and no part may be held twice.
  [[nodiscard]] bool fit_together(const std::vector<FusedTensor>& tensors) const {
    std::set<std::vector<Index>> widening;
    std::set<std::string> first_parts;
    for (const FusedTensor& tensor : tensors) {
      for (const std::string& projection : tensor.projections) {
        if (!first_parts.insert(part_name(tensor, 0, projection, tensor.holds_biases())).second)
          return false;
      }
      if (tensor.holds_biases()) continue;
      const std::string& first = tensor.projections.front();
      const bool narrows = first == storage_.split.down || first == "output_linear";
      widening.insert(narrows ? std::vector{tensor.part_columns(), tensor.part_rows()}
                              : tensor.part_shape);
    }
    return widening.size() == 1;
  }

  // Qwen3-VL's loader tells the orientation by shape, and so never turns a square matrix.
  [[nodiscard]] std::vector<FusedTensor> unambiguous(std::vector<FusedTensor> tensors) const {
    const auto is_square = [](const FusedTensor& tensor) {
      return tensor.transposed && tensor.shape[1] == tensor.shape.back();
    };
    if (storage_.orientation != Orientation::kEither || std::ranges::none_of(tensors, is_square))
      return tensors;
    for (FusedTensor& tensor : tensors) {
      tensor.transposed = false;
      tensor.shape = fused_shape(tensor);
    }
    return tensors;
  }

  const Fields& config_;
  ExpertStorage storage_;
  const ShapesByName& floats_;
};

}  // namespace

// The language model's type comes before that of a multimodal model around it.
ExpertStorage storage_of(const Fields& config) {
  for (const Fields& each : {text_config(config), config}) {
    const std::string name = each.is_text("model_type") ? each.text("model_type") : "";
    for (const auto& [prefix, storage] : kTypes) {
      if (name.starts_with(prefix)) return storage;
    }
    for (const Family* family : families()) {
      if (family->experts && name.starts_with(family->model_type)) return *family->experts;
    }
  }
  return {};
}

std::vector<std::string> FusedTensor::parts() const {
  std::vector<std::string> names;
  for (Index expert = 0; expert < experts; ++expert) {
    for (const std::string& projection : projections)
      names.push_back(part_name(*this, expert, projection, holds_biases()));
  }
  return names;
}

bool may_belong_to_mixture(std::string_view name, std::size_t dimensions) {
  return dimensions == 3 || name.find("experts.") != name.npos || name.find(".gate.") != name.npos;
}

std::vector<FusedMixture> find_fused_mixtures(const Fields& config, const ShapesByName& floats) {
  if (floats.empty()) return {};
  const Finder finder(config, floats);
  std::map<std::string, std::vector<const Spelling*>> by_parent;
  std::set<std::string> split;
  for (const auto& [name, shape] : floats) {
    if (const Spelling* spelling = spelling_of(name, shape.size())) {
      by_parent[name.substr(0, name.size() - spelling->suffix.size())].push_back(spelling);
    } else if (finder.loads_only_fused()) {
      split.insert(experts_of(name));
    }
  }
  split.erase("");
  std::vector<FusedMixture> mixtures;
  for (const auto& [parent, spellings] : by_parent) {
    split.erase(parent + "experts");
    if (auto mixture = finder.stored(parent, spellings)) mixtures.push_back(std::move(*mixture));
  }
  for (const std::string& module : split) {
    if (auto mixture = finder.split(module)) mixtures.push_back(std::move(*mixture));
  }
  return mixtures;
}

bool looks_like_fused_experts(std::string_view name, const std::vector<Index>& shape) {
  const auto has = [&](std::string_view word) { return name.find(word) != name.npos; };
  if (has("shared") || has("conv") || has("router") || has(".gate.")) return false;
  if (shape.size() == 2) return spelling_of(std::string(name), 2) != nullptr && !has("bias");
  if (shape.size() != 3 || std::ranges::min(shape) < 2) return false;
  return has("experts") || has("moe") || spelling_of(std::string(name), 3) != nullptr;
}

}  // namespace shardpress
