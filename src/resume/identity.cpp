#include "resume/identity.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/private_names.h"
#include "base/strings.h"
#include "output/publisher.h"
#include "plan/size_choice.h"
#include "recipe/document.h"
#include "runtime/checks.h"

namespace shardpress {
namespace {

std::string describe_data(const Plan& plan) {
  if (plan.statistics) {
    const Provenance& saved = plan.statistics->provenance();
    return fmt::format("statistics of {} ({}), in {} on {}", counted(saved.tokens, "token"),
                       saved.data_checksum, saved.precision, saved.device);
  }
  if (!plan.samples) return "none";
  return fmt::format("{} with {} ({})", counted(std::ssize(plan.calibration_rows()), "sample"),
                     counted(plan.calibration_tokens(), "token"),
                     checksum_of(plan.calibration_rows()));
}

// Stored identities count the single experts of fused tensors only in the first families.
std::string checksum_of_headers(const StoredModel& model) {
  Checksum checksum;
  for (const auto& [name, tensor] : model.checkpoint().tensors()) {
    const LogicalTensor* logical = model.logical().find(name);
    const bool is_view = logical != nullptr && logical->form == LogicalTensor::Form::kUnfused;
    if (is_view && !model.was_always_described()) continue;
    const std::string entry = name + std::string(tensor.dtype.name) + format_shape(tensor.shape);
    checksum.add(std::as_bytes(std::span(entry)));
  }
  return checksum.hex();
}

const Json& member(const Json& object, const std::string& key) {
  static const Json kAbsent;
  return object.is_object() && object.contains(key) ? object[key] : kAbsent;
}

std::string shown(const Json& value) { return value.is_null() ? "absent" : brief(value); }

// `owner` starts each line, and `key` is the dotted place of the two values.
void compare(const std::string& owner, const std::string& key, const Json& now, const Json& then,
             std::vector<std::string>& found) {
  if (now == then) return;
  if (now.is_object() && then.is_object()) {
    std::set<std::string> keys;
    for (const Json* each : {&now, &then}) {
      for (const auto& entry : each->items()) keys.insert(entry.key());
    }
    for (const std::string& inner : keys) {
      compare(owner, key.empty() ? inner : fmt::format("{}.{}", key, inner), member(now, inner),
              member(then, inner), found);
    }
  } else if (now.is_array() && then.is_array() && now.size() == then.size()) {
    for (std::size_t i = 0; i < now.size(); ++i)
      compare(owner, fmt::format("{}[{}]", key, i), now[i], then[i], found);
  } else {
    found.push_back(fmt::format("{}{} is {}, and was {}", owner, key, shown(now), shown(then)));
  }
}

// A finished output keeps the identity, and a source may move.
void shorten_paths(Json& config) {
  if (config.is_structured()) {
    for (Json& inner : config) shorten_paths(inner);
  }
  if (!config.is_string()) return;
  const std::string text = config;
  if (text.size() > 1 && text.starts_with('/')) config = base_name(text);
}

Json comparable(const std::string& identity) {
  Json parsed = Json::parse(without_origin_paths(identity));
  if (member(parsed, "config").is_object()) shorten_paths(parsed["config"]);
  if (member(parsed, "job").is_object()) complete_stored_job(parsed["job"]);
  return parsed;
}

bool lies_within(const ReadRun& run, Index bytes) {
  if (run.bytes < 1 || run.bytes > bytes || run.begin > bytes - run.bytes) return false;
  return run.count == 1 ||
         (run.step > 0 && run.count - 1 <= (bytes - run.bytes - run.begin) / run.step);
}

}  // namespace

std::string identity_of(const Job& job, const StoredModel& model, const Plan& plan) {
  Json keys = settings_of(plan.resolved_job);
  // Without the key, the next run also takes this for a job of release 0.2.0.
  if (job.is_continued && job.engine == "any") keys.erase("engine");
  if (const std::optional<Path>& file = job.survey_file)
    keys["kept_survey"] = checksum_of_text(read_kept_survey(*file).dump());
  Json config = model.source().checkpoint().config_json();
  shorten_paths(config);
  const Json identity{{"job", std::move(keys)},
                      {"data", describe_data(plan)},
                      {"config", std::move(config)},
                      {"tensors", checksum_of_headers(model.source())}};
  return without_origin_paths(identity.dump());
}

bool predates_engines(const std::string& identity) {
  return !member(Json::parse(identity), "job").contains("engine");
}

std::vector<std::string> differences(const std::string& identity, const std::string& earlier) {
  const Json now = comparable(identity);
  const Json then = comparable(earlier);
  std::vector<std::string> found;
  for (const auto& [key, owner] : {std::pair("job", "the job's "),
                                   {"data", "the calibration data"},
                                   {"config", "the source's config key "}}) {
    compare(owner, "", member(now, key), member(then, key), found);
  }
  if (member(now, "tensors") != member(then, "tensors"))
    found.emplace_back("the source's tensors have other names, types or shapes");
  return found;
}

std::string stamp_of(const Checkpoint& source) {
  std::string text;
  for (const Path& file : source.files()) text += stamp_of_file(file);
  return checksum_of_text(text);
}

std::vector<std::string> changed_tensors(const HostContext& context, const Checkpoint& source,
                                         const Reads& reads) {
  std::set<std::string> changed;
  std::vector<std::pair<const SourceTensor*, ReadRun>> tasks;
  std::vector<Index> sizes;
  for (const auto& [name, runs] : reads) {
    for (const ReadRun& run : std::set(runs.begin(), runs.end())) {
      const SourceTensor* tensor = source.find_read(name);
      if (tensor != nullptr && lies_within(run, tensor->bytes())) {
        tasks.emplace_back(tensor, run);
        sizes.push_back(std::min(run.count, tensor->bytes() / run.bytes) * run.bytes);
      } else {
        changed.insert(name);
      }
    }
  }
  const std::vector<std::uint64_t> hashes =
      share_out(context, "comparing the source", sizes, [&](Index task) {
        const auto& [tensor, run] = tasks[task];
        std::uint64_t hash = 0;
        for (Index i = 0; i < run.count; ++i) {
          const Index begin = run.begin + i * run.step;
          hash += hash_of_read(begin, source.read(*tensor, {begin, begin + run.bytes}));
        }
        return hash;
      });
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    if (hashes[i] != tasks[i].second.hash) changed.insert(tasks[i].first->name);
  }
  return {changed.begin(), changed.end()};
}

}  // namespace shardpress
