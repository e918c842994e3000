#include "data/samples/shared_samples.h"

namespace shardpress {

Samples read_on_root(const Cluster& cluster, const std::function<Samples()>& read) {
  Samples samples = cluster.agreed([&] { return cluster.is_root() ? read() : Samples(); });
  if (cluster.size() == 1) return samples;
  for (Index* count : {&samples.available, &samples.cut, &samples.dropped, &samples.reading_bytes})
    *count = cluster.max({*count}).front();
  samples.lack_start_token = cluster.max({samples.lack_start_token ? 1 : 0}).front() != 0;

  std::vector<Index> lengths;
  Sample tokens;
  for (const Sample& row : std::exchange(samples.rows, {})) {
    lengths.push_back(std::ssize(row));
    tokens.insert(tokens.end(), row.begin(), row.end());
  }
  tokens = cluster.concatenate(tokens);
  auto next = tokens.begin();
  for (const Index length : cluster.concatenate(lengths)) {
    samples.rows.emplace_back(next, next + length);
    next += length;
  }
  return samples;
}

}  // namespace shardpress
