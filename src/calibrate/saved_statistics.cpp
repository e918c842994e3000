#include "calibrate/saved_statistics.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/checksum.h"
#include "base/private_names.h"
#include "base/strings.h"

namespace shardpress {
namespace {

constexpr const char* kFormat = "shardpress statistics";
constexpr Index kVersion = 1;
constexpr const char* kSaveAgain =
    R"(save them from this model with --set calibration.inputs=dense --set 'keep=["statistics"]')";
constexpr const char* kCastKey = "read_as";
constexpr std::size_t kDifferencesShown = 3;

// The layers of a site share their input, which is filed under the first.
std::string dataset(const Site& site, const char* name) {
  return fmt::format("inputs/{}/{}", site.linears.front().module, name);
}

std::string cache_dataset(const BlockSpec& block) {
  return "kv_cache/" + block.attention()->module;
}

std::string routing_dataset(const BlockSpec& block) { return "tokens/" + block.name(); }

// Without what a tool writes there about itself.
Json config_of(const StoredModel& model) {
  Json config = model.checkpoint().config_json();
  for (const char* key : {"_name_or_path", "transformers_version", "use_cache"}) config.erase(key);
  const FloatType stored = model.logical().model_type();
  config[kCastKey] = torch_name(model.cast().value_or(stored));
  return Json::parse(without_origin_paths(config.dump()));
}

Json checksums_of(const Cluster& cluster, const StoredModel& model, bool with_head = false) {
  const Architecture& architecture = model.architecture();
  std::vector<std::string> names;
  for (const LinearSpec* linear : architecture.linears()) names.push_back(linear->weight());
  for (const TensorShape& tensor : architecture.other_tensors()) names.push_back(tensor.name);
  // No layer's input depends on the head.
  if (architecture.head != architecture.embedding) std::erase(names, architecture.head);
  if (with_head) names.push_back(architecture.head);
  Json own = Json::object();
  cluster.together([&] {
    for (std::size_t i = cluster.rank(); i < names.size(); i += cluster.size()) {
      const LogicalTensor& tensor = model.logical().tensors().at(names[i]);
      Checksum checksum;
      for (const Range piece : pieces_of(tensor.shape)) {
        checksum.add(model.logical().read(tensor, piece));
      }
      own[names[i]] = checksum.hex();
    }
  });
  Json all = Json::object();
  for (const std::string& part : cluster.gather_text(own.dump())) all.update(Json::parse(part));
  return all;
}

}  // namespace

std::string fingerprint_of(const Cluster& cluster, const StoredModel& model) {
  return checksum_of_text(config_of(model).dump() + checksums_of(cluster, model, true).dump());
}

void describe_statistics(const Cluster& cluster, const StoredModel& model,
                         const Provenance& provenance, Hdf5Writer* file) {
  const Json checksums = checksums_of(cluster, model);
  cluster.together([&] {
    if (file == nullptr) return;
    file->set_attribute("format", std::string(kFormat));
    file->set_attribute("version", kVersion);
    file->set_attribute("config", config_of(model).dump());
    file->set_attribute("tensors", checksums.dump());
    file->set_attribute("samples", provenance.samples);
    file->set_attribute("tokens", provenance.tokens);
    file->set_attribute("distinct_tokens", provenance.distinct_tokens);
    file->set_attribute("data_checksum", provenance.data_checksum);
    file->set_attribute("inputs", provenance.inputs);
    file->set_attribute("smoothed", Index{provenance.smoothed ? 1 : 0});
    file->set_attribute("held_out", provenance.held_out);
    file->set_attribute("precision", provenance.precision);
    file->set_attribute("device", provenance.device);
  });
}

void StatisticsWriter::add(const Site& site, const InputStatistics& inputs) {
  const Index size = std::ssize(inputs.features);
  std::vector<double> squares;
  std::vector<float> largest;
  for (const FeatureStatistic& feature : inputs.features) {
    squares.push_back(feature.squares);
    largest.push_back(feature.largest);
  }
  file_.add(dataset(site, "squares"), {size}, std::move(squares));
  file_.add(dataset(site, "largest"), {size}, std::move(largest));
  if (!with_hessians_) return;
  std::vector<float> hessian = inputs.hessian.download();
  for (Index row = 1; row < size; ++row) {
    std::memmove(&hessian[row * size], &hessian[row * padded_stride(size)], size * sizeof(float));
  }
  hessian.resize(size * size);
  file_.add(dataset(site, "hessian"), {size, size}, std::move(hessian));
}

void StatisticsWriter::write(Worker worker, const BlockSpec& block, const Site& site,
                             const InputStatistics& inputs) {
  worker.cluster.together([&] {
    if (is_root_ || block.is_expert) add(site, inputs);
  });
  if (!block.is_expert) flush();
}

void StatisticsWriter::write(const BlockSpec& block, CacheRange range) {
  if (is_root_) file_.add(cache_dataset(block), {2}, std::vector{range.keys, range.values});
  flush();
}

void StatisticsWriter::write(const BlockSpec& block, const Routing& routing) {
  std::vector<double> counts;
  for (const Route& route : routing.routes) {
    counts.insert(counts.end(),
                  {static_cast<double>(route.routed), static_cast<double>(route.borrowed)});
  }
  if (is_root_)
    file_.add(routing_dataset(block), {std::ssize(routing.routes), 2}, std::move(counts));
  flush();
}

SavedStatistics::SavedStatistics(Path path, const StoredModel& model, const Method& method)
    : path_(std::move(path)), file_(path_) {
  read_provenance();
  compare_fingerprint("config", config_of(model));
  for (const BlockSpec* spec : model.architecture().blocks_and_experts()) {
    const BlockSpec& block = *spec;
    if (block.mixture) static_cast<void>(routing(block));
    for (const Site& site : block.sites) {
      static_cast<void>(features(site));
      const bool needs_hessian = std::ranges::any_of(
          site.linears, [&](const LinearSpec& each) { return method.needs(each.module).hessian; });
      const std::string name = dataset(site, "hessian");
      const std::vector shape(2, site.columns());
      if (!needs_hessian || (file_.contains(name) && file_.shape(name) == shape)) continue;
      throw InputError(path_, "holds no Hessians, and this job needs them",
                       R"(save the statistics again with --set 'keep=["hessians"]')");
    }
  }
}

std::function<bool(const std::string&)> SavedStatistics::sites_in(const Path& path) {
  return [file = std::make_shared<Hdf5Reader>(path)](const std::string& module) {
    return file->contains(dataset({.linears = {{module, 0, 0}}}, "squares"));
  };
}

std::string SavedStatistics::text(const std::string& attribute) const {
  if (std::optional<std::string> value = file_.text_attribute(attribute)) return *value;
  throw InputError(path_, "lacks the attribute '" + attribute + "'", kSaveAgain);
}

Index SavedStatistics::integer(const std::string& attribute) const {
  if (const std::optional<Index> value = file_.integer_attribute(attribute)) return *value;
  throw InputError(path_, "lacks the attribute '" + attribute + "'", kSaveAgain);
}

void SavedStatistics::read_provenance() {
  if (file_.text_attribute("format") != kFormat) {
    throw InputError(path_, "is not a file of shardpress's statistics", kSaveAgain);
  }
  if (const Index version = integer("version"); version != kVersion) {
    throw InputError(path_,
                     fmt::format("has version {}, and this release reads {}", version, kVersion),
                     "use the release that wrote it, or a later one");
  }
  provenance_ = {
      integer("samples"),       integer("tokens"),   text("data_checksum"), text("inputs"),
      integer("smoothed") != 0, integer("held_out"), text("precision"),     text("device")};
  provenance_.distinct_tokens =
      file_.integer_attribute("distinct_tokens").value_or(provenance_.tokens);
  std::vector<std::string> reasons;
  if (provenance_.inputs != "dense") reasons.push_back("inputs '" + provenance_.inputs + "'");
  if (provenance_.smoothed) reasons.emplace_back("smoothing");
  if (provenance_.held_out > 0) reasons.emplace_back("samples held out");
  if (reasons.empty()) return;
  throw InputError(path_,
                   "was saved with " + join(reasons, " and ") +
                       ", so it does not describe the dense model on all the samples",
                   kSaveAgain);
}

void SavedStatistics::compare_fingerprint(const std::string& section, const Json& own) const {
  const Json saved = parse_json(without_origin_paths(text(section)), path_, kSaveAgain);
  std::set<std::string> keys;
  for (const Json* each : {&own, &saved}) {
    for (const auto& member : each->items()) keys.insert(member.key());
  }
  std::vector<std::string> differences;
  for (const std::string& key : keys) {
    const Json here = own.value(key, Json());
    const Json there = saved.is_object() ? saved.value(key, Json()) : Json();
    if (here == there || key == "tie_word_embeddings") continue;
    differences.push_back(
        section == "tensors" ? key
                             : fmt::format("{} is {}, and was {}", key, brief(here), brief(there)));
  }
  if (differences.empty()) return;
  if (differences.size() == 1 && differences.front().starts_with(kCastKey)) {
    throw InputError(path_,
                     fmt::format("was taken with the model in {}, and this job casts it to {}",
                                 brief(saved.value(kCastKey, Json())), brief(own.at(kCastKey))),
                     "give both jobs the same 'dtype'");
  }
  if (const std::size_t count = differences.size(); count > kDifferencesShown) {
    differences.resize(kDifferencesShown);
    differences.push_back(fmt::format("{} more", count - kDifferencesShown));
  }
  throw InputError(path_,
                   fmt::format("is from another model, which differs in its {}: {}", section,
                               join(differences, "; ")),
                   kSaveAgain);
}

void SavedStatistics::check_model(const Cluster& cluster, const StoredModel& model) const {
  const Json checksums = checksums_of(cluster, model);
  cluster.together([&] { compare_fingerprint("tensors", checksums); });
}

std::vector<FeatureStatistic> SavedStatistics::features(const Site& site) const {
  const Index size = site.columns();
  const std::vector squares = file_.read<double>(dataset(site, "squares"), {size});
  const std::vector largest = file_.read<float>(dataset(site, "largest"), {size});
  std::vector<FeatureStatistic> features(size);
  for (Index i = 0; i < size; ++i) {
    if (squares[i] < 0 || largest[i] < 0 || !std::isfinite(squares[i] + largest[i])) {
      throw InputError(path_, dataset(site, "") + " holds a negative or infinite value",
                       kSaveAgain);
    }
    features[i] = {squares[i], largest[i]};
  }
  return features;
}

InputStatistics SavedStatistics::read(Worker worker, const Site& site, bool with_hessian) const {
  const Index size = site.columns();
  InputStatistics inputs;
  if (with_hessian) inputs.hessian = allocate_square(worker, size);
  worker.cluster.together([&] {
    inputs.features = features(site);
    if (!with_hessian) return;
    const Hdf5Dataset stored = file_.open(dataset(site, "hessian"));
    const Matrix hessian = inputs.hessian_view();
    for_each_piece({0, size}, round_up(rows_per_read(size), stored.chunk_rows()), [&](Range rows) {
      const std::vector values = stored.read<float>({rows, {0, size}});
      std::vector<float> padded(rows.size() * hessian.stride);
      for (Index row = 0; row < rows.size(); ++row) {
        std::copy_n(&values[row * size], size, &padded[row * hessian.stride]);
      }
      worker.device.upload(std::as_bytes(std::span(padded)), hessian.at(rows.begin));
    });
  });
  return inputs;
}

CacheRange SavedStatistics::cache_range(const BlockSpec& block) const {
  const std::vector range = file_.read<float>(cache_dataset(block), {2});
  return {range[0], range[1]};
}

Routing SavedStatistics::routing(const BlockSpec& block) const {
  const Index experts = std::ssize(block.experts());
  const std::vector counts = file_.read<double>(routing_dataset(block), {experts, 2});
  const auto is_count = [&](double each) {
    return each >= 0 && each <= static_cast<double>(provenance_.tokens);
  };
  if (!std::ranges::all_of(counts, is_count)) {
    throw InputError(path_, routing_dataset(block) + " holds what is no count of its tokens",
                     kSaveAgain);
  }
  Routing routing;
  for (Index i = 0; i < experts; ++i) {
    routing.routes.push_back({.routed = static_cast<Index>(counts[2 * i]),
                              .borrowed = static_cast<Index>(counts[2 * i + 1])});
  }
  return routing;
}

}  // namespace shardpress
