#include "resume/history.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/json.h"
#include "recipe/optional_json.h"

namespace shardpress {
namespace {

// A record is an object with one member, whose name is its kind.
std::string record_of(const char* kind, Json content) {
  return Json{{kind, std::move(content)}}.dump(-1, ' ', false, Json::error_handler_t::replace);
}

template <class T>
std::optional<T> optional_of(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<T>());
}

// The library would convert a float, whatever its range.
Index count_of(const Json& value) {
  if (value.is_number_integer() && value.get<Index>() >= 0) return value.get<Index>();
  throw std::out_of_range("not a count");
}

Json describe(const FileRecords& files) {
  Json listed = Json::object();
  for (const auto& [name, file] : files) listed[name] = {file.bytes, file.checksum};
  return listed;
}

FileRecords files_of(const Json& listed) {
  FileRecords files;
  for (const auto& file : listed.items()) {
    if (Path(file.key()).filename() != file.key()) throw std::out_of_range("not a file's name");
    files[file.key()] = {count_of(file.value().at(0)), file.value().at(1)};
  }
  return files;
}

Json describe(const std::string& name, const LayerOutcome& layer) {
  return {{"name", name},
          {"zeros", layer.zeros},
          {"damping", or_null(layer.damping)},
          {"fallback", static_cast<int>(layer.fallback)},
          {"output_error", or_null(layer.output_error)},
          {"had_hessian", layer.had_hessian},
          {"smoothing", or_null(layer.smoothing)},
          {"correction", or_null(layer.correction)},
          {"declined", layer.declined.to_ulong()},
          {"tokens", or_null(layer.tokens)}};
}

LayerOutcome layer_of(const Json& layer) {
  const Index fallback = count_of(layer.at("fallback"));
  if (fallback > static_cast<Index>(Fallback::kRoundedToNearest))
    throw std::out_of_range("not a fallback");
  const Json& tokens = layer.at("tokens");
  return {.spec = nullptr,
          .zeros = count_of(layer.at("zeros")),
          .damping = optional_of<double>(layer.at("damping")),
          .fallback = static_cast<Fallback>(fallback),
          .output_error = optional_of<double>(layer.at("output_error")),
          .had_hessian = layer.at("had_hessian"),
          .smoothing = optional_of<double>(layer.at("smoothing")),
          .correction = optional_of<double>(layer.at("correction")),
          .declined = static_cast<unsigned long long>(count_of(layer.at("declined"))),
          .tokens = tokens.is_null() ? std::nullopt : std::optional(count_of(tokens))};
}

void add_start(const Json& start, History& history) {
  StartRecord record{count_of(start.at("version"))};
  if (record.version <= kJournalVersion) {
    record = {record.version,    start.at("identity").dump(), start.at("stamp"),
              start.at("maker"), start.at("overwrites"),      count_of(start.at("run"))};
  }
  history.runs = record.run;
  history.start = std::move(record);
}

void add_shard(const Json& shard, History& history) {
  const FileRecords files = files_of(shard.at("file"));
  const Json errors = shard.value("weight_errors", Json::object());
  Tallies tallies;
  for (const auto& layer : shard.at("zeros").items()) {
    tallies[layer.key()] = {count_of(layer.value()),
                            optional_of<double>(errors.value(layer.key(), Json()))};
  }
  for (const auto& [name, file] : files)
    history.shards[name] = {name, file, tallies, !shard.contains("swept")};
}

void add_allocation(const Json& allocation, History& history) {
  history.allocation = {allocation.at("sparsities"), allocation.at("warnings")};
}

void add_decision(const Json& decision, History& history) {
  history.decisions[decision.at("name")] = decision.at("content");
}

void add_block(const Json& block, History& history) {
  BlockRecord record{.number = count_of(block.at("number")),
                     .warnings = block.at("warnings"),
                     .parts = files_of(block.at("parts"))};
  for (const Json& layer : block.at("layers"))
    record.layers.emplace_back(layer.at("name"), layer_of(layer));
  for (const Json& expert : block.at("experts")) {
    record.experts.emplace_back(
        expert.at(0), ExpertOutcome{nullptr, count_of(expert.at(1)), count_of(expert.at(2))});
  }
  const Index number = record.number;
  history.blocks[number] = std::move(record);
}

void add_snapshot(const Json& snapshot, History& history) {
  SnapshotRecord record{count_of(snapshot.at("block")), files_of(snapshot.at("files"))};
  for (const auto& [name, file] : record.files) {
    const Json& features = snapshot.at("features").at(name);
    record.features[name] = {count_of(features.at(0)), count_of(features.at(1))};
  }
  history.snapshot = std::move(record);
}

void add_reads(const Json& reads, History& history) {
  for (const auto& tensor : reads.items()) {
    for (const Json& run : tensor.value()) {
      if (!run.at(4).is_number_unsigned()) throw std::out_of_range("not a hash");
      history.reads[tensor.key()].push_back({count_of(run.at(0)), count_of(run.at(1)),
                                             count_of(run.at(2)), count_of(run.at(3)), run.at(4)});
    }
  }
}

void add_lengths(const Json& lengths, History& history) {
  for (const auto& file : lengths.items())
    history.lengths.bytes[file.key()] = count_of(file.value());
}

// Release 0.2.0 noted that a run had ended in an error. Its work counts as that of any other run.
void add_failure(const Json& /*failure*/, History& /*history*/) {}
void add_gap(const Json& /*gap*/, History& history) { history.has_gaps = true; }

}  // namespace

