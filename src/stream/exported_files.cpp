#include "stream/exported_files.h"

#include <fmt/format.h>

#include "base/strings.h"
#include "io/gguf_file.h"
#include "io/mindspore_file.h"
#include "io/pdparams_file.h"
#include "io/torch_file.h"

namespace shardpress {
namespace {

constexpr Index kPieceElements = Index{1} << 20;

using Tensors = std::span<const NamedTensors::value_type>;

// Threads read ahead, from one tensor into the next.
void feed_tensors(Tensors tensors, int threads, PassProgress& progress, const ByteSink& sink) {
  std::vector<std::pair<const LazyTensor*, Range>> pieces;
  for (const auto& named : tensors) {
    const LazyTensor& tensor = named.second;
    const auto add = [&](Range piece) { pieces.emplace_back(&tensor, piece); };
    if (tensor.pieces) {
      std::ranges::for_each(*tensor.pieces, add);
    } else {
      for_each_piece({0, tensor.elements()}, round_up(kPieceElements, tensor.step), add);
    }
  }
  const auto read = [&](Index i) { return pieces[i].first->read(pieces[i].second); };
  const auto write = [&](const Bytes& bytes) {
    sink(bytes);
    progress.advance(std::ssize(bytes));
  };
  if (pieces.size() == 1) return write(read(0));
  pipeline(std::ssize(pieces), threads, read, write);
}

}  // namespace

Index exporting_bytes(int threads) {
  // The most is for a row of FP8 blocks, as floats.
  constexpr Index kPerThread = 24'000'000;
  return kPerThread * (std::min(threads, kMostPipelineThreads) + 1);
}

FileRecord write_exported_file(const ExportedFile& file, const Path& path, int threads,
                               PassProgress& progress, const std::function<void()>& before_commit) {
  const std::vector<TensorSpec> specs = file.specs();
  const Tensors tensors = file.tensors;
  // Reading ahead into other tensors would push out the bands that a transposing one keeps.
  const bool reads_across =
      std::ranges::none_of(tensors, [](const auto& each) { return each.second.transposes; });
  const Index run = reads_across ? std::max<Index>(std::ssize(tensors), 1) : 1;
  const TensorFeed feed = [&](std::size_t i, const ByteSink& sink) {
    feed_tensors(tensors.subspan(i, 1), threads, progress, sink);
  };
  OutputFile output(path);
  switch (file.container) {
    case Container::kSafetensors:
      append_text(output, make_safetensors_header(specs, file.framework));
      for_each_piece({0, std::ssize(tensors)}, run, [&](Range some) {
        feed_tensors(tensors.subspan(some.begin, some.size()), threads, progress,
                     [&](std::span<const std::byte> bytes) { output.append(bytes); });
      });
      break;
    case Container::kGguf:
      append_text(output, file.header);
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        feed(i, [&](std::span<const std::byte> bytes) { output.append(bytes); });
        output.append(Bytes(round_up(output.size(), kGgufAlignment) - output.size()));
      }
      break;
    case Container::kTorch:
      write_torch_file(output, specs, feed);
      break;
    case Container::kPdparams:
      write_pdparams_file(output, specs, feed);
      break;
    case Container::kMindSpore:
    case Container::kMindSporeWithCrc:
      write_mindspore_file(output, specs, feed, file.container == Container::kMindSporeWithCrc);
      break;
  }
  if (before_commit) before_commit();
  return output.commit();
}

FileRecords write_exported_files(const HostContext& context, const std::vector<ExportedFile>& files,
                                 const Path& folder, const FileCommitted& committed,
                                 const std::set<std::string>& skipped) {
  std::vector<const ExportedFile*> own;
  Index bytes = 0;
  Index turn = 0;
  for (const ExportedFile& file : files) {
    if (skipped.contains(file.name) || turn++ % context.cluster.size() != context.cluster.rank())
      continue;
    own.push_back(&file);
    bytes += file.tensor_bytes();
  }
  PassProgress progress(context.log, "writing", bytes);
  FileRecords records;
  context.cluster.together([&] {
    for (const ExportedFile* file : own) {
      records[file->name] =
          write_exported_file(*file, folder / file->name, context.threads, progress);
      if (committed) committed(file->name, records[file->name]);
    }
  });
  return records;
}

void log_warnings(const Exported& exported, Log& log) {
  for (const std::string& warning : exported.warnings) log.warn(warning);
  if (exported.dropped.empty()) return;
  log.warn(fmt::format("leaving out {} that the format has no place for, such as {}",
                       counted(std::ssize(exported.dropped), "tensor"), exported.dropped.front()));
}

}  // namespace shardpress
