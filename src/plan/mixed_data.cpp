#include "plan/mixed_data.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/strings.h"

namespace shardpress {

namespace {

// A model that has no start token saw each text after the end of another.
TokenId first_token(const StoredModel& model) {
  const Fields whole = model.checkpoint().config();
  for (const char* key : {"bos_token_id", "eos_token_id"}) {
    for (const Fields& config : {text_config(whole), whole}) {
      if (!config.has_content(key)) continue;
      const Index id = config.is_list(key) ? config.sizes(key).front() : config.integer(key);
      if (id >= 0 && id < model.architecture().vocabulary) return static_cast<TokenId>(id);
    }
  }
  throw whole.error("bos_token_id", "names no token, so the model has none to start a sample with",
                    "add the key, or remove 'calibration.generate'");
}

}  // namespace

Index count_read_samples(const Job& job) {
  return std::max<Index>(1, std::llround(real(job.samples) * (1 - job.generated_share)));
}

Samples read_mixed_data(const Job& job, const StoredModel& model, Index length, Log& log) {
  const Index total = count_read_samples(job);
  Samples all{.lack_start_token = true};
  double share = 0;
  Index dealt = 0;
  for (const DataFile& file : job.data) {
    share += file.share;
    const Index count = std::llround(share * real(total)) - dealt;
    dealt += count;
    if (count == 0) {
      throw InputError(file.path,
                       "has so small a share that it gives none of the " + counted(total, "sample"),
                       "raise its share or calibration.samples, or leave it out");
    }
    Samples own = read_samples({.data = file.path,
                                .model = model.checkpoint().folder(),
                                .count = count,
                                .length = length,
                                .seed = job.seed,
                                .vocabulary = model.architecture().vocabulary,
                                .starts_every_window = model.architecture().needs_start_token,
                                .log = &log});
    if (job.data.size() > 1 && std::ssize(own.rows) < count) {
      log.warn(fmt::format("{} has only {}, where its share is {}", file.path.filename().string(),
                           counted(std::ssize(own.rows), "sample"), count));
    }
    std::ranges::move(own.rows, std::back_inserter(all.rows));
    all.available += own.available;
    all.cut += own.cut;
    all.dropped += own.dropped;
    all.lack_start_token &= own.lack_start_token;
    all.reading_bytes = std::max(all.reading_bytes, own.reading_bytes);
  }
  return all;
}

Generation plan_generation(const Job& job, const StoredModel& model, Index length,
                           Index read_tokens) {
  Generation generation{.length = std::min(length, job.generated_length),
                        .start = first_token(model),
                        .seed = job.seed};
  const double tokens = real(read_tokens) * job.generated_share / (1 - job.generated_share);
  generation.samples = std::clamp<Index>(std::llround(tokens / real(generation.length)), 1,
                                         ceil_div(job.samples * length, generation.length));
  check_generation(model.source(), generation);
  return generation;
}

}  // namespace shardpress
