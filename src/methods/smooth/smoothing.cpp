#include "methods/smooth/smoothing.h"

#include <cmath>
#include <numeric>

#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

// The site whose last layer has rows that this site's input is proportional to: the values, or the
// MLP's up.
std::optional<Site> producer_of(const BlockSpec& block, Site site) {
  if (site == kAttentionOutput) return block.has(kCacheLatent) ? kCacheLatent : kAttentionInput;
  const bool gated = block.has_fused_gate() || block.linears[kMlpInput].size() > 1;
  return site == kMlpOutput && gated ? std::optional(kMlpInput) : std::nullopt;
}

// The norm before a mixture also feeds the router, and experts that are not at hand.
bool has_own_norm(const BlockSpec& block, Site site) {
  return block.norms_before[site] && (site != kMlpInput || !block.mixture);
}

bool can_smooth(const Method& method, const BlockSpec& block, Site site) {
  const auto is_ignored = [&](const LinearSpec& each) {
    return method.ignored.contains(each.module);
  };
  const auto stays_exact = [&](const LinearSpec& each) {
    return method.quantization_of(each.module) == nullptr;
  };
  const std::vector<LinearSpec>& layers = block.linears[site];
  if (std::ranges::any_of(layers, is_ignored)) return false;
  if (method.quantizes() && std::ranges::any_of(layers, stays_exact)) return false;
  const std::optional<Site> producer = producer_of(block, site);
  return producer ? !is_ignored(block.linears[*producer].back()) : has_own_norm(block, site);
}

// The query heads of a group all read one head of values.
std::vector<Index> list_sources(const Architecture& model, Site site, Index columns) {
  std::vector<Index> sources(columns);
  std::iota(sources.begin(), sources.end(), 0);
  if (site != kAttentionOutput) return sources;
  const Index group_columns = model.heads / model.kv_heads * model.value_size;
  for (Index& each : sources)
    each = each / group_columns * model.value_size + each % model.value_size;
  return sources;
}

void divide(Backend& device, const Buffer<float>& vector, const Buffer<float>& divisors,
            FloatType type) {
  const Matrix column = dense_view(vector, vector.size(), 1);
  device.launch(Rescale{column, column, nullptr, divisors.data(), type});
}

// The gains must be rounded, so the factors become those that the rounded gains undo exactly.
void fold_into_norm(Backend& device, const StoredModel& model, const NormSpec& spec,
                    const Norm& norm, std::vector<float>& factors) {
  const FloatType type = vector_type(model, spec.module + ".weight");
  std::vector<float> gains = norm.weight().download();
  for (std::size_t i = 0; i < gains.size(); ++i) {
    if (gains[i] == 0) continue;
    const float rounded = round_to(type, gains[i] / factors[i]);
    const float gain = rounded != 0 && std::isfinite(rounded) ? rounded : gains[i];
    factors[i] = std::exchange(gains[i], gain) / gain;
  }
  device.upload(std::as_bytes(std::span(gains)), norm.weight().data());
  if (!spec.centered) return;
  divide(device, norm.bias(), Buffer(device, factors), vector_type(model, spec.module + ".bias"));
}

// The factors are for the producer's last rows, or for the last of each of its `heads`.
void fold_into_rows(Backend& device, const StoredModel& model, const Linear& producer, Index heads,
                    const std::vector<float>& factors) {
  std::vector<float> all(producer.spec->rows, 1);
  const Index run = std::ssize(factors) / heads;
  for (Index head = 0; head < heads; ++head) {
    std::copy_n(&factors[head * run], run, &all[(head + 1) * std::ssize(all) / heads - run]);
  }
  const Buffer divisors(
      device, std::vector(all.begin() + producer.rows.begin, all.begin() + producer.rows.end));
  device.launch(Rescale{producer.weights(), producer.weights(), nullptr, divisors.data()});
  if (!producer.spec->has_bias) return;
  divide(device, producer.bias, divisors, vector_type(model, producer.spec->bias()));
}

}  // namespace

Smoothed smooth(Worker worker, const StoredModel& model, const Method& method,
                const BlockFeatures& features, const Block& block) {
  Backend& device = worker.device;
  Smoothed chosen;
  PerSite<std::vector<Index>> sources;
  // All are chosen before any is applied, while the layers' outputs are in the model's own units.
  for (const Site site : block.spec->sites()) {
    if (!can_smooth(method, *block.spec, site)) continue;
    const std::vector<Linear>& layers = block.linears[site];
    sources[site] = list_sources(model.architecture(), site, layers.front().spec->columns);
    chosen[site] = choose_smoothing(
        worker, method, {layers, features.fitted[site], features.held_out[site], sources[site]});
  }
  for (const Site site : kSites) {
    std::optional<SmoothingFactors>& choice = chosen[site];
    if (!choice || choice->values.empty()) continue;
    std::vector<float>& factors = choice->values;
    if (const std::optional<Site> producer = producer_of(*block.spec, site)) {
      fold_into_rows(device, model, block.linears[*producer].back(),
                     producer == kCacheLatent ? model.architecture().heads : 1, factors);
    } else {
      fold_into_norm(device, model, block.spec->norms_before[site].value(),
                     block.norms_before[site].value(), factors);
    }
    const Buffer columns(device, by_column(factors, sources[site]));
    for (const Linear& linear : block.linears[site]) {
      device.launch(Rescale{linear.weights(), linear.weights(), columns.data()});
    }
  }
  return chosen;
}

std::vector<std::string> smoothed_vectors(const BlockSpec& block) {
  std::vector<std::string> names;
  for (const Site site : block.sites()) {
    if (const std::optional<Site> producer = producer_of(block, site)) {
      const LinearSpec& layer = block.linears[*producer].back();
      if (layer.has_bias) names.push_back(layer.bias());
    } else if (has_own_norm(block, site)) {
      const NormSpec& norm = block.norms_before[site].value();
      names.push_back(norm.module + ".weight");
      if (norm.centered) names.push_back(norm.module + ".bias");
    }
  }
  return names;
}

std::map<std::string, std::span<const float>> smoothed_values(const Block& block, bool with_norms) {
  std::map<std::string, std::span<const float>> values;
  for (const Site site : block.spec->sites()) {
    if (const std::optional<Site> producer = producer_of(*block.spec, site)) {
      const Linear& layer = block.linears[*producer].back();
      values[layer.spec->bias()] = layer.bias.span();
    } else if (with_norms && has_own_norm(*block.spec, site)) {
      const std::string& module = block.spec->norms_before[site].value().module;
      values[module + ".weight"] = block.norms_before[site].value().weight().span();
      values[module + ".bias"] = block.norms_before[site].value().bias().span();
    }
  }
  std::erase_if(values, [](const auto& entry) { return entry.second.empty(); });
  return values;
}

FloatType vector_type(const StoredModel& model, const std::string& name) {
  return model.cast().value_or(float_type_of(model.logical().tensors().at(name).dtype).value());
}

}  // namespace shardpress
