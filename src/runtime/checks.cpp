#include "runtime/checks.h"

#include <fmt/format.h>

#include <array>

namespace shardpress {
namespace {

// The config of a renamed ChatGLM2-32K can pass for ChatGLM3's, but its own code cannot.
void check_own_code(const Checkpoint& files) {
  const Path code = files.folder() / "modeling_chatglm.py";
  if (std::error_code ignored; !std::filesystem::is_regular_file(code, ignored) ||
                               files.config().number("rope_ratio", 1) == 1)
    return;
  if (read_file(code).find("/ self.rope_ratio") == std::string::npos) return;
  throw InputError(code,
                   "divides the positions by 'rope_ratio', which the forward pass does not support",
                   "compress the model with a job that needs no data, such as --job fp8");
}

}  // namespace

Index default_sample_length(const Architecture& model) {
  return std::min<Index>(2048, model.context);
}

void check_runnable(const StoredModel& model, std::span<const Sample> samples, Log& log) {
  check_runnable(model, std::ssize(*std::ranges::max_element(samples, {}, &Sample::size)), log);
}

void check_runnable(const StoredModel& model, Index longest, Log& log) {
  const Architecture& architecture = model.architecture();
  if (architecture.cannot_run) throw InputError(*architecture.cannot_run);
  if (architecture.family == "chatglm") check_own_code(model.checkpoint());
  if (longest <= architecture.context) return;
  const std::string problem = fmt::format("samples of {} tokens exceed the model's context of {}",
                                          longest, architecture.context);
  if (architecture.position_embedding) {
    throw InputError(model.checkpoint().folder() / kConfigName, problem,
                     fmt::format("use a length of at most {}", architecture.context));
  }
  log.warn(problem);
}

std::string checksum_of(std::span<const Sample> samples) {
  Checksum checksum;
  for (const Sample& sample : samples) {
    const std::array length{static_cast<TokenId>(sample.size())};
    checksum.add(std::as_bytes(std::span(length)));
    checksum.add(std::as_bytes(std::span(sample)));
  }
  return checksum.hex();
}

void check_same_inputs(const Cluster& cluster, const StoredModel& model,
                       std::span<const Sample> samples, const std::string& settings) {
  std::string inputs = settings + checksum_of(samples) + pretty(model.checkpoint().config_json());
  for (const auto& [name, tensor] : model.checkpoint().tensors()) {
    inputs += name + std::string(tensor.dtype.name) + format_shape(tensor.shape);
  }
  cluster.require_equal(inputs,
                        {"the ranks", "have read different jobs, models or data",
                         "give every rank the same command, and files that all nodes share"});
}

}  // namespace shardpress
