#include "job/journal.h"

#include <fmt/core.h>

#include <charconv>

#include "checkpoint/side_files.h"
#include "job/output_folder.h"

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

// Ends with a gap if any is damaged.
void for_each_record(const std::vector<Path>& files,
                     const std::function<void(std::string_view)>& visit) {
  Index damaged = 0;
  for (const Path& file : files) damaged += read_records(file, visit);
  if (damaged > 0) visit(encode(GapRecord{}));
}

}  // namespace

Path journal_folder(const Path& output) {
  return OutputFolder::staging(output) / "shardpress-journal";
}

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
                 const StartRecord& start, History earlier)
    : cluster_(cluster),
      model_(model),
      places_(std::move(places)),
      start_(encode(start)),
      earlier_(std::move(earlier)) {
  const Path folder = journal_folder(places_.output);
  run_ = cluster
             .max({cluster.agreed([&] {
               if (!cluster.is_root()) return Index{0};
               fs::create_directory(folder);
               fs::create_directory(places_.shards);
               return last_run(places_.output) + 1;
             })})
             .front();
  cluster.together(
      [&] { log_.emplace(folder / fmt::format("{:06}-{:06}.log", run_, cluster.rank())); });
  append_once(start_);
  model.checkpoint().note_reads_in(ledger_);
}

std::vector<std::string> Journal::take_reads(const std::string& name_in_block) {
  const auto block_of = [&blocks = model_.inventory().blocks](const std::string& name) {
    return std::ranges::find_if(blocks,
                                [&](const std::string& each) { return name.starts_with(each); });
  };
  const auto own = block_of(name_in_block);
  return encode(ledger_->take([&](const std::string& tensor) {
    const auto block = block_of(tensor);
    return block == own || block == model_.inventory().blocks.end();
  }));
}

void Journal::append(const std::vector<std::string>& records) {
  const Stopwatch watch;
  const std::scoped_lock lock(mutex_);
  log_.value().append(records);
  seconds_ += watch.seconds();
}

void Journal::append_once(const std::string& record, const FileRecords& files) {
  cluster_.together([&] {
    if (!cluster_.is_root()) return;
    move_files(files, places_.desk, journal_folder(places_.output));
    append({record});
  });
}

void Journal::keep(const PlannedShard& shard, const FileRecord& file, const ZeroCounts& zeros) {
  move_file(places_.desk / shard.name, places_.shards / shard.name);
  std::vector<std::string> records = take_reads(shard.tensors.front().name);
  records.push_back(encode(ShardRecord{shard.name, file, zeros}));
  append(records);
}

void Journal::note_all_reads() {
  cluster_.together(
      [&] { append(encode(ledger_->take([](const std::string&) { return true; }))); });
}

void Journal::add(const AllocationRecord& allocation) {
  note_all_reads();
  append_once(encode(allocation));
}

void Journal::add(const BlockSpec& spec, const BlockRecord& block) {
  cluster_.together([&] { append(take_reads(spec.prefix)); });
  append_once(cluster_.is_root() ? encode(block) : "", block.parts);
}

void Journal::add(const SnapshotRecord& snapshot) { append_once(encode(snapshot), snapshot.files); }

void Journal::finish() {
  cluster_.together([&] { log_.value().close(); });
  log_.reset();
  cluster_.together([&] {
    if (!cluster_.is_root()) return;
    OutputFile kept(OutputFolder::staged_record(places_.output, kJournalName));
    const auto add = [&](std::string_view record) {
      const std::string line = seal_record(record);
      kept.append(std::as_bytes(std::span(line)));
    };
    add(start_);
    const std::string gap = encode(GapRecord{});
    for_each_record(journal_files(places_.output), [&](std::string_view record) {
      if (is_of_reads(record) || record == gap) add(record);
    });
    static_cast<void>(kept.commit());
  });
}

void Journal::note_failure() noexcept {
  try {
    if (log_) append({encode(FailureRecord{})});
  } catch (const std::exception&) {
    return;  // The run then counts as interrupted, which loses nothing.
  }
}

double Journal::seconds() const {
  const std::scoped_lock lock(mutex_);
  return seconds_ + ledger_->seconds();
}

}  // namespace shardpress
