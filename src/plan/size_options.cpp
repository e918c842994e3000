#include "plan/size_options.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/regex.h"
#include "base/strings.h"
#include "formats/gguf/mixes.h"
#include "plan/engine_check.h"
#include "plan/resolve.h"
#include "plan/source.h"

namespace shardpress {

namespace {

constexpr std::array kSizedSchemes{"W2A16", "W3A16", "W4A16", "W4A16_ASYM",
                                   "W5A16", "W6A16", "W7A16", "W8A16"};
constexpr std::array<Index, 4> kSizedGroups{128, 64, 32, 16};

void check_sizable(const Job& job) {
  const OutputFormat& format = *job.format;
  const bool holds_mix =
      format.storage == Storage::kAuto || format.storage == Storage::kCompressedTensors;
  if (job.writes_blocks() || (holds_mix && !format.bitmask && !format.has_last_pass())) return;
  throw InputError(
      job.name,
      fmt::format("'target_size' mixes schemes that the format {} cannot hold", format.name),
      job.engine == "trtllm" ? "remove 'target_size', or choose another engine"
                             : "remove 'format' or 'target_size'");
}

// Scales by row fit any shape, and kept statistics make the job walk, so that its head is a block.
Job plain_job(const Job& asked) {
  check_sizable(asked);
  Log silent(false);
  const StoredModel source = read_source(asked, silent);
  const Architecture& model = source.architecture();
  if (source.inventory().has_conv1d() || !predicts_tokens(source.checkpoint().config())) {
    throw InputError(asked.model,
                     source.inventory().has_conv1d()
                         ? "has Conv1D layers, which are stored dense at any size"
                         : "predicts no tokens, so a survey has no KL to measure",
                     "remove 'target_size'");
  }
  Json document = *asked.document;
  document.erase("target_size");
  document["quantize"].update({{"scheme", "W4A16"}, {"group_size", -1}, {"scales", "minmax"}});
  if (asked.writes_blocks())
    document["quantize"].merge_patch({{"scheme", "Q8_0"}, {"group_size", nullptr}});
  document.update({{"keep", Json::array({"statistics"})}, {"engine", "any"}, {"strict", false}});
  for (const Role role : {Role::kEmbedding, Role::kHead}) {
    const std::string module = end_module(model, role);
    const auto covers = [&](const ModulePattern& entry) {
      return names_end(entry, model, role) || entry.matches(module) ||
             entry.matches(module + ".weight");
    };
    if (std::ranges::none_of(asked.ignore, covers) && !asked.writes_blocks())
      document["include"].push_back(module);
  }
  Job unchecked = asked;
  unchecked.is_dry_run = true;
  unchecked.statistics.reset();
  return revise_job(unchecked, std::move(document));
}

StoredModel open_quietly(const Job& job) {
  Log silent(false);
  return open_source(job, silent);
}

Plan plan_quietly(const Job& job, const StoredModel& model) {
  Log silent(false);
  return plan_files_of(job, model, silent);
}

// What llama.cpp's mixes give a table that is both the embedding and the head.
const BlockCodec& shared_table_codec(const LinearSpec& table) {
  const BlockCodec& usual = *block_codec_named("Q6_K");
  return table.columns % usual.weights() == 0 ? usual : *block_codec_named("Q8_0");
}

// "down_proj", for a layer of an expert.
std::string within_expert(const LinearSpec& layer) {
  return layer.module.substr(layer.module.find('.', experts_of(layer.module).size() + 1) + 1);
}

Index bytes_of_mix(const Job& asked) {
  Json document = *asked.document;
  document.erase("target_size");
  return measure_files(revise_job(asked, std::move(document)));
}

/// Gives a set's layers one of the method's overrides, or leaves them dense.
void assign_set(Method& method, const SurveyedSet& set, std::optional<std::size_t> number) {
  for (const LinearSpec* layer : set.layers) {
    if (number) {
      method.ignored.erase(layer->module);
      method.overridden[layer->module] = *number;
    } else {
      method.ignored.insert(layer->module);
    }
  }
}

/// Asks what the engines do if some sets leave plain W4A16.
class OptionTrials {
 public:
  OptionTrials(const Job& job, const StoredModel& model, const Plan& plan,
               const std::vector<SurveyedSet>& sets)
      : engines_(job, model, plan), sets_(sets), usual_(plan.method) {
    usual_.quantization = Quantization{scheme_named("W4A16")};
    for (const SurveyedSet& set : sets) {
      if (set.role != Role::kBody) assign_set(usual_, set, {});
    }
    const std::optional<std::string> objection = engines_.objection(usual_);
    if (!objection) return;
    throw InputError(job.model, "'target_size' builds on W4A16, and " + *objection,
                     std::ranges::any_of(sets, &SurveyedSet::is_mixture)
                         ? "choose another engine with --engine, or add re:.*experts to 'ignore'"
                         : "choose another engine with --engine, or remove 'target_size'");
  }

