#include "plan/gguf_types.h"

#include <fmt/format.h>

#include "formats/gguf/mixes.h"
#include "models/tensor_names.h"

namespace shardpress {

namespace {

class GgufTypes {
 public:
  GgufTypes(const Job& job, const StoredModel& model, Method& method, Log& log)
      : job_(job),
        model_(model),
        method_(method),
        asked_(method),
        log_(log),
        kind_(gguf_architecture_of(model.checkpoint().config())),
        entries_(list_gguf_entries(kind_, model.architecture(), job.model)),
        mix_(kind_, model.architecture(), entries_, method.needs().statistics) {
    for (const LinearSpec* linear : model.inventory().linears()) layers_.insert(linear->module);
  }

  void choose() {
    for (const GgufEntry& entry : entries_) {
      for (const std::string& part : entry.parts) {
        const std::string module = module_of(part);
        if (!part.ends_with(kWeightSuffix) || layers_.erase(module) == 0) continue;
        if (const Quantization* own = asked_.quantization_of(module)) assign(module, *own, entry);
      }
    }
    for (const std::string& module : layers_) {
      if (asked_.quantization_of(module) == nullptr) continue;
      throw InputError(job_.name, "quantizes " + module + ", which a GGUF file leaves out",
                       "remove it from 'include'");
    }
    if (requantizes_mxfp4_) {
      log_.warn(
          "the source's MXFP4 experts are quantized again, which loses accuracy and may make them "
          "larger; the scheme MXFP4_MOE keeps their codes");
    }
  }

 private:
  [[nodiscard]] const BlockCodec* codec_of(const std::string& module, const Quantization& own,
                                           const GgufEntry& entry) {
    // The file has half of MLA's matrix transposed, across the blocks of its rows.
    if (!entry.is_matrix() || entry.is_latent()) return nullptr;
    const BlockCodec& base = *own.scheme.weights.blocks;
    const bool names_type = own.is_override && own.scheme.name == base.name;
    const BlockCodec& wanted =
        names_type || job_.format_options.is_pure ? base : mix_.codec_for(own.scheme, entry);
    const BlockCodec* fitting = fitting_codec(wanted, entry);
    if (fitting == &wanted) return fitting;
    const std::string problem = fmt::format(
        "{}'s blocks of {} do not divide the {} columns {} {}", wanted.name, wanted.weights(),
        entry.columns_in_order(), entry.column_runs.empty() ? "of" : "of a head in", module);
    if (names_type) {
      throw InputError(job_.name, problem,
                       fitting != nullptr
                           ? fmt::format("give that override the scheme {}", fitting->name)
                           : "add the module to 'ignore'");
    }
    if (logged_.insert(&wanted).second) {
      log_.info(
          fmt::format("{}; such layers {}", problem,
                      fitting != nullptr ? std::string("take ") + fitting->name : "stay dense"));
    }
    return fitting;
  }

  void assign(const std::string& module, const Quantization& own, const GgufEntry& entry) {
    const BlockCodec* codec = codec_of(module, own, entry);
    if (codec == nullptr) {
      method_.ignored.insert(module);
      return;
    }
    if (codec->grid.levels != Levels::kEven && asked_.pruning_of(module) != nullptr) {
      throw InputError(
          job_.name,
          fmt::format("prunes {}, and its type {} has no code for zero", module, codec->name),
          "remove 'prune', or use Q4_0 with --set format_options.pure=true");
    }
    const QuantizedLayout* stored = model_.layout_of(module);
    requantizes_mxfp4_ |= entry.is_stacked && stored != nullptr &&
                          stored->weights.scales == ScaleKind::kPowerOfTwo &&
                          stored->weights.grid == fp4_grid() && codec->grid != fp4_grid();
    if (codec == own.scheme.weights.blocks) return;
    const auto [place, is_new] = derived_.try_emplace({&own, codec}, method_.overrides.size());
    if (is_new) {
      Quantization& other = method_.overrides.emplace_back(own);
      other.is_override = true;
      other.set_scheme(gguf_scheme_named(codec->name).value(), true);
    }
    method_.overridden[module] = place->second;
  }

  const Job& job_;
  const StoredModel& model_;
  Method& method_;
  const Method asked_;
  Log& log_;
  const GgufArchitecture& kind_;
  std::vector<GgufEntry> entries_;
  GgufMix mix_;
  /// The layers that no entry has named yet.
  std::set<std::string> layers_;
  bool requantizes_mxfp4_ = false;
  std::set<const BlockCodec*> logged_;
  std::map<std::pair<const Quantization*, const BlockCodec*>, std::size_t> derived_;
};

}  // namespace

void choose_gguf_types(const Job& job, const StoredModel& model, Method& method, Log& log) {
  if (const std::optional<InputError>& reason = model.architecture().cannot_run)
    throw InputError(*reason);
  GgufTypes(job, model, method, log).choose();
}

}  // namespace shardpress