std::string encode(const StartRecord& start) {
  return record_of("start", {{"version", start.version},
                             {"identity", Json::parse(start.identity)},
                             {"stamp", start.stamp},
                             {"maker", start.maker},
                             {"overwrites", start.overwrites},
                             {"run", start.run}});
}

std::string encode(const ShardRecord& shard) {
  Json zeros = Json::object();
  Json errors = Json::object();
  for (const auto& [module, tally] : shard.tallies) {
    zeros[module] = tally.zeros;
    errors[module] = or_null(tally.weight_error);
  }
  return record_of("shard", {{"file", describe(FileRecords{{shard.name, shard.file}})},
                             {"swept", true},
                             {"zeros", zeros},
                             {"weight_errors", errors}});
}

std::string encode(const AllocationRecord& allocation) {
  return record_of("allocation",
                   {{"sparsities", allocation.sparsities}, {"warnings", allocation.warnings}});
}

std::string encode(const DecisionRecord& decision) {
  return record_of("decision", {{"name", decision.name}, {"content", decision.content}});
}

std::string encode(const BlockRecord& block) {
  Json layers = Json::array();
  for (const auto& [name, layer] : block.layers) layers.push_back(describe(name, layer));
  Json experts = Json::array();
  for (const auto& [name, expert] : block.experts)
    experts.push_back({name, expert.routed, expert.borrowed});
  return record_of("block", {{"number", block.number},
                             {"layers", std::move(layers)},
                             {"experts", std::move(experts)},
                             {"warnings", block.warnings},
                             {"parts", describe(block.parts)}});
}

std::string encode(const SnapshotRecord& snapshot) {
  Json features = Json::object();
  for (const auto& [name, range] : snapshot.features) features[name] = {range.begin, range.end};
  return record_of(
      "snapshot",
      {{"block", snapshot.block}, {"files", describe(snapshot.files)}, {"features", features}});
}

std::string encode(const LengthsRecord& lengths) { return record_of("lengths", lengths.bytes); }
std::string encode(GapRecord /*gap*/) { return record_of("gap", Json::object()); }

std::vector<std::string> encode(const Reads& reads) {
  constexpr Index kRunsPerRecord = 1000;
  std::vector<std::string> records;
  Json tensors = Json::object();
  Index count = 0;
  for (const auto& [name, runs] : reads) {
    for (const ReadRun& run : runs) {
      tensors[name].push_back({run.begin, run.bytes, run.step, run.count, run.hash});
      if (++count % kRunsPerRecord == 0)
        records.push_back(record_of("reads", std::exchange(tensors, Json::object())));
    }
  }
  if (!tensors.empty()) records.push_back(record_of("reads", std::move(tensors)));
  return records;
}

bool is_of_reads(std::string_view record) { return record.starts_with(R"({"reads":)"); }
bool is_of_lengths(std::string_view record) { return record.starts_with(R"({"lengths":)"); }

void History::add(std::string_view record) {
  using Adder = void (*)(const Json&, History&);
  static const std::map<std::string, Adder> kAdders{
      {"start", add_start},      {"shard", add_shard},       {"allocation", add_allocation},
      {"block", add_block},      {"snapshot", add_snapshot}, {"failure", add_failure},
      {"gap", add_gap},          {"reads", add_reads},       {"lengths", add_lengths},
      {"decision", add_decision}};
  try {
    const Json parsed = parse_json(record, "the journal", "");
    for (const auto& member : parsed.items()) kAdders.at(member.key())(member.value(), *this);
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception&) {
    has_gaps = true;
  }
}

std::vector<BlockStep> plan_steps(const std::vector<bool>& is_finished, bool has_samples,
                                  std::optional<Index> snapshot) {
  std::vector<BlockStep> steps;
  Index next = 0;
  for (Index block = 0; block < std::ssize(is_finished); ++block) {
    if (is_finished[block]) continue;
    bool restores = has_samples && snapshot && *snapshot > next && *snapshot <= block;
    if (restores) next = *snapshot;
    if (!has_samples) next = block;
    for (; next <= block; ++next)
      steps.push_back({next, next < block, std::exchange(restores, false)});
  }
  return steps;
}

}  // namespace shardpress
