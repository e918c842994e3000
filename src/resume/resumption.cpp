#include "resume/resumption.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/private_names.h"
#include "base/strings.h"
#include "plan/source.h"
#include "recipe/built_in.h"
#include "resume/identity.h"
#include "resume/journal.h"
#include "stream/work.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

using ExpectedFiles = std::vector<std::pair<Path, FileRecord>>;

std::string first_few(std::vector<std::string> items, std::string_view separator) {
  constexpr std::size_t kShown = 3;
  if (const std::size_t count = items.size(); count > kShown) {
    items.resize(kShown);
    items.push_back(fmt::format("{} more", count - kShown));
  }
  return join(items, separator);
}

std::string how_jobs_differ(const History& history, const std::string& identity) {
  if (!history.start) return "its journal is damaged";
  if (history.is_of_later_release()) {
    return fmt::format("its journal has version {}, and this release reads {}",
                       history.start->version, kJournalVersion);
  }
  return first_few(differences(identity, history.start->identity), "; ");
}

InputError other_output(const Path& folder, const std::string& why) {
  return {folder, "already holds an output, and " + why,
          "add --overwrite to replace it, or choose another output folder"};
}

void check_may_go(const Path& folder, const History& history, bool overwrite,
                  const std::string& why) {
  if (overwrite || !history.has_work()) return;
  throw InputError(folder, "holds the work of an interrupted job, and " + why,
                   "run that job as it was, add --overwrite to start again, or choose another "
                   "output folder");
}

// Collective. The files that are missing, unreadable or changed.
std::set<Path> find_damaged(const HostContext& context, const ExpectedFiles& files,
                            decltype(&matches) is_intact = matches) {
  // Recorded sizes only share out the work.
  constexpr Index kLargest = Index{1} << 40;
  std::vector<Index> sizes;
  for (const auto& [path, record] : files)
    sizes.push_back(std::clamp<Index>(record.bytes, 0, kLargest));
  const std::vector<int> intact =
      share_out(context, "checking finished files", sizes, [&](Index i) {
        try {
          return is_intact(files[i].first, files[i].second) ? 1 : 0;
        } catch (const Error&) {
          return 0;
        }
      });
  std::set<Path> damaged;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (intact[i] == 0) damaged.insert(files[i].first);
  }
  return damaged;
}

std::string names_of(const std::set<Path>& files) {
  std::vector<std::string> names;
  names.reserve(files.size());
  for (const Path& file : files) names.push_back(file.filename());
  return first_few(names, ", ");
}

// By name, what each file of weights begins with; nothing if it is neither safetensors nor GGUF.
std::map<std::string, std::function<std::string()>> planned_headers(const Plan& plan) {
  std::map<std::string, std::function<std::string()>> headers;
  for (const PlannedShard& shard : plan.all_shards())
    headers[shard.name] = [&] { return shard.header(); };
  if (!plan.exported) return headers;
  for (const ExportedFile& file : plan.exported->files) {
    headers[file.name] = [&] {
      return file.container == Container::kSafetensors
                 ? make_safetensors_header(file.specs(), file.framework)
                 : file.header;
    };
  }
  return headers;
}

// Whether the sparsity was shared out among just the layers that now take part.
bool covers_same_layers(const AllocationRecord& allocation, const StoredModel& model,
                        const Method& method) {
  std::size_t count = 0;
  for (const Pruning* pruning : method.prunings()) {
    if (!pruning->outliers && pruning->scope != Pruning::Scope::kModel) continue;
    for (const LinearSpec* layer :
         pruning->needs().survey ? model.architecture().linears() : model.inventory().linears()) {
      if (method.pruning_of(layer->module) != pruning) continue;
      if (!allocation.sparsities.contains(layer->module)) return false;
      ++count;
    }
  }
  return count == allocation.sparsities.size();
}

