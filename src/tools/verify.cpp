#include "tools/verify.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "checkpoint/logical_checkpoint.h"
#include "formats/output_format.h"
#include "io/gguf_file.h"
#include "models/unusual_tensors.h"
#include "output/output_folder.h"
#include "tensors/side_files.h"
#include "tools/inspect.h"
#include "tools/source.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCopyAgain = "copy the output again, or run its job again";

FileRecords listed_files(const Path& folder) {
  if (!fs::is_directory(folder)) {
    throw InputError(folder, "is not a folder", "give the output folder of compress or convert");
  }
  if (!fs::exists(folder / kConfigName) && fs::exists(OutputFolder::staging(folder))) {
    throw RunError(folder, "is unfinished", "wait for its job, or run that again");
  }
  if (!fs::exists(checksums_of(folder))) {
    throw InputError(folder, "has no shardpress/checksums.json, so it is not an output",
                     "use `shardpress inspect`, which reads all of any checkpoint");
  }
  return read_checksums(folder, kCopyAgain);
}

struct FileState {
  /// Negative if there is no such file.
  Index bytes;
  bool matches;
};

FileState examine(const Path& path, const FileRecord& record) {
  if (!fs::is_regular_file(path)) return {-1, false};
  return {static_cast<Index>(fs::file_size(path)), matches(path, record)};
}

std::string describe_entry(const std::string& name, const FileRecord& record, FileState state) {
  if (state.bytes < 0) return name + ": is missing";
  if (state.bytes == record.bytes) return name + ": does not match its checksum";
  return fmt::format("{}: has {} bytes, but {} were written", name, state.bytes, record.bytes);
}

void check_unlisted(const Path& folder, const FileRecords& records, Verdict& verdict) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (!entry.is_directory() && !records.contains(name)) names.push_back(name);
  }
  std::ranges::sort(names);
  for (const std::string& name : names) {
    if (name.ends_with(".safetensors") || name.ends_with(".gguf") || name == kIndexName ||
        name == kConfigName) {
      verdict.faults.push_back(name + ": has no checksum, and a loader may read it");
    } else {
      verdict.notes.push_back(name + " has no checksum, and was not checked");
    }
  }
}

void check_index(const LogicalCheckpoint& model, Verdict& verdict) {
  const Path& folder = model.checkpoint().folder();
  const Json json = read_json_object(folder / kIndexName, kCopyAgain);
  const Fields index(json, folder / kIndexName);
  const Fields places = index.object("weight_map");
  for (const auto& [logical_name, tensor] : model.tensors()) {
    for (const std::string& name : tensor.stored) {
      const Path file = model.checkpoint().tensor(name).file.lexically_proximate(folder);
      if (places.text(name, "") == file) continue;
      verdict.faults.push_back(fmt::format("{}: does not place '{}' in {}, which holds it",
                                           kIndexName, name, file.string()));
    }
  }
  const Index total = index.object("metadata").integer("total_size", 0);
  if (total == model.stored_bytes()) return;
  verdict.faults.push_back(
      fmt::format("{}: gives a total_size of {}, but the tensors have {} bytes", kIndexName, total,
                  model.stored_bytes()));
}

void check_architecture(const LogicalCheckpoint& model, const Architecture& architecture,
                        Verdict& verdict) {
  const auto expect = [&](const std::string& name, const std::vector<Index>& shape) {
    const LogicalTensor* found = model.find(name);
    if (found != nullptr && found->shape == shape) return;
    verdict.faults.push_back(fmt::format("{}: calls for '{}' of shape {}, but the files have {}",
                                         kConfigName, name, format_shape(shape),
                                         found == nullptr ? "none" : format_shape(found->shape)));
  };
  for (const TensorShape& tensor : architecture.other_tensors()) expect(tensor.name, tensor.shape);
  for (const LinearSpec* linear : architecture.linears()) {
    expect(linear->weight(), linear->stored_shape());
    const LogicalTensor* found = model.find(linear->weight());
    if (found == nullptr || found->quantized || model.quantization() == nullptr) continue;
    if (model.quantization()->layout_of(linear->module) == nullptr) continue;
    verdict.faults.push_back(
        fmt::format("{}: declares '{}' quantized, but it is dense", kConfigName, linear->module));
  }
}

Json report_of(const Path& folder) {
  const Path path = folder / kRunFolder / kReportName;
  return fs::exists(path) ? read_json_object(path, kCopyAgain) : Json::object();
}

bool was_renamed(const Path& folder) {
  const Json report = report_of(folder);
  return Fields(report, folder).has_content("renames");
}

