#include "tools/publish.h"

#include <fcntl.h>
#include <sys/file.h>

#include <nlohmann/json.hpp>

#include "checkpoint/single_file.h"
#include "forward/budget.h"
#include "job/built_in.h"
#include "job/output_folder.h"
#include "job/resumption.h"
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

void Publication::fill_from(const Crew& crew, const Exported& exported) {
  std::vector<const ExportedFile*> files;
  for (const ExportedFile& file : exported.files) {
    files.push_back(&file);
    weight_files.push_back(file.name);
    tensors += std::ssize(file.tensors);
  }
  tensor_bytes = exported.tensor_bytes();
  write = [&crew, files](const Path& folder) {
    return gather_records(crew.cluster, write_exported_files(crew, files, folder));
  };
  texts = exported.texts;
  config = exported.config;
}

void publish_folder(const Crew& crew, const Publication& publication, Json report) {
  const Cluster& cluster = crew.cluster;
  const Path& folder = publication.output;
  const SideFiles& side_files = publication.side_files;
  std::vector<std::string> names = side_files.carried;
  names.insert(names.end(), {kConfigName, kIndexName});
  names.insert(names.end(), publication.weight_files.begin(), publication.weight_files.end());
  for (const auto& [name, text] : publication.texts) names.push_back(name);

  const Path staging = OutputFolder::staging(folder);
  std::optional<OutputFolder> output;
  FileRecords files;
  cluster.together([&] {
    if (!cluster.is_root()) return;
    output.emplace(
        folder, publication.overwrite, names,
        with_slack(publication.tensor_bytes + side_files.carried_bytes, publication.tensors),
        crew.log);
    check_work_may_go(folder, publication.overwrite, "this is a conversion");
    output->clear();
  });
  try {
    const Path desk = open_desk(cluster, folder, output, crew.log);
    cluster.together([&] {
      if (!output) return;
      for (const std::string& name : side_files.carried)
        files[name] = copy_side_file(publication.source / name, staging / name);
    });
    FileRecords written = publication.write(desk);
    cluster.together([&] {
      if (output) move_files(written, desk, staging);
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
          publication.source.empty() ? Json() : Json(fs::absolute(publication.source).string())},
         {"output_bytes", publication.tensor_bytes},
         {"warnings", crew.log.warnings()},
         {"files_left_behind", side_files.left_behind}});
    write_file(OutputFolder::staged_record(folder, kReportName), pretty(report));
    for (const auto& [name, text] : publication.texts)
      files[name] = write_file(staging / name, text);
    output->publish(files, publication.config);
  });
}

void check_single_output(const Path& file, const Checkpoint& source, bool overwrite) {
  if (!file.has_filename() || fs::is_directory(file))
    throw InputError(file, "is a folder, and this format is one file", "give the path of the file");
  if (!fs::exists(file)) return;
  const auto is_it = [&](const Path& other) {
    return fs::exists(other) && fs::equivalent(file, other);
  };
  if (std::ranges::any_of(source.files(), is_it) || is_it(source.folder() / kConfigName))
    throw InputError(file, "is part of the source, which is never changed", kChooseAnother);
  if (!overwrite)
    throw InputError(file, "exists already",
                     "add --overwrite to replace it, or choose another output");
}

void publish_file(const Exported& exported, const Path& file, bool overwrite, int threads,
                  Log& log) {
  const Path folder = fs::absolute(file).parent_path();
  const ExportedFile& content = exported.files.front();
  for (const auto& [name, text] : exported.texts) check_listing_may_go(folder / name, overwrite);
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  const Descriptor lock = lock_incomplete(file);
  try {
    fs::resize_file(incomplete_path(file), 0);
    check_free_space(folder, with_slack(content.tensor_bytes(), std::ssize(content.tensors)),
                     "the output needs", "free some space, or choose another output");
    Pace pace(log, "writing", content.tensor_bytes());
    write_exported_file(content, file, threads, pace);
  } catch (const std::exception&) {
    fs::remove(incomplete_path(file), ignored);
    throw;
  }
  for (const auto& [name, text] : exported.texts) write_file(folder / name, text);
  sync_folder(folder);
}

}  // namespace shardpress