  [[nodiscard]] bool allow_for_kind(const SurveyedSet& like, const Quantization& option) {
    const auto [known, is_new] = answers_.try_emplace({like.role, like.is_mixture(), &option});
    if (!is_new) return known->second;
    Method method = usual_;
    method.overrides.push_back(option);
    for (const SurveyedSet& set : sets_) {
      if (set.role == like.role && set.is_mixture() == like.is_mixture())
        assign_set(method, set, usual_.overrides.size());
    }
    return known->second = engines_.allow(method, usual_);
  }

  /// Whether the first set of a kind may differ from the others, in 8 bits or by staying dense.
  [[nodiscard]] bool allow_one(bool is_mixture, bool is_dense, Loading tolerated) const {
    const auto first = std::ranges::find_if(sets_, [&](const SurveyedSet& set) {
      return set.role == Role::kBody && set.is_mixture() == is_mixture;
    });
    if (first == sets_.end()) return true;
    Method method = usual_;
    method.overrides.push_back({scheme_named("W8A16")});
    assign_set(method, *first, is_dense ? SizeOption() : usual_.overrides.size());
    return engines_.allow(method, usual_, tolerated);
  }

 private:
  EngineTrials engines_;
  const std::vector<SurveyedSet>& sets_;
  Method usual_;
  std::map<std::tuple<Role, bool, const Quantization*>, bool> answers_;
};

// Matches the set's layers in any expert, from the end of the block's prefix on.
std::string expression_for_experts(const SurveyedSet& set, const std::string& prefix) {
  const std::string experts = experts_of(set.layers.front()->module);
  std::set<std::string> kinds;
  for (const LinearSpec* layer : set.layers) kinds.insert(escape_regex(within_expert(*layer)));
  return fmt::format(R"({}\.[0-9]+\.({}))", escape_regex(experts.substr(prefix.size())),
                     join(std::vector(kinds.begin(), kinds.end()), "|"));
}

// "re:" and an expression for these sets, in which blocks that have the same layers stand together.
std::string expression_for_sets(const std::vector<const SurveyedSet*>& sets) {
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> numbers;
  for (const SurveyedSet* set : sets) {
    const NumberedBlock block = block_of(set->layers.front()->module).value();
    const std::string number = std::to_string(block.number);
    std::vector<std::string> ends;
    if (set->is_mixture()) {
      ends.push_back(expression_for_experts(*set, block.prefix));
    } else {
      for (const LinearSpec* layer : set->layers)
        ends.push_back(escape_regex(layer->module.substr(block.prefix.size())));
    }
    const std::string stem = block.prefix.substr(0, block.prefix.size() - number.size() - 1);
    numbers[{escape_regex(stem), join(ends, "|")}].push_back(number);
  }
  std::vector<std::string> kinds;
  kinds.reserve(numbers.size());
  for (const auto& [kind, blocks] : numbers)
    kinds.push_back(fmt::format(R"({}({})\.({}))", kind.first, join(blocks, "|"), kind.second));
  return "re:(" + join(kinds, "|") + ")$";
}

}  // namespace

Index measure_files(const Job& job) { return plan_quietly(job, open_quietly(job)).file_bytes(); }

SizeOptions::SizeOptions(const Job& asked)
    : asked_(asked),
      plain_(plain_job(asked)),
      model_(open_quietly(plain_)),
      plan_(plan_quietly(plain_, model_)),
      survey_{&model_} {
  if (asked.writes_blocks()) list_gguf_tensors();
  list_sets();
  list_options();
  find_allowed();
  count_bytes();
  choose_bases();
}

// GGUF keeps a tied table as one. The survey would see only what it costs as the embedding.
bool SizeOptions::has_default_table(const FusedSet& set) const {
  const std::string& module = set.layers.front().module;
  return set.role == Role::kEmbedding &&
         model_.architecture().head == model_.architecture().embedding &&
         plan_.method.changes(module) && !plan_.method.overridden.contains(module);
}

void SizeOptions::list_gguf_tensors() {
  for (const GgufEntry& entry :
       list_gguf_entries(gguf_architecture_of(model_.checkpoint().config()), model_.architecture(),
                         asked_.model)) {
    for (const std::string& part : entry.parts)
      gguf_places_[part] = {entry.columns_in_order(), entry.name.ends_with("attn_v.weight")};
  }
}

// llama.cpp fuses nothing. Values and the experts' last layers stand alone there, since they need
// other bits than their neighbours, and may not fit the same types.
std::string SizeOptions::set_name(const FusedSet& set, const LinearSpec& layer) const {
  const LinearSpec& first = set.layers.front();
  const std::string experts = experts_of(first.module);
  if (!asked_.writes_blocks()) return experts.empty() ? first.module : experts;
  if (!experts.empty()) return experts + ".*." + within_expert(first);
  return gguf_places_.at(layer.weight()).gives_values ? layer.module : first.module;
}

void SizeOptions::list_sets() {
  const Method& method = plan_.method;
  std::map<std::string, std::size_t> places;
  for (const FusedSet& set : model_.inventory().sets) {
    const std::string& first = set.layers.front().module;
    const auto is_open = [&](const LinearSpec& layer) {
      return method.quantization_of(layer.module) != nullptr &&
             !method.overridden.contains(layer.module);
    };
    if (!std::ranges::all_of(set.layers, is_open) || has_default_table(set)) continue;
    const auto holds = [&](const BlockSpec& block) { return first.starts_with(block.prefix); };
    if (set.role == Role::kBody && std::ranges::none_of(model_.main_blocks(), holds)) {
      throw InputError(asked_.name,
                       "'include' names " + first + ", whose cost the survey cannot measure",
                       "give it a scheme in 'overrides'");
    }
    for (const LinearSpec& layer : set.layers) {
      const auto [place, is_new] = places.try_emplace(set_name(set, layer), survey_.sets.size());
      if (is_new) survey_.sets.push_back({.name = place->first, .role = set.role});
      survey_.sets[place->second].layers.push_back(&layer);
    }
  }
  if (asked_.override_matches.empty() ||
      std::ranges::count(survey_.sets, Role::kBody, &SurveyedSet::role) > 0)
    return;
  throw InputError(asked_.name, "'overrides' leaves 'target_size' no block's scheme to choose",
                   asked_.target_size.value().is_of_mix
                       ? "add --set target_size=null"
                       : "add --set overrides=null, or narrow them");
}

bool SizeOptions::fits(const SurveyedSet& set, const WeightFormat& format) const {
  return std::ranges::all_of(set.layers, [&](const LinearSpec* layer) {
    if (format.blocks != nullptr) {
      const bool needs_zero = plan_.method.pruning_of(layer->module) != nullptr;
      return gguf_places_.at(layer->weight()).columns_in_order % format.column_unit() == 0 &&
             (!needs_zero || format.grid.levels == Levels::kEven);
    }
    const Index slices =
        served_as(*layer, asked_.serve_tp, model_.inventory().kv_heads).column_slices;
    return layer->columns / slices % format.group_size == 0;
  });
}

// The survey keeps the job's solver, without the refinements that take most of its time.
void SizeOptions::list_options() {
  Quantization method = asked_.method.quantization.value();
  if (method.scales == Scales::kHessian) method.scales = Scales::kImportance;
  method.passes = 0;
  const bool may_flip = asked_.document->at("quantize").at("negative_scales");
  const auto add = [&](const Scheme& scheme) {
    method.set_scheme(scheme, may_flip);
    survey_.options.push_back(method);
  };
  if (asked_.writes_blocks()) {
    for (const BlockCodec& codec : block_codecs()) add(gguf_scheme_named(codec.name).value());
    return;
  }
  for (const char* name : kSizedSchemes) {
    for (const Index size : kSizedGroups) {
      Scheme scheme = scheme_named(name);
      scheme.weights.group_size = 2 * size;
      // The smallest groups cost a bit for each weight, and serve only where no others fit.
      const auto has_others = [&](const SurveyedSet& set) { return fits(set, scheme.weights); };
      if (size == kSizedGroups.back() && std::ranges::all_of(survey_.sets, has_others)) continue;
      scheme.weights.group_size = size;
      add(scheme);
    }
  }
  const Scheme& floats = scheme_named("NVFP4A16");
  if (floats.weights.decoded_type(plan_.method.type) == plan_.method.type) add(floats);
}

// llama.cpp takes any type that fits, in any layer.
void SizeOptions::find_allowed_blocks() {
  for (const SurveyedSet& set : survey_.sets) {
    std::vector<SizeOption>& own = allowed_.emplace_back();
    for (std::size_t i = 0; i < survey_.options.size(); ++i) {
      if (fits(set, survey_.options[i].scheme.weights)) own.emplace_back(i);
    }
    if (own.empty() || !asked_.target_size.value().is_of_mix) own.emplace_back();
  }
}

void SizeOptions::find_allowed() {
  if (asked_.writes_blocks()) return find_allowed_blocks();
  OptionTrials trials(asked_, model_, plan_, survey_.sets);
  if (!trials.allow_one(false, false, Loading::kUntested)) {
    throw InputError(asked_.model,
                     "'target_size' mixes schemes, which the job's engine cannot load",
                     "choose another with --engine, or remove 'target_size'");
  }
  joins_mixtures_ = !trials.allow_one(true, false, Loading::kLoads);
  const bool may_stay_dense = trials.allow_one(false, true, Loading::kUntested);
  for (const SurveyedSet& set : survey_.sets) {
    std::vector<SizeOption>& own = allowed_.emplace_back();
    for (std::size_t i = 0; i < survey_.options.size(); ++i) {
      const Quantization& option = survey_.options[i];
      if (fits(set, option.scheme.weights) &&
          (set.role != Role::kEmbedding || suits_embedding(option.scheme)) &&
          trials.allow_for_kind(set, option))
        own.emplace_back(i);
    }
    if (own.empty() || set.role != Role::kBody || (may_stay_dense && !set.is_mixture()))
      own.emplace_back();
  }
}

std::string SizeOptions::name_of(SizeOption option) const {
  if (!option) return "dense";
  const Scheme& scheme = survey_.options[*option].scheme;
  if (scheme.weights.blocks != nullptr) return std::string(scheme.name);
  return fmt::format("{} in groups of {}", scheme.name, scheme.weights.group_size);
}

Index SizeOptions::bytes_of(const SurveyedSet& set, SizeOption option) const {
  Index bytes = 0;
  for (const LinearSpec* layer : set.layers) {
    if (!option) {
      bytes += plan_dense_weight(model_, *layer).bytes();
      continue;
    }
    const QuantizedLayout layout = QuantizedLayout::of(survey_.options[*option].scheme);
    for (const TensorSpec& part : layout.tensors(*layer, plan_.method.type)) bytes += part.bytes();
  }
  return bytes;
}

void SizeOptions::count_bytes() {
  const TargetSize target = asked_.target_size.value();
  for (const LinearSpec* layer : model_.inventory().linears()) {
    if (plan_.method.quantization_of(layer->module) == nullptr) continue;
    counted_weights_ += layer->rows * layer->columns;
    fixed_bytes_ += plan_.stored_bytes(model_, *layer);
  }
  if (target.counts_files()) fixed_bytes_ = plan_.file_bytes();
  for (const FusedSet& set : model_.inventory().sets) {
    const LinearSpec& table = set.layers.front();
    if (!has_default_table(set)) continue;
    fixed_bytes_ += table.rows * shared_table_codec(table).row_bytes(table.columns) -
                    plan_.stored_bytes(model_, table);
  }
  const Index ends = std::ssize(plan_.method.ends);
  Index open_ends = 0;
  Index counted_ends = ends;
  for (std::size_t i = 0; i < survey_.sets.size(); ++i) {
    const SurveyedSet& set = survey_.sets[i];
    for (const LinearSpec* layer : set.layers) fixed_bytes_ -= plan_.stored_bytes(model_, *layer);
    if (set.role == Role::kBody) continue;
    ++open_ends;
    if (target.counts_files() || allowed_[i].front()) continue;
    // Bits leave out a table that the engines take only dense.
    --counted_ends;
    counted_weights_ -= set.weights();
    fixed_bytes_ -= bytes_of(set, {});
  }
  const Architecture& source = model_.source().architecture();
  if (source.head == source.embedding && counted_ends > 0 && !model_.architecture().tied) {
    if (!asked_.rotation && open_ends == ends) tying_bytes_ = bytes_of(survey_.sets.back(), {});
    // A table that the source has once counts once, and not at all if the job holds it fixed.
    counted_weights_ -= source.vocabulary * source.hidden;
  }
  target_bytes_ = target.is_of_mix ? bytes_of_mix(asked_) : target.bytes;
  if (!target.counts_files())
    target_bytes_ = static_cast<Index>(target.bits * real(counted_weights_) / 8);
}

// Each set's base is its option nearest to the mean that the target leaves. Below 3 bits a whole
// model would be too damaged to tell its layers apart, and above 5 the errors too small.
void SizeOptions::choose_bases() {
  Index room = target_bytes_ - fixed_bytes_;
  Index weights = 0;
  for (std::size_t i = 0; i < survey_.sets.size(); ++i) {
    const SurveyedSet& set = survey_.sets[i];
    if (allowed_[i].front()) {
      weights += set.weights();
    } else {
      room -= bytes_of(set, {});
    }
  }
  const double mean = std::clamp(8 * real(room) / real(std::max<Index>(weights, 1)), 3.0, 5.0);

  Method& method = survey_.method = plan_.method;
  method.smoothing.reset();
  method.correction.reset();
  method.pruning.reset();
  method.pruning_overrides.clear();
  method.pruning_overridden.clear();
  method.passed.clear();
  method.fp8_kv_cache = method.quantizes_activations = false;
  method.inputs = Inputs::kCompressed;
  const std::size_t first_option = method.overrides.size();
  method.overrides.insert(method.overrides.end(), survey_.options.begin(), survey_.options.end());
  for (std::size_t i = 0; i < survey_.sets.size(); ++i) {
    SurveyedSet& set = survey_.sets[i];
    set.base = std::ranges::min(allowed_[i], {}, [&](SizeOption option) {
      return std::abs(8 * real(bytes_of(set, option)) / real(set.weights()) - mean);
    });
    assign_set(method, set, set.base ? first_option + *set.base : SizeOption());
  }
}

Job SizeOptions::job_with(const std::vector<SizeOption>& mix) const {
  Json document = *asked_.document;
  const Json method = document.at("quantize");
  // The mix stays, with no layer left to it, since it gives the file its name in llama.cpp.
  if (!asked_.target_size.value().is_of_mix) document.erase("quantize");
  document.erase("target_size");
  const auto add = [&](const std::string& match, std::size_t option) {
    const Scheme& scheme = survey_.options[option].scheme;
    Json section = method;
    section.update({{"scheme", scheme.name}, {"group_size", scheme.weights.group_size}});
    document["overrides"].push_back({{"match", match}, {"quantize", section}});
  };
  for (const FusedSet& set : model_.inventory().sets) {
    if (has_default_table(set))
      add(set.layers.front().module,
          &shared_table_codec(set.layers.front()) - block_codecs().data());
  }
  std::map<std::size_t, std::vector<const SurveyedSet*>> in_body;
  for (std::size_t i = 0; i < mix.size(); ++i) {
    const SurveyedSet& set = survey_.sets[i];
    const SizeOption option = mix[i];
    if (option && set.role == Role::kBody) in_body[*option].push_back(&set);
    if (set.role == Role::kBody) continue;
    if (option) add(set.name, *option);
    if (option || !document.contains("include")) continue;
    std::erase_if(document["include"].get_ref<Json::array_t&>(), [&](const Json& entry) {
      return names_end({entry.get<std::string>(), asked_.name}, model_.architecture(), set.role);
    });
  }
  for (const auto& [option, sets] : in_body) add(expression_for_sets(sets), option);
  return revise_job(asked_, std::move(document));
}

}  // namespace shardpress