void check_config(const LogicalCheckpoint& model, Verdict& verdict) {
  const std::string unchecked = "the tensors' names and shapes were not checked against the config";
  if (was_renamed(model.checkpoint().folder())) {
    verdict.notes.push_back(unchecked + ", since convert renamed them");
    return;
  }
  const Fields config = model.checkpoint().config();
  if (why_undescribed(config)) {
    verdict.notes.push_back(unchecked + ", which describes no architecture that is known");
    return;
  }
  const ShapesByName shapes = model.shapes();
  const TensorNames names{
      .contains = [&](const std::string& name) { return model.find(name) != nullptr; },
      .count = std::ssize(model.tensors()),
      .shapes = &shapes};
  Architecture usual;
  try {
    usual = describe_architecture(config, names);
  } catch (const InputError&) {
    // A job without data takes such a model too.
    if (!is_listed_by_names(config)) throw;
    return verdict.notes.push_back(unchecked + ", which does not describe its family in full");
  }
  if (why_unusual(config, usual, shapes)) {
    verdict.notes.push_back(unchecked + ", since the model is of another design than its family");
    return;
  }
  check_architecture(model, usual, verdict);
}

void check_contents(const Path& folder, Verdict& verdict) {
  try {
    const Json report = report_of(folder);
    const OutputFormat* format = find_format(Fields(report, folder).text("format", ""));
    const bool is_in_blocks = format != nullptr && format->storage == Storage::kBlocks;
    if (format != nullptr && format->has_last_pass() && !is_in_blocks) {
      verdict.notes.emplace_back(
          "only the checksums were checked, since the format is another framework's");
      return;
    }
    LogicalCheckpoint model(folder);
    if (!is_in_blocks && !fs::exists(folder / kSingleFileName)) check_index(model, verdict);
    model.unfuse_experts();
    check_config(model, verdict);
  } catch (const InputError& error) {
    verdict.faults.push_back(split_message(error.what()).cause);
  }
}

// A file that no job of ours wrote has no checksum, so all of it is decoded.
Verdict verify_gguf(const HostContext& context, const Path& file) {
  const LogicalCheckpoint model = open_on_all_ranks(context, file);
  Verdict verdict{.files = std::ssize(model.checkpoint().files())};
  for (const Path& each : model.checkpoint().files()) verdict.bytes += InputFile(each).size();
  verdict.notes.emplace_back(
      "a GGUF file has no checksum, so only its tensors' names, shapes and values were checked");
  const std::vector<Census> censuses = take_census(context, model);
  auto census = censuses.begin();
  for (const auto& [name, tensor] : model.tensors()) {
    if ((census++)->non_finite > 0) verdict.faults.push_back(name + ": decodes to NaN or infinity");
  }
  verdict.intact = verdict.faults.empty();
  return verdict;
}

}  // namespace

Verdict verify_output(const HostContext& context, const Path& folder) {
  if (context.cluster.agreed([&] { return is_gguf(folder); })) return verify_gguf(context, folder);
  const FileRecords records = context.cluster.agreed([&] { return listed_files(folder); });
  const std::vector<std::pair<std::string, FileRecord>> files(records.begin(), records.end());
  Verdict verdict{.files = std::ssize(files)};
  std::vector<Index> sizes;
  std::string view;
  for (const auto& [name, record] : files) {
    sizes.push_back(std::clamp<Index>(record.bytes, 0, Index{1} << 44));
    verdict.bytes += sizes.back();
    view += name + record.checksum;
  }
  check_same_view(context.cluster, folder, view);
  const std::vector<FileState> states = share_out(context, "reading", sizes, [&](Index i) {
    return examine(folder / files[i].first, files[i].second);
  });

  context.cluster.together([&] {
    if (!context.cluster.is_root()) return;
    bool whole = true;
    for (std::size_t i = 0; i < files.size(); ++i) {
      const auto& [name, record] = files[i];
      if (!states[i].matches && name == kCardName) {
        verdict.notes.push_back(name + " has been edited or removed");
      } else if (!states[i].matches) {
        verdict.faults.push_back(describe_entry(name, record, states[i]));
      }
      if (name.ends_with(".safetensors") && states[i].bytes != record.bytes) whole = false;
    }
    check_unlisted(folder, records, verdict);
    if (whole) return check_contents(folder, verdict);
    verdict.notes.emplace_back("the index and config were not checked, for want of whole weights");
  });
  verdict.intact = context.cluster.sum({std::ssize(verdict.faults)}).front() == 0;
  return verdict;
}

}  // namespace shardpress
