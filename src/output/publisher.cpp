#include "output/publisher.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <tuple>

#include "cluster/host_memory.h"
#include "stream/exported_files.h"

namespace shardpress {
namespace {

void conceal_in_report(Json& report, const PrivateNames& names) {
  const auto conceal = [&](Json& text) { text = names.conceal(text.get<std::string>()); };
  for (const char* key : {"warnings", "notes", "files_left_behind"}) {
    if (!report.contains(key)) continue;
    for (Json& text : report[key]) conceal(text);
  }
  if (!report.contains("ranks")) return;
  for (Json& rank : report["ranks"]) conceal(rank.at("host"));
}

// Making the texts can be the peak of rank 0, so they are made once before that is read.
void update_peak(Json& report, const std::function<std::string(const Json&)>& make_page) {
  if (!report.contains("ranks")) return;
  std::ignore = pretty(report);
  if (make_page) make_page(report);
  if (const std::optional<Index> peak = peak_memory())
    report["ranks"].front()["peak_memory_bytes"] = *peak;
}

}  // namespace

std::vector<Path> files_of_source(const Checkpoint& source, const SideFiles& side_files) {
  std::vector<Path> files(source.files().begin(), source.files().end());
  if (source.folder().empty() || !source.has_config()) return files;
  for (const char* name : {kConfigName, kIndexName}) files.push_back(source.folder() / name);
  for (const auto* names : {&side_files.carried, &side_files.left_behind}) {
    for (const std::string& name : *names) files.push_back(source.folder() / name);
  }
  return files;
}

std::string stamp_of_file(const Path& file) {
  // Opening it makes NFS ask the server, instead of its cache.
  const Descriptor opened(::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (opened.get() < 0 || ::fstat(opened.get(), &status) != 0) return "absent\n";
  return fmt::format("{} {} {}.{} {}.{}\n", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

// Comparing the bytes that were read would miss a file that was replaced before its turn.
void FileWatch::check() const {
  for (const auto& [file, stamp] : stamps_) {
    if (stamp_of_file(file) == stamp) continue;
    throw RunError(file, "changed during the run, so the output could be a mix of two sources",
                   "run the command again once nothing writes to the source; compress keeps its "
                   "work if what it has read is the same");
  }
}

Publisher::Publisher(const HostContext& context, Publication publication,
                     const std::vector<std::string>& names, Index bytes)
    : context_(context), publication_(std::move(publication)) {
  context.cluster.together([&] {
    if (!context.cluster.is_root()) return;
    OutputFolder::check_spares_all(publication_.output, publication_.spared);
    folder_.emplace(publication_.output, publication_.overwrite, names, bytes, context.log);
  });
}

Publisher::~Publisher() {
  if (folder_) discards_ ? folder_->discard() : folder_->clear_temp_folders();
}

void Publisher::clear() {
  if (folder_) folder_->clear();
}

Path Publisher::begin() {
  const Cluster& cluster = context_.cluster;
  const Path& output = publication_.output;
  const Path staging = OutputFolder::staging(output);
  discards_ = !publication_.resumes;
  temp_folder_ = staging / cluster.from_root(cluster.agreed([&] {
    return folder_ ? folder_->make_temp_folder().filename().string() : "";
  }));
  cluster.together([&] {
    if (!std::filesystem::exists(temp_folder_)) {
      throw InputError(output, "is not the folder that rank 0 sees",
                       "choose an output folder on a file system that all nodes share");
    }
    context_.log.keep_in(OutputFolder::staged_record(output, kLogName));
  });
  const std::vector<std::string> hosts = cluster.gather_text(Cluster::host());
  cluster.together([&] {
    if (!folder_) return;
    PrivateNames& names = publication_.private_names;
    if (public_model_name(publication_.input) != publication_.input)
      names.add_path(publication_.input);
    names.add_path(publication_.source);
    names.add_path(output);
    for (const std::string& host : hosts) names.add_host(host);
    // The log may also hold the names of earlier runs.
    names.merge_with(staging / "shardpress-private-names");
    for (const std::string& name : publication_.side_files.carried)
      side_files_[name] = copy_side_file(publication_.source / name, staging / name);
  });
  return temp_folder_;
}

FileRecords Publisher::write(const std::vector<ExportedFile>& files) {
  FileRecords records =
      gather_records(context_.cluster, write_exported_files(context_, files, temp_folder_));
  context_.cluster.together([&] {
    if (folder_) move_files(records, temp_folder_, OutputFolder::staging(publication_.output));
  });
  return records;
}

void Publisher::finish(FileRecords weights, const std::map<std::string, std::string>& texts,
                       const std::string& config, const std::function<Json()>& make_report,
                       const std::function<std::string(const Json&)>& make_page) {
  context_.cluster.together([&] {
    if (!folder_) return;
    publication_.watch.check();
    Json report = make_report();
    report.update({{"warnings", context_.log.warnings()},
                   {"files_copied", publication_.side_files.carried},
                   {"files_left_behind", publication_.side_files.left_behind}});
    conceal_in_report(report, publication_.private_names);
    update_peak(report, make_page);
    write_file(OutputFolder::staged_record(publication_.output, kReportName), pretty(report));
    if (make_page)
      write_file(OutputFolder::staged_record(publication_.output, kPageName), make_page(report));
    // Publishing copies the texts, which must not add to the peak that was just reported.
    report = nullptr;
    // Once files move into place, the next run needs the staged ones to recognize the folder.
    discards_ = false;
    side_files_.merge(weights);
    folder_->publish(side_files_, texts, config, publication_.private_names);
  });
}

}  // namespace shardpress
