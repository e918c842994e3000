#include "tools/convert.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/remedies.h"
#include "base/strings.h"
#include "recipe/job.h"
#include "recipe/optional_json.h"
#include "stream/exported_files.h"
#include "tools/publish.h"
#include "tools/source.h"

namespace shardpress {
namespace {

// Stands for the folder of tensors in memory, since no output can overlap it.
constexpr const char* kNowhere = "/dev/null";

Json describe(const ConvertRequest& request) {
  return {{"format", request.format},   {"dtype", or_null(request.dtype)},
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

// Returns the side files. A lone file has none, since its folder may hold anything.
SideFiles check_output(const ConvertRequest& request, const Checkpoint& source, Log& log) {
  const std::optional<std::string_view> suffix = find_format(request.format)->file_suffix;
  if (!request.copy.empty() && (suffix || !source.has_config()))
    throw InputError("--copy", "takes a folder as the input and as the output", "leave it out");
  if (suffix) {
    if (!request.output.ends_with(*suffix)) {
      throw InputError(request.output,
                       fmt::format("does not end in {}, which its loader insists on", *suffix),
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

Exported lay_out(const ConvertRequest& request, const FormatOptions& options,
                 const LogicalCheckpoint& source, Conversion& plain) {
  ModelTensors model{parse_json(plain.config, request.input, kCopyModelAgain),
                     source.checkpoint().folder()};
  for (auto& [name, tensor] : std::exchange(plain.tensors, {})) {
    if (tensor.logical->is_stored_as_is())
      source.checkpoint().add_shortcut(tensor.logical->stored.front(), tensor.data);
    model.add(name, tensor.data);
  }
  return find_format(request.format)
      ->write(model, {options, float_type_named(request.dtype.value_or("")),
                      Path(request.output).filename(), request.max_shard_bytes, nullptr,
                      public_model_name(request.input)});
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
  Publication publication{.output = request.output,
                          .overwrite = request.overwrite,
                          .input = request.input,
                          .source = source.checkpoint().folder()};
  const OutputFormat& format =
      *cluster.agreed([&] { return &conversion_format(request.format, "--to"); });
  const FormatOptions options = cluster.agreed([&] {
    if (cluster.is_root()) {
      publication.watch.add(source.checkpoint());
      publication.side_files = check_output(request, source.checkpoint(), context.log);
      publication.spared = files_of_source(source.checkpoint(), publication.side_files);
    }
    return parse_format_options(request.options, format);
  });
  Conversion conversion = plan_conversion(context, request, source);
  log_what_is_left(conversion, publication.side_files, context.log);
  if (format.has_shards) warn_of_tiny_shards(request.max_shard_bytes, context.log);
  const Exported exported = cluster.agreed([&] {
    return format.has_last_pass() ? lay_out(request, options, source, conversion)
                                  : conversion.take_shards(request.max_shard_bytes);
  });
  log_warnings(exported, context.log);
  if (request.format == "gguf" && source.quantization() != nullptr) {
    context.log.warn(
        "the source's quantized weights are written as floats; `shardpress compress` writes "
        "quantized files, and its scheme MXFP4_MOE keeps MXFP4 experts exactly");
  }

  if (format.file_suffix) {
    cluster.together([&] {
      if (cluster.is_root()) publish_file(exported, publication, context.threads, context.log);
    });
  } else {
    Json report = describe(request);
    report["source_bytes"] = source.stored_bytes();
    report["dropped_tensors"] = conversion.dropped;
    for (const std::string& name : exported.dropped) report["dropped_tensors"].push_back(name);
    publish_folder(context, publication, exported, std::move(report));
  }
  return {source.stored_bytes(), exported.tensor_bytes(), std::ssize(exported.files)};
}

}  // namespace shardpress
