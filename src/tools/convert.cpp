#include "tools/convert.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/remedies.h"
#include "base/strings.h"
#include "formats/layouts.h"
#include "recipe/format_options.h"
#include "stream/converted_files.h"
#include "stream/exported_files.h"
#include "tools/publish.h"
#include "tools/source.h"

namespace shardpress {
namespace {

// Stands for the folder of tensors in memory, since no output can overlap it.
constexpr const char* kNowhere = "/dev/null";

Json describe(const ConvertRequest& request) {
  return {{"format", request.format},   {"dtype", request.dtype ? Json(*request.dtype) : Json()},
          {"renames", request.renames}, {"ignore", request.ignore},
          {"options", request.options}, {"max_shard_size", request.max_shard_bytes}};
}

void log_what_is_left(const Conversion& conversion, const SideFiles& side_files, Log& log) {
  if (!conversion.dropped.empty()) {
    log.info(fmt::format("dropping {} of activations, such as {}",
                         counted(std::ssize(conversion.dropped), "scale"),
                         conversion.dropped.front()));
  }
  log_side_files(side_files, log);
}

bool is_single_file(const ConvertRequest& request) {
  const Layout* layout = find_layout(request.format);
  return layout != nullptr && layout->is_one_file;
}

// Returns the side files. A lone file has none, since its folder may hold anything.
SideFiles check_output(const ConvertRequest& request, const Checkpoint& source, Log& log) {
  if (!request.copy.empty() && (is_single_file(request) || !source.has_config()))
    throw InputError("--copy", "takes a folder as the input and as the output", "leave it out");
  if (is_single_file(request)) {
    const std::string_view suffix = find_layout(request.format)->suffix;
    if (!request.output.ends_with(suffix)) {
      throw InputError(request.output,
                       fmt::format("does not end in {}, which its loader insists on", suffix),
                       "add that");
    }
    check_single_output(request.output, source, request.overwrite);
    return {};
  }
  const Path& folder = source.folder();
  OutputFolder::check(request.output,
                      !source.has_config() ? Path(request.input)
                      : folder.empty()     ? kNowhere
                                           : folder,
                      request.overwrite);
  if (source.has_config())
    return folder.empty() ? SideFiles() : find_side_files(source, {request.copy, "--copy"});
  if (request.format != "hf")
    throw InputError(request.input, "has no config.json beside it",
                     "give the folder of a whole checkpoint");
  log.warn(request.input +
           " has no config.json beside it, so replace the output's empty one before you load it");
  return {};
}

// The other frameworks' formats start from plain tensors.
ConvertRequest as_plain(ConvertRequest request) {
  const Layout* layout = find_layout(request.format);
  if (layout == nullptr) return request;
  if (layout->casts && float_type_named(request.dtype.value_or(""))) request.dtype.reset();
  request.format = "hf";
  return request;
}

Exported lay_out(const ConvertRequest& request, const FormatOptions& options,
                 const LogicalCheckpoint& source, const Conversion& plain) {
  ModelTensors model{parse_json(plain.config, request.input, kCopyModelAgain),
                     source.checkpoint().folder()};
  for (const auto& [name, tensor] : plain.tensors) {
    const std::string& stored = tensor.logical->stored.front();
    LazyTensor lazy(
        tensor.dtype, tensor.shape, source.checkpoint().tensor(stored).file,
        [&source, own = &tensor](Range elements) { return own->read(source, elements); });
    if (tensor.logical->is_stored_as_is()) source.checkpoint().add_shortcut(stored, lazy);
    model.add(name, lazy);
  }
  return find_layout(request.format)
      ->write(model, {options, float_type_named(request.dtype.value_or("")),
                      Path(request.output).filename(), request.max_shard_bytes});
}

void fill_with_shards(const HostContext& context, const LogicalCheckpoint& source,
                      const Conversion& conversion, Index max_bytes, Publication& publication) {
  const ShardGroup shards = plan_files(conversion, max_bytes);
  for (const PlannedShard& shard : shards) {
    publication.weight_files.push_back(shard.name);
    publication.tensor_bytes += shard.tensor_bytes();
  }
  publication.tensors = std::ssize(conversion.tensors);
  publication.write = [&, shards](const Path& folder) {
    return write_shards(context, source, conversion, shards, folder);
  };
  if (shards.size() > 1) publication.texts[kIndexName] = make_index({shards});
  publication.config = conversion.config;
}

}  // namespace

ConvertSummary convert(const HostContext& context, const ConvertRequest& request) {
  context.cluster.together([&] { refuse_one_shard(locate_model(request.input)); });
  return convert(context, request, open_on_all_ranks(context, request.input));
}

ConvertSummary convert(const HostContext& context, const ConvertRequest& request,
                       const LogicalCheckpoint& source) {
  const Cluster& cluster = context.cluster;
  check_same_view(cluster, "the command line", pretty(describe(request)));
  Publication publication{request.output, request.overwrite, source.checkpoint().folder()};
  publication.input = request.input;
  const FormatOptions options = cluster.agreed([&] {
    check_conversion_format(request.format, "--to");
    if (cluster.is_root()) {
      publication.watch.add(source.checkpoint());
      publication.side_files = check_output(request, source.checkpoint(), context.log);
      publication.source_files = files_of_source(source.checkpoint(), publication.side_files);
    }
    return parse_format_options(request.options, request.format);
  });
  const Conversion conversion = plan_conversion(context, as_plain(request), source);
  log_what_is_left(conversion, publication.side_files, context.log);
  if (has_shards(request.format)) warn_of_tiny_shards(request.max_shard_bytes, context.log);
  Exported exported;
  if (find_layout(request.format) != nullptr) {
    exported = cluster.agreed([&] { return lay_out(request, options, source, conversion); });
    log_warnings(exported, context.log);
    publication.fill_from(context, exported);
  } else {
    fill_with_shards(context, source, conversion, request.max_shard_bytes, publication);
  }

  if (is_single_file(request)) {
    cluster.together([&] {
      if (cluster.is_root()) publish_file(exported, publication, context.threads, context.log);
    });
  } else {
    Json report = describe(request);
    report["source_bytes"] = source.stored_bytes();
    report["dropped_tensors"] = conversion.dropped;
    for (const std::string& name : exported.dropped) report["dropped_tensors"].push_back(name);
    publish_folder(context, publication, std::move(report));
  }
  return {source.stored_bytes(), publication.tensor_bytes, std::ssize(publication.weight_files)};
}

}  // namespace shardpress