bool begins_with(const Path& path, const std::string& header) {
  const InputFile file(path);
  std::string start(std::min(file.size(), std::ssize(header)), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  return start == header;
}

// Release 0.2.0 copied nearly all files, and recorded paths. A finished output is never changed.
void warn_of_private_content(const Path& folder, const SideFiles& side_files, Log& log) {
  std::vector<std::string> names;
  for (const auto& [name, record] : read_checksums(folder, "")) {
    const auto covers = [&own = name](const std::string& left) {
      return left.ends_with('/') ? own.starts_with(left) : own == left;
    };
    if (std::ranges::any_of(side_files.left_behind, covers)) names.push_back(name);
  }
  const Path job = folder / kRunFolder / kJobName;
  if (fs::exists(job) && read_file(job).find(R"("output": "/)") != std::string::npos)
    names.emplace_back("the paths and host names in shardpress/");
  if (names.empty()) return;
  log.warn(
      "an earlier release wrote this output; before you publish it, make it anew with "
      "--overwrite, or remove " +
      list_names(names));
}

// These keys are no part of the identity, and only the run that publishes an output heeds them.
void warn_of_unapplied_keys(const Path& folder, const Plan& plan, Log& log) {
  const Path record = folder / kRunFolder / kJobName;
  if (!fs::exists(record)) return;
  const Json then = read_json_object(record, "remove it");
  const Json now = Json::parse(plan.resolved_job);
  for (const auto& [key, remedy] : {std::pair("eval", "run `shardpress eval` on it"),
                                    {"base_model", "add that key to the top of its README.md"}}) {
    if (now.contains(key) && now[key] != then.value(key, Json()))
      log.warn(fmt::format("'{}' has no effect on a finished output; {}", key, remedy));
  }
}

// Of a card that the user has edited, nothing can be said.
bool has_stale_card(const Path& folder, const FileRecords& records, const Plan& plan) {
  const Path card = folder / kCardName;
  return records.contains(kCardName) && matches(card, records.at(kCardName)) &&
         !without_origin_paths(read_json_text(card, "remove it"))
              .ends_with(without_origin_paths(plan.source_card.text));
}

// Collective. Other nodes may have an older view of the folder.
bool root_finds(const Cluster& cluster, const std::function<bool()>& look) {
  return cluster.max({cluster.agreed([&] { return cluster.is_root() && look() ? 1 : 0; })})
             .front() != 0;
}

// Collective. Whether the job would take the unfinished work over.
bool would_resume(const HostContext& context, const Job& job) {
  const Cluster& cluster = context.cluster;
  Log silent(false);
  try {
    const StoredModel model = cluster.agreed([&] { return open_source(job, silent); });
    const Plan plan = make_plan(cluster, job, model, silent);
    return Resumption({cluster, context.threads, silent}, job, model, plan, "", true)
        .would_resume();
  } catch (const AgreedError& error) {
    if (error.code() != ExitCode::kBadInput) throw;
    return false;  // The job in today's meaning gets its own verdict.
  }
}

}  // namespace

bool holds_known_output(const Path& folder) {
  std::error_code error;
  return fs::exists(folder / kConfigName, error) && fs::exists(checksums_of(folder), error) &&
         fs::exists(kept_journal(folder), error);
}

void check_work_may_go(const Path& folder, bool overwrite, const std::string& why) {
  check_may_go(folder, read_history(Cluster(), journal_files(folder)), overwrite, why);
}

std::vector<Path> input_files_of(const Job& job, const StoredModel& model, const Plan& plan) {
  std::vector<Path> files = files_of_source(model.source().checkpoint(), plan.side_files);
  std::ranges::copy(job.input_files(), std::back_inserter(files));
  return files;
}

void check_earlier_runs(const Job& job, const StoredModel& model, const Plan& plan, bool overwrite,
                        Log& log) {
  OutputFolder::check_spares_all(job.output, input_files_of(job, model, plan));
  const std::string identity = identity_of(job, model, plan);
  if (!overwrite && holds_known_output(job.output)) {
    const std::string why =
        how_jobs_differ(read_history(Cluster(), {kept_journal(job.output)}), identity);
    if (why.empty()) return log.info("this job has finished in " + job.output.string());
    throw other_output(job.output, why);
  }
  const History history = read_history(Cluster(), journal_files(job.output));
  if (!history.has_work()) return;
  const std::string why = how_jobs_differ(history, identity);
  if (why.empty()) return log.info("this job would resume, but the forecast is for all of it");
  check_may_go(job.output, history, overwrite, why);
}

Resumption::Resumption(const HostContext& context, const Job& job, const StoredModel& model,
                       const Plan& plan, const std::string& processor, bool overwrite)
    : context_(context),
      job_(job),
      model_(model),
      plan_(plan),
      overwrite_(overwrite),
      start_{.identity = identity_of(job, model, plan),
             .stamp = context.cluster.from_root(
                 context.cluster.is_root() ? stamp_of(model.checkpoint()) : ""),
             .maker = context.cluster.from_root(
                 fmt::format("shardpress {} on {}", program_version(), processor)),
             .overwrites = overwrite} {}

std::string Resumption::what_differs(const History& history, const std::vector<Path>& files) const {
  if (std::string why = how_jobs_differ(history, start_.identity); !why.empty()) return why;
  if (history.start.value().stamp == start_.stamp) return {};
  if (history.has_gaps)
    return "the source's files were touched, and the journal is too damaged to compare them";
  context_.log.info("the source's files were touched or copied, so comparing their weights");
  const std::vector<std::string> changed =
      changed_tensors(context_, model_.source().checkpoint(),
                      read_history(context_.cluster, files, WithReads::kYes).reads);
  return changed.empty() ? "" : "the source has changed in " + first_few(changed, ", ");
}

std::string Resumption::what_is_damaged() const {
  const Path& folder = job_.output;
  const FileRecords records = context_.cluster.agreed(
      [&] { return read_checksums(folder, "remove the output, or choose another output folder"); });
  const std::vector<std::string> planned = plan_.file_names();
  // Release 0.2.0 copied more. It, or a size's survey, may have cut the weights into other files.
  const bool is_exact = !job_.is_continued && !job_.target_size;
  const std::vector<std::string>& needed = is_exact ? planned : plan_.side_files.carried;
  if ((is_exact && records.size() != planned.size()) ||
      !std::ranges::all_of(needed, [&](const std::string& name) { return records.contains(name); }))
    return "the source has other files beside its weights";

  ExpectedFiles files;
  for (const std::string& name : plan_.side_files.carried) {
    if (name != kCardName)
      files.emplace_back(model_.checkpoint().folder() / name, records.at(name));
  }
  if (const std::set<Path> changed = find_damaged(context_, files, is_copy_of); !changed.empty())
    return "the source has changed in " + names_of(changed);

  if (root_finds(context_.cluster, [&] { return has_stale_card(folder, records, plan_); }))
    return "the source has changed in " + std::string(kCardName);

  files.clear();
  for (const auto& [name, record] : records) {
    if (name != kCardName) files.emplace_back(folder / name, record);
  }
  const std::set<Path> damaged = find_damaged(context_, files);
  return damaged.empty() ? "" : "it has lost or changed " + names_of(damaged);
}

bool Resumption::is_finished() const {
  const Cluster& cluster = context_.cluster;
  const Path& folder = job_.output;
  if (!root_finds(cluster, [&] { return holds_known_output(folder); })) return false;
  const std::vector files{kept_journal(folder)};
  const History history = read_history(cluster, files);
  // A requeued job repeats its --overwrite, which is then no wish to do the work twice.
  const bool is_repeat =
      history.start && history.start->overwrites && history.start->maker == start_.maker;
  if (overwrite_ && !is_repeat) return false;
  std::string why = what_differs(history, files);
  if (why.empty()) why = what_is_damaged();
  cluster.together([&] {
    if (!why.empty() && !overwrite_) throw other_output(folder, why);
    if (!why.empty() || !cluster.is_root()) return;
    OutputFolder::tidy(folder);
    if (job_.is_continued) warn_of_private_content(folder, plan_.side_files, context_.log);
    warn_of_unapplied_keys(folder, plan_, context_.log);
    const Keeping& keeps = plan_.method.keeps;
    for (const auto& [is_kept, name] :
         {std::pair(keeps.masks, kMasksName), {keeps.statistics, kStatisticsName}}) {
      if (!is_kept || fs::exists(folder / kRunFolder / name)) continue;
      context_.log.warn(fmt::format("{} has been moved or deleted; to make it again, remove {}",
                                    name, folder.string()));
    }
  });
  return why.empty();
}

void Resumption::drop_damaged(History& history, const Path& shards) const {
  const Path folder = journal_folder(job_.output);
  ExpectedFiles files;
  const auto expect = [&](const FileRecords& parts) {
    for (const auto& [name, record] : parts) files.emplace_back(folder / name, record);
  };
  for (const auto& [name, shard] : history.shards) files.emplace_back(shards / name, shard.file);
  for (const auto& [number, block] : history.blocks) expect(block.parts);
  if (history.snapshot) expect(history.snapshot->files);

  const std::set<Path> damaged = find_damaged(context_, files);
  if (history.has_gaps)
    context_.log.warn("part of the journal is damaged, so that work will be redone");
  if (damaged.empty()) return;
  context_.log.warn(fmt::format("redoing the work of {}, missing or damaged: {}",
                                counted(std::ssize(damaged), "file"), names_of(damaged)));
  const auto has_damage = [&](const FileRecords& parts) {
    return std::ranges::any_of(
        parts, [&](const auto& part) { return damaged.contains(folder / part.first); });
  };
  std::erase_if(history.shards,
                [&](const auto& entry) { return damaged.contains(shards / entry.first); });
  std::erase_if(history.blocks, [&](const auto& entry) { return has_damage(entry.second.parts); });
  if (history.snapshot && has_damage(history.snapshot->files)) history.snapshot.reset();
}

void Resumption::drop_unplanned(History& history, const Path& shards) const {
  const auto headers = planned_headers(plan_);
  std::vector<std::string> names;
  names.reserve(history.shards.size());
  for (const auto& [name, shard] : history.shards) names.push_back(name);
  const std::vector<int> is_planned =
      share_out(context_, "checking headers", std::vector<Index>(names.size(), 1), [&](Index i) {
        if (history.shards.at(names[i]).predates_sweep && !model_.was_always_described()) return 0;
        const auto header = headers.find(names[i]);
        return header != headers.end() && begins_with(shards / names[i], header->second()) ? 1 : 0;
      });
  const bool keeps_shares =
      !history.allocation || covers_same_layers(*history.allocation, model_, plan_.method);
  if (keeps_shares && std::ranges::count(is_planned, 0) == 0) return;

  const Index before = std::ssize(history.shards);
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (is_planned[i] == 0) history.shards.erase(names[i]);
  }
  // The snapshot and the last pass rest on the files that go. An allocation rests on all layers.
  history.snapshot.reset();
  if (plan_.exported) {
    for (const ExportedFile& file : plan_.exported->files) history.shards.erase(file.name);
  }
  if (!keeps_shares) history = {.start = history.start, .runs = history.runs};
  context_.log.info(fmt::format("redoing {} that this release writes otherwise",
                                counted(before - std::ssize(history.shards), "file")));
}

