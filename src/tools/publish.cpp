#include "tools/publish.h"

#include <fcntl.h>
#include <sys/file.h>

#include <nlohmann/json.hpp>

#include "formats/single_file.h"
#include "output/output_folder.h"
#include "recipe/built_in.h"
#include "report/report.h"
#include "resume/resumption.h"
#include "runtime/budget.h"
#include "stream/exported_files.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

constexpr const char* kChooseAnother = "choose another output";

// With room for the run's records, and for each tensor's lines in a header and the index.
Index with_slack(Index bytes, Index tensors) {
  constexpr Index kSlackBytes = Index{256} << 10;
  constexpr Index kSlackPerTensor = 512;
  return bytes + kSlackBytes + kSlackPerTensor * tensors;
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
  if (!source.has_config() || source.folder().empty()) return false;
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

void Publication::fill_from(const HostContext& context, const Exported& exported) {
  std::vector<const ExportedFile*> files;
  for (const ExportedFile& file : exported.files) {
    files.push_back(&file);
    weight_files.push_back(file.name);
    tensors += std::ssize(file.tensors);
  }
  tensor_bytes = exported.tensor_bytes();
  write = [&context, files](const Path& folder) {
    return gather_records(context.cluster, write_exported_files(context, files, folder));
  };
  texts = exported.texts;
  config = exported.config;
}

void publish_folder(const HostContext& context, const Publication& publication, Json report) {
  const Cluster& cluster = context.cluster;
  const Path& folder = publication.output;
  const SideFiles& side_files = publication.side_files;
  std::vector<std::string> names = side_files.carried;
  names.insert(names.end(), {kConfigName, kIndexName});
  names.insert(names.end(), publication.weight_files.begin(), publication.weight_files.end());
  for (const auto& [name, text] : publication.texts) names.push_back(name);

  const Path staging = OutputFolder::staging(folder);
  std::optional<OutputFolder> output;
  FileRecords files;
  PrivateNames private_names;
  if (public_model_name(publication.input) != publication.input)
    private_names.add_path(publication.input);
  private_names.add_path(publication.source);
  cluster.together([&] {
    if (!cluster.is_root()) return;
    OutputFolder::check_spares_all(folder, publication.source_files);
    output.emplace(
        folder, publication.overwrite, names,
        with_slack(publication.tensor_bytes + side_files.carried_bytes, publication.tensors),
        context.log);
    check_work_may_go(folder, publication.overwrite, "this is a conversion");
    output->clear();
  });
  try {
    const Path temp_folder = open_temp_folder(cluster, folder, output, context.log);
    complete_private_names(cluster, folder, private_names);
    cluster.together([&] {
      if (!output) return;
      for (const std::string& name : side_files.carried)
        files[name] = copy_side_file(publication.source / name, staging / name);
    });
    FileRecords written = publication.write(temp_folder);
    cluster.together([&] {
      if (!output) return;
      publication.watch.check();
      move_files(written, temp_folder, staging);
    });
    files.merge(written);
  } catch (const AgreedError&) {
    if (output) output->discard();
    throw;
  }
  cluster.together([&] {
    if (!output) return;
    report.update(
        {{"version", 1},
         {"program", {{"version", program_version()}}},
         {"source",
          publication.source.empty() ? Json() : Json(public_model_name(publication.input))},
         {"output_bytes", publication.tensor_bytes},
         {"warnings", context.log.warnings()},
         {"files_copied", side_files.carried},
         {"files_left_behind", side_files.left_behind}});
    conceal_in_report(report, private_names);
    write_file(OutputFolder::staged_record(folder, kReportName), pretty(report));
    output->publish(files, publication.texts, publication.config, private_names);
  });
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
    check_free_space(folder, with_slack(content.tensor_bytes(), std::ssize(content.tensors)),
                     "the output needs", "free some space, or choose another output");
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
