#include "stream/exported_files.h"

#include <fmt/core.h>

#include "base/strings.h"
#include "io/mindspore_file.h"
#include "io/pdparams_file.h"
#include "io/torch_file.h"
#include "stream/deal_files.h"

namespace shardpress {
namespace {

constexpr Index kPieceElements = Index{1} << 20;

void feed_tensor(const LazyTensor& tensor, int threads, PassProgress& progress,
                 const ByteSink& sink) {
  const Index size = round_up(kPieceElements, tensor.step);
  const Index count = ceil_div(tensor.elements(), size);
  const auto read = [&](Index i) {
    return tensor.read(Range{i, i + 1}.scaled(size).overlap({0, tensor.elements()}));
  };
  const auto write = [&](const Bytes& bytes) {
    sink(bytes);
    progress.advance(std::ssize(bytes));
  };
  if (count == 1) return write(read(0));
  pipeline(count, threads, read, write);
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
  const TensorFeed feed = [&](std::size_t i, const ByteSink& sink) {
    feed_tensor(file.tensors[i].second, threads, progress, sink);
  };
  OutputFile output(path);
  switch (file.container) {
    case Container::kSafetensors:
      append_text(output, make_safetensors_header(specs, file.framework));
      for (std::size_t i = 0; i < specs.size(); ++i)
        feed(i, [&](std::span<const std::byte> bytes) { output.append(bytes); });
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

FileRecords write_exported_files(const HostContext& context,
                                 const std::vector<const ExportedFile*>& files, const Path& folder,
                                 const FileCommitted& committed) {
  return deal_files(context, files, [&](const ExportedFile& file, PassProgress& progress) {
    FileRecord record = write_exported_file(file, folder / file.name, context.threads, progress);
    if (committed) committed(file.name, record);
    return record;
  });
}

void log_warnings(const Exported& exported, Log& log) {
  for (const std::string& warning : exported.warnings) log.warn(warning);
  if (exported.dropped.empty()) return;
  log.warn(fmt::format("leaving out {} that the format has no place for, such as {}",
                       counted(std::ssize(exported.dropped), "tensor"), exported.dropped.front()));
}

}  // namespace shardpress
