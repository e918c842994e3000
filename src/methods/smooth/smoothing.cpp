#include "methods/smooth/smoothing.h"

#include <cmath>

#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

// The norm before shared experts also feeds the router, and experts that are not at hand.
bool has_own_norm(const BlockSpec& block, const Site& site) {
  return site.norm && !site.norm->is_bare() && !block.is_head &&
         !(block.mixture && block.mixture->norm &&
           block.mixture->norm->module == site.norm->module);
}

bool follows(const Method& method, const LinearSpec& linear) {
  return method.followers.contains(linear.module);
}

bool can_smooth(const Method& method, const BlockSpec& block, const Site& site) {
  const auto is_ignored = [&](const LinearSpec& each) {
    return method.ignored.contains(each.module);
  };
  const auto stays_exact = [&](const LinearSpec& each) {
    return !follows(method, each) &&
           (is_ignored(each) ||
            (method.quantizes() && method.quantization_of(each.module) == nullptr));
  };
  const auto is_passed_over = [&](const LinearSpec& each) {
    return is_ignored(each) || method.unsmoothed.contains(each.module);
  };
  if (std::ranges::all_of(site.linears, is_passed_over) ||
      std::ranges::any_of(site.linears, stays_exact))
    return false;
  return site.producer ? !is_ignored(block.sites[site.producer->site].linears.back())
                       : has_own_norm(block, site);
}

// With GQA, the query heads of a group all read one head of values.
std::vector<Index> list_sources(const Site& site) {
  const auto [number, runs, size, readers] = site.producer.value_or(Producer());
  std::vector<Index> sources(site.columns());
  for (Index i = 0; i < site.columns(); ++i) sources[i] = i / (readers * size) * size + i % size;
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
  const FloatType type = vector_type(model, spec.weight());
  const float offset = spec.gain_offset;
  std::vector<float> weight = norm.weight().download();
  for (std::size_t i = 0; i < weight.size(); ++i) {
    const float gain = weight[i] + offset;
    if (gain == 0) continue;
    const float rounded = round_to(type, gain / factors[i] - offset);
    if (rounded + offset != 0 && std::isfinite(rounded)) weight[i] = rounded;
    factors[i] = gain / (weight[i] + offset);
  }
  norm.set_weight(device, std::move(weight));
  if (!spec.centered) return;
  divide(device, norm.bias(), Buffer(device, factors), vector_type(model, spec.bias()));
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
  // All are chosen before any is applied, while the layers' outputs are in the model's own units.
  for (const Site& site : block.spec->sites) {
    if (!can_smooth(method, *block.spec, site) || !features.fitted.contains(&site)) continue;
    std::vector<const Linear*> layers;
    for (const Linear& linear : block.linears_of(site)) {
      if (!follows(method, *linear.spec)) layers.push_back(&linear);
    }
    chosen[&site] = choose_smoothing(
        worker, method,
        {layers, features.fitted.at(&site), features.held_out.at(&site), list_sources(site)});
  }
  for (auto& [site, choice] : chosen) {
    std::vector<float>& factors = choice.values;
    if (factors.empty()) continue;
    if (const std::optional<Producer>& producer = site->producer) {
      fold_into_rows(device, model, block.linears[producer->site].back(), producer->runs, factors);
    } else {
      fold_into_norm(device, model, site->norm.value(), block.norm(*site->norm), factors);
    }
    const Buffer columns(device, by_column(factors, list_sources(*site)));
    for (const Linear& linear : block.linears_of(*site)) {
      const FloatType type = follows(method, *linear.spec)
                                 ? vector_type(model, linear.spec->weight())
                                 : FloatType::kF32;
      device.launch(Rescale{linear.weights(), linear.weights(), columns.data(), nullptr, type});
    }
  }
  return chosen;
}

std::vector<std::string> smoothed_tensors(const Method& method, const BlockSpec& block) {
  std::vector<std::string> names;
  for (const Site& site : block.sites) {
    for (const LinearSpec& linear : site.linears) {
      if (follows(method, linear) && can_smooth(method, block, site))
        names.push_back(linear.weight());
    }
    if (site.producer) {
      const LinearSpec& layer = block.sites[site.producer->site].linears.back();
      if (layer.has_bias) names.push_back(layer.bias());
    } else if (has_own_norm(block, site)) {
      names.push_back(site.norm->weight());
      if (site.norm->centered) names.push_back(site.norm->bias());
    }
  }
  return names;
}

std::map<std::string, std::span<const float>> smoothed_values(const Method& method,
                                                              const Block& block, bool with_norms) {
  std::map<std::string, std::span<const float>> values;
  for (const Site& site : block.spec->sites) {
    for (const Linear& linear : block.linears_of(site)) {
      if (follows(method, *linear.spec) && can_smooth(method, *block.spec, site))
        values[linear.spec->weight()] = linear.values.span();
    }
    if (site.producer) {
      const Linear& layer = block.linears[site.producer->site].back();
      values[layer.spec->bias()] = layer.bias.span();
    } else if (with_norms && has_own_norm(*block.spec, site)) {
      values[site.norm->weight()] = block.norm(*site.norm).weight().span();
      values[site.norm->bias()] = block.norm(*site.norm).bias().span();
    }
  }
  std::erase_if(values, [](const auto& entry) { return entry.second.empty(); });
  return values;
}

FloatType vector_type(const StoredModel& model, const std::string& name) {
  return model.cast().value_or(float_type_of(model.logical().tensors().at(name).dtype).value());
}

}  // namespace shardpress
