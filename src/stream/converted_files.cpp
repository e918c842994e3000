#include "stream/converted_files.h"

#include "stream/deal_files.h"
#include "stream/masking.h"

namespace shardpress {
namespace {

using enum Converted::Content;

Bytes bytes_of(const std::vector<Index>& integers) {
  const auto bytes = std::as_bytes(std::span(integers));
  return {bytes.begin(), bytes.end()};
}

// A piece's share of an output tensor. For row offsets, that is still the count of each row.
Bytes make_piece(const LogicalCheckpoint& source, const Converted& tensor, Range elements) {
  if (tensor.content == kShape) return bytes_of(tensor.source_shape());
  if (tensor.content == kWhole) return tensor.read(source, elements);
  MaskedRows rows = tensor.mask->encode(tensor.read(source, elements));
  if (tensor.content == kRowOffsets) return bytes_of(rows.counts);
  return std::move(tensor.content == kMask ? rows.mask : rows.values);
}

void counts_to_offsets(Bytes& integers, Index& offset) {
  for (std::size_t at = 0; at < integers.size(); at += sizeof offset) {
    Index count = 0;
    std::memcpy(&count, &integers[at], sizeof count);
    std::memcpy(&integers[at], &offset, sizeof offset);
    offset += count;
  }
}

}  // namespace

ShardGroup plan_files(const Conversion& conversion, Index max_bytes) {
  std::vector<PlannedTensor> tensors;
  tensors.reserve(conversion.tensors.size());
  for (const auto& [name, tensor] : conversion.tensors)
    tensors.push_back({tensor, Origin::kCopied});
  ShardGroup shards = plan_shards({tensors}, max_bytes).front();
  if (shards.size() == 1) shards.front().name = kSingleFileName;
  return shards;
}

FileRecord write_shard(const LogicalCheckpoint& source, const Conversion& conversion,
                       const PlannedShard& shard, const Path& folder, int threads,
                       PassProgress& progress) {
  std::vector<std::pair<const Converted*, Range>> pieces;
  for (const PlannedTensor& planned : shard.tensors) {
    const Converted& tensor = conversion.tensors.at(planned.name);
    std::vector<Range> ranges = tensor.mask ? pieces_of(*tensor.mask) : pieces_of(tensor.shape);
    if (tensor.content == kShape) ranges.resize(1);
    for (const Range range : ranges) pieces.emplace_back(&tensor, range);
  }
  OutputFile file(folder / shard.name);
  const std::string header = shard.header();
  file.append(std::as_bytes(std::span(header)));
  auto next = pieces.begin();
  Index offset = 0;
  pipeline(
      std::ssize(pieces), threads,
      [&](Index i) { return make_piece(source, *pieces[i].first, pieces[i].second); },
      [&](Bytes bytes) {
        const auto [tensor, elements] = *next++;
        if (elements.begin == 0) offset = 0;
        if (tensor->content == kRowOffsets) counts_to_offsets(bytes, offset);
        file.append(bytes);
        progress.advance(std::ssize(bytes));
      });
  FileRecord record = file.commit();
  if (record.bytes == std::ssize(header) + shard.tensor_bytes()) return record;
  throw RunError(source.checkpoint().folder(), "changed while it was being read",
                 "run the command again once nothing writes to it");
}

FileRecords write_shards(const HostContext& context, const LogicalCheckpoint& source,
                         const Conversion& conversion, const ShardGroup& shards,
                         const Path& folder) {
  std::vector<const PlannedShard*> files;
  for (const PlannedShard& shard : shards) files.push_back(&shard);
  const auto write = [&](const PlannedShard& shard, PassProgress& progress) {
    return write_shard(source, conversion, shard, folder, context.threads, progress);
  };
  return gather_records(context.cluster, deal_files(context, files, write));
}

}  // namespace shardpress
