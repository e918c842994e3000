#include "tools/describe.h"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "cli/arguments.h"

namespace shardpress {
namespace {

std::string description_json(const Path& given) {
  const Path file = std::filesystem::is_directory(given) ? given / kConfigName : given;
  const Json config = read_json_object(file, "give a model's config.json, or its folder");
  const ConfigDescription description = describe_config(Fields(config, file));
  Json result{{"version", 1},
              {"vocabulary", description.vocabulary},
              {"cannot_run", description.cannot_run ? Json(*description.cannot_run) : Json()}};
  for (const DescribedTensor& tensor : description.tensors) {
    Json& entry = result["tensors"].emplace_back(
        Json{{"name", tensor.name}, {"shape", tensor.shape}, {"role", tensor.role}});
    if (tensor.inputs > 0) entry["inputs"] = tensor.inputs;
    if (tensor.site) entry["site"] = *tensor.site;
  }
  return pretty(result);
}

}  // namespace

void run(const DescribeArguments& arguments, const Context& context) {
  const Cluster& cluster = context.worker.cluster;
  context.print(cluster.agreed(
      [&] { return cluster.is_root() ? description_json(arguments.config) : std::string(); }));
}

}  // namespace shardpress
