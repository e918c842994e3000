#include "forward/checks.h"

#include <fmt/core.h>

#include <array>

namespace shardpress {

Index default_sample_length(const Architecture& model) {
  return std::min<Index>(2048, model.context);
}

void check_runnable(const StoredModel& model, std::span<const Sample> samples, Log& log) {
  const Architecture& architecture = model.architecture();
  if (architecture.cannot_run) throw InputError(*architecture.cannot_run);
  const Index longest = std::ssize(*std::ranges::max_element(samples, {}, &Sample::size));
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
