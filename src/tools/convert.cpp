#include "tools/convert.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "checkpoint/side_files.h"
#include "job/built_in.h"
#include "job/output_folder.h"
#include "job/resumption.h"
#include "stream/converted_files.h"
#include "tools/source.h"

namespace shardpress {
namespace {

// Room for the run's records, and for each tensor's lines in a header and the index.
constexpr Index kSlackBytes = Index{256} << 10;
constexpr Index kSlackPerTensor = 512;
// Stands for the folder of tensors in memory, since no output can overlap it.
constexpr const char* kNowhere = "/dev/null";

Json describe(const ConvertRequest& request) {
  return {{"format", request.format},
          {"dtype", request.dtype ? Json(*request.dtype) : Json()},
          {"renames", request.renames},
          {"ignore", request.ignore},
          {"max_shard_size", request.max_shard_bytes}};
}

// Its output would have the whole model's config, and a loader would invent the other weights.
void refuse_one_shard(const ModelLocation& input) {
  const Path index = input.folder / kIndexName;
  if (!input.file || !std::filesystem::exists(index)) return;
  const Json json = read_json_object(index, "copy or download the model again");
  const Fields places = Fields(json, index).object("weight_map");
  const std::vector<std::string> names = places.keys();
  const Index own = std::ranges::count_if(
      names, [&](const auto& name) { return places.text(name) == input.file->filename(); });
  if (own == 0 || own == std::ssize(names)) return;
  throw InputError(*input.file, "is only one shard of a model", "give the model's folder");
}

void log_what_is_left(const Conversion& conversion, const SideFiles& side_files, Log& log) {
  if (!conversion.dropped.empty()) {
    log.info(fmt::format("dropping {} of activations, such as {}",
                         counted(std::ssize(conversion.dropped), "scale"),
                         conversion.dropped.front()));
  }
  if (!side_files.left_behind.empty()) {
    log.info("not copying other weights, or hidden and linked folders: " +
             join(side_files.left_behind, ", "));
  }
  if (!side_files.placeholders.empty()) {
    log.warn("these are large-file placeholders, and will be in the output too: " +
             join(side_files.placeholders, ", "));
  }
}

}  // namespace

ConvertSummary convert(const Crew& crew, const ConvertRequest& request) {
  crew.cluster.together([&] { refuse_one_shard(locate_model(request.input)); });
  return convert(crew, request, open_on_all_ranks(crew.cluster, request.input));
}

ConvertSummary convert(const Crew& crew, const ConvertRequest& request,
                       const LogicalCheckpoint& source) {
  const Cluster& cluster = crew.cluster;
  const Path& from = source.checkpoint().folder();
  check_same_view(cluster, "the command line", pretty(describe(request)));
  SideFiles side_files;
  cluster.together([&] {
    if (!cluster.is_root()) return;
    if (!source.checkpoint().has_config()) {
      throw InputError(request.input, "has no config.json beside it",
                       "give the folder of a whole Hugging Face checkpoint");
    }
    OutputFolder::check(request.output, from.empty() ? kNowhere : from, request.overwrite);
    if (!from.empty()) side_files = find_side_files(source.checkpoint());
  });
  const Conversion conversion = plan_conversion(crew, request, source);
  const ShardGroup shards = plan_files(conversion, request.max_shard_bytes);
  log_what_is_left(conversion, side_files, crew.log);

  ConvertSummary summary{source.stored_bytes(), 0, std::ssize(shards)};
  std::vector<std::string> names = side_files.carried;
  names.insert(names.end(), {kConfigName, kIndexName});
  for (const PlannedShard& shard : shards) {
    names.push_back(shard.name);
    summary.output_bytes += shard.tensor_bytes();
  }
  const Path staging = OutputFolder::staging(request.output);
  std::optional<OutputFolder> output;
  FileRecords files;
  cluster.together([&] {
    if (!cluster.is_root()) return;
    output.emplace(request.output, request.overwrite, names,
                   summary.output_bytes + side_files.carried_bytes + kSlackBytes +
                       kSlackPerTensor * std::ssize(conversion.tensors),
                   crew.log);
    check_work_may_go(request.output, request.overwrite, "this is a conversion");
    output->clear();
  });
  try {
    const Path desk = open_desk(cluster, request.output, output, crew.log);
    cluster.together([&] {
      for (const std::string& name : side_files.carried) {
        files[name] = copy_side_file(from / name, staging / name);
      }
    });
    FileRecords written = write_shards(crew, source, conversion, shards, desk);
    cluster.together([&] {
      if (output) move_files(written, desk, staging);
    });
    files.merge(written);
  } catch (const AgreedError&) {
    if (output) output->discard();
    throw;
  }
  cluster.together([&] {
    if (!output) return;
    Json report = describe(request);
    report.update(
        {{"version", 1},
         {"program", {{"version", program_version()}}},
         {"source", from.empty() ? Json() : Json(std::filesystem::absolute(from).string())},
         {"source_bytes", summary.source_bytes},
         {"output_bytes", summary.output_bytes},
         {"warnings", crew.log.warnings()},
         {"dropped_tensors", conversion.dropped},
         {"files_left_behind", side_files.left_behind}});
    write_file(OutputFolder::staged_record(request.output, "report.json"), pretty(report));
    if (shards.size() > 1)
      files[kIndexName] = write_file(staging / kIndexName, make_index({shards}));
    output->publish(files, conversion.config);
  });
  return summary;
}

}  // namespace shardpress
