#include "tools/publish.h"

#include <fcntl.h>
#include <sys/file.h>

#include <nlohmann/json.hpp>

#include "formats/single_file.h"
#include "recipe/built_in.h"
#include "report/model_card.h"
#include "resume/resumption.h"
#include "stream/exported_files.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

constexpr const char* kChooseAnother = "choose another output";

// With room for the run's records, and for each tensor's lines in a header and the index.
Index with_slack(const Exported& exported) {
  constexpr Index kSlackBytes = Index{256} << 10;
  constexpr Index kSlackPerTensor = 512;
  Index bytes = exported.tensor_bytes() + kSlackBytes;
  for (const ExportedFile& file : exported.files)
    bytes += kSlackPerTensor * std::ssize(file.tensors);
  return bytes;
}

Descriptor lock_incomplete(const Path& file) {
  Descriptor lock(::open(incomplete_path(file).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (lock.get() < 0)
    throw InputError(file, "cannot be written: " + describe_errno(errno), kChooseAnother);
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    throw InputError(file, "another job is writing here", "wait for it, or choose another output");
  return lock;
}

// Whether writing this file would change the source.
bool is_part_of(const Checkpoint& source, const Path& file) {
  std::error_code error;
  const auto is_it = [&](const Path& other) { return fs::equivalent(file, other, error); };
  if (std::ranges::any_of(source.files(), is_it)) return true;
  // The folder of a lone file may hold anything.
  if (!source.has_config() || !fs::is_directory(source.folder())) return false;
  if (!fs::exists(file)) {
    // Loaders would take a new file of these kinds for the model's.
    return (file.extension() == ".safetensors" || file.extension() == ".json") &&
           fs::equivalent(fs::absolute(file).parent_path(), source.folder(), error);
  }
  return std::ranges::any_of(fs::recursive_directory_iterator(
                                 source.folder(), fs::directory_options::skip_permission_denied),
                             is_it);
}

void check_listing_may_go(const Path& file, bool overwrite) {
  if (!fs::exists(file)) return;
  const InputFile old(file);
  std::string start(std::min(old.size(), 2 * limits::kNameBytes), '\0');
  old.read(0, std::as_writable_bytes(std::span(start)));
  if (!start.empty() && !is_listing(start)) {
    throw InputError(file, "is no list of tensors, and is in the way of one",
                     "move it, or write to another folder");
  }
  if (!overwrite) {
    throw InputError(file, "lists the tensors of an earlier conversion",
                     "add --overwrite to replace it, or write to another folder");
  }
}

}  // namespace

void publish_folder(const HostContext& context, const Publication& publication,
                    const Exported& exported, Json report) {
  std::vector<std::string> names = publication.side_files.carried;
  names.insert(names.end(), {kConfigName, kIndexName});
  std::ranges::move(exported.file_names(), std::back_inserter(names));
  Publisher output(context, publication, names,
                   with_slack(exported) + publication.side_files.carried_bytes);
  context.cluster.together([&] {
    if (!context.cluster.is_root()) return;
    check_work_may_go(publication.output, publication.overwrite, "this is a conversion");
    output.clear();
  });
  std::map<std::string, std::string> texts = exported.texts;
  context.cluster.together([&] {
    if (!context.cluster.is_root()) return;
    Log silent(false);
    const SourceCard card = read_source_card(publication.source, publication.side_files, silent);
    if (std::optional<std::string> text = make_converted_card(card)) texts[kCardName] = *text;
  });
  output.begin();
  report.update(
      {{"version", 1},
       {"program", {{"version", program_version()}}},
       {"source", publication.source.empty() ? Json() : Json(public_model_name(publication.input))},
       {"output_bytes", exported.tensor_bytes()}});
  output.finish(output.write(exported.files), texts, exported.config, [&] { return report; });
}

void check_single_output(const Path& file, const Checkpoint& source, bool overwrite) {
  if (!file.has_filename() || fs::is_directory(file))
    throw InputError(file, "is a folder, and this format is one file", "give the path of the file");
  if (is_part_of(source, file))
    throw InputError(file, "is part of the source, which is never changed", kChooseAnother);
  if (!fs::exists(file)) return;
  if (!overwrite)
    throw InputError(file, "exists already",
                     "add --overwrite to replace it, or choose another output");
}

void publish_file(const Exported& exported, const Publication& publication, int threads, Log& log) {
  const Path& file = publication.output;
  const Path folder = fs::absolute(file).parent_path();
  const ExportedFile& content = exported.files.front();
  for (const auto& [name, text] : exported.texts)
    check_listing_may_go(folder / name, publication.overwrite);
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  const Descriptor lock = lock_incomplete(file);
  try {
    fs::resize_file(incomplete_path(file), 0);
    check_free_space(folder, with_slack(exported), "the output needs",
                     "free some space, or choose another output");
    PassProgress progress(log, "writing", content.tensor_bytes());
    write_exported_file(content, file, threads, progress, [&] { publication.watch.check(); });
  } catch (const std::exception&) {
    fs::remove(incomplete_path(file), ignored);
    throw;
  }
  for (const auto& [name, text] : exported.texts) write_file(folder / name, text);
  sync_folder(folder);
}

}  // namespace shardpress
