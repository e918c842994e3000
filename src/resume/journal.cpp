#include "resume/journal.h"

#include <fmt/format.h>

#include <charconv>
#include <set>

#include "io/tensor_file.h"
#include "output/output_folder.h"
#include "tensors/side_files.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

Index last_run(const Path& output) {
  const std::vector<Path> files = journal_files(output);
  const std::string name = files.empty() ? "" : files.back().filename();
  int run = 0;
  std::from_chars(name.data(), name.data() + name.size(), run);
  return run;
}

std::string log_name(Index run, Index rank) { return fmt::format("{:06}-{:06}.log", run, rank); }

// Ends with a gap if any is damaged, or if a file is missing or shorter than it was.
void for_each_record(const std::vector<Path>& files,
                     const std::function<void(std::string_view)>& visit) {
  Index damaged = 0;
  History promised;
  std::map<std::string, Index> sizes;
  for (const Path& file : files) {
    sizes[file.filename()] = InputFile(file).size();
    damaged += read_records(file, [&](std::string_view record) {
      is_of_lengths(record) ? promised.add(record) : visit(record);
    });
  }
  for (const auto& [name, bytes] : promised.lengths.bytes) damaged += sizes[name] < bytes ? 1 : 0;
  if (damaged > 0) visit(encode(GapRecord{}));
}

}  // namespace

Path journal_folder(const Path& output) {
  return OutputFolder::staging(output) / "shardpress-journal";
}

Path kept_journal(const Path& output) { return output / kRunFolder / kJournalName; }

std::vector<Path> journal_files(const Path& output) {
  std::vector<Path> files;
  if (!fs::is_directory(journal_folder(output))) return files;
  for (const auto& entry : fs::directory_iterator(journal_folder(output))) {
    if (entry.path().extension() == ".log") files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

History read_history(const Cluster& cluster, const std::vector<Path>& files, WithReads with_reads) {
  const std::string records = cluster.from_root(cluster.agreed([&] {
    std::string text;
    if (!cluster.is_root()) return text;
    for_each_record(files, [&](std::string_view record) {
      if (with_reads == WithReads::kYes || !is_of_reads(record)) (text += record) += '\n';
    });
    return text;
  }));
  return cluster.agreed([&] {
    History history;
    for (std::string_view rest = records; !rest.empty();) {
      const std::size_t end = rest.find('\n');
      history.add(rest.substr(0, end));
      rest.remove_prefix(end + 1);
    }
    return history;
  });
}

Journal::Journal(const Cluster& cluster, const StoredModel& model, JournalPlaces places,
                 StartRecord start, History earlier)
    : cluster_(cluster), places_(std::move(places)), earlier_(std::move(earlier)) {
  const Path folder = journal_folder(places_.output);
  run_ = cluster
             .max({cluster.agreed([&] {
               if (!cluster.is_root()) return Index{0};
               fs::create_directory(folder);
               fs::create_directory(places_.shards);
               return last_run(places_.output) + 1;
             })})
             .front();
  start.run = run_;
  start_ = encode(start);
  cluster.together([&] {
    log_.emplace(folder / log_name(run_, cluster.rank()));
    // The start record is written twice, since all the work is of no use without it.
    if (cluster.is_root()) append({start_, start_});
  });
  follow(model);
}

void Journal::follow(const StoredModel& model) {
  model_ = &model;
  model.source().checkpoint().note_reads_in(ledger_);
}

std::string Journal::note_reads(const std::function<bool(const std::string&)>& is_wanted) {
  const Index own = cluster_.agreed([&] {
    append(encode(ledger_->take(is_wanted)));
    const std::scoped_lock lock(mutex_);
    return log_.value().size();
  });
  LengthsRecord lengths;
  for (const Index bytes : cluster_.concatenate(std::vector{own}))
    lengths.bytes.emplace(log_name(run_, std::ssize(lengths.bytes)), bytes);
  return encode(lengths);
}

void Journal::append(const std::vector<std::string>& records) {
  const Stopwatch watch;
  const std::scoped_lock lock(mutex_);
  log_.value().append(records);
  seconds_ += watch.seconds();
}

void Journal::append_once(const std::vector<std::string>& records, const FileRecords& files) {
  cluster_.together([&] {
    if (!cluster_.is_root()) return;
    move_files(files, places_.temp_folder, journal_folder(places_.output));
    append(records);
  });
}

void Journal::keep(const PlannedShard& shard, const FileRecord& file, const Tallies& tallies) {
  // Other tensors may have been read ahead, and can still be repaired. A transform reads any.
  std::set<std::string_view> sources;
  for (const PlannedTensor& tensor : shard.tensors) {
    sources.insert(tensor.whole);
    if (const LogicalTensor* logical = model_->logical().find(tensor.whole))
      sources.insert(logical->stored.begin(), logical->stored.end());
  }
  keep_with({shard.name, file, tallies}, [&](const std::string& name) {
    return model_->transformed() != nullptr || sources.contains(name);
  });
}

void Journal::keep_exported(const std::string& name, const FileRecord& file) {
  keep_with({name, file}, [](const std::string& /*tensor*/) { return true; });
}

void Journal::keep_with(const ShardRecord& shard,
                        const std::function<bool(const std::string&)>& is_source) {
  move_file(places_.temp_folder / shard.name, places_.shards / shard.name);
  std::vector<std::string> records = encode(ledger_->take(is_source));
  records.push_back(encode(shard));
  append(records);
}

void Journal::note_all_reads() {
  const std::string lengths = note_reads([](const std::string& /*tensor*/) { return true; });
  cluster_.together([&] { append({lengths}); });
}

void Journal::add(const AllocationRecord& allocation) {
  note_all_reads();
  append_once({encode(allocation)});
}

void Journal::add(const DecisionRecord& decision) {
  note_all_reads();
  append_once({encode(decision)});
}

void Journal::add(const BlockSpec& spec, const BlockRecord& block) {
  // Reads of other blocks are ahead of any finished work.
  const std::string lengths = note_reads([&](const std::string& tensor) {
    const auto holds = [&](const std::string& prefix) { return tensor.starts_with(prefix); };
    return holds(spec.prefix) || std::ranges::none_of(model_->inventory().blocks, holds);
  });
  append_once({lengths, cluster_.is_root() ? encode(block) : ""}, block.parts);
}

void Journal::add(const SnapshotRecord& snapshot) {
  append_once({encode(snapshot)}, snapshot.files);
}

void Journal::finish() {
  cluster_.together([&] { log_.value().close(); });
  log_.reset();
  cluster_.together([&] {
    if (!cluster_.is_root()) return;
    OutputFile kept(OutputFolder::staged_record(places_.output, kJournalName));
    const auto add = [&](std::string_view record) { append_text(kept, seal_record(record)); };
    add(start_);
    const std::string gap = encode(GapRecord{});
    for_each_record(journal_files(places_.output), [&](std::string_view record) {
      if (is_of_reads(record) || record == gap) add(record);
    });
    static_cast<void>(kept.commit());
  });
}

double Journal::seconds() const {
  const std::scoped_lock lock(mutex_);
  return seconds_ + ledger_->seconds();
}

}  // namespace shardpress