bool Resumption::would_resume() const {
  const Cluster& cluster = context_.cluster;
  const std::vector<Path> files = cluster.agreed(
      [&] { return cluster.is_root() ? journal_files(job_.output) : std::vector<Path>(); });
  return what_differs(read_history(cluster, files), files).empty();
}

History Resumption::take_over(Publisher& output, const Path& shards) const {
  const Cluster& cluster = context_.cluster;
  const std::vector<Path> files = cluster.agreed(
      [&] { return cluster.is_root() ? journal_files(job_.output) : std::vector<Path>(); });
  History history = read_history(cluster, files);
  const std::string why =
      history.has_work() || history.has_gaps ? what_differs(history, files) : "";
  if (!why.empty() || !history.has_work()) {
    cluster.together([&] {
      check_may_go(job_.output, history, overwrite_, why);
      output.clear();
    });
    if (!why.empty()) context_.log.warn("starting again without the earlier run's work: " + why);
    return {};
  }

  if (const std::string& maker = history.start.value().maker; maker != start_.maker) {
    context_.log.warn(
        fmt::format("the earlier run was {}, and this is {}, so the bytes may differ from an "
                    "unbroken run's",
                    maker, start_.maker));
  }
  drop_damaged(history, shards);
  if (!job_.target_size) drop_unplanned(history, shards);
  const Index planned = std::ranges::distance(plan_.all_shards()) +
                        (plan_.exported ? std::ssize(plan_.exported->files) : 0);
  context_.log.info(fmt::format("resuming, with {} of {} finished", history.shards.size(),
                                counted(planned, "file")));
  return history;
}

Job read_job_for_output(const HostContext& context, const JobRequest& request, bool overwrite) {
  const Cluster& cluster = context.cluster;
  Job job = cluster.agreed([&] { return read_job(request); });
  const std::string finding = cluster.from_root(cluster.agreed([&]() -> std::string {
    if (!cluster.is_root() || job.output.empty()) return "";
    const bool is_finished = !overwrite && holds_known_output(job.output);
    const History history = read_history(
        Cluster(), is_finished ? std::vector{kept_journal(job.output)} : journal_files(job.output));
    const bool counts =
        history.start && !history.is_of_later_release() && (is_finished || history.has_work());
    return counts ? history.start->identity : "";
  }));
  if (finding.empty() || !predates_engines(finding)) return job;

  JobRequest earlier = request;
  earlier.is_continued = true;
  Job continued = cluster.agreed([&] { return read_job(earlier); });
  // Without --overwrite, a job that turns out to be another is refused. With it, that job would
  // start from the beginning, and must then have today's meaning.
  return !overwrite || would_resume(context, continued) ? continued : job;
}

}  // namespace shardpress
