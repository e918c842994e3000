#include "resume/snapshots.h"

#include <fmt/format.h>

#include <cstdlib>
#include <limits>
#include "base/strings.h"

namespace shardpress {
namespace {

// This ratio keeps snapshots to at most 2% of a run.
constexpr double kWorkPerCost = 50;
constexpr double kGuessedBytesPerSecond = 300e6;
constexpr double kGuessedLatency = 0.03;
constexpr const char* kPrefix = "snapshot-";

// How many times as long as a snapshot the work between two must take.
double wanted_work_per_cost() {
  constexpr const char* kVariable = "SHARDPRESS_SNAPSHOTS";
  const char* given = std::getenv(kVariable);
  const std::string_view choice = given != nullptr ? given : "";
  if (choice.empty() || choice == "timed") return kWorkPerCost;
  if (choice == "every-block") return 0;
  if (choice == "on-stop") return std::numeric_limits<double>::infinity();
  throw InputError(kVariable, fmt::format("'{}' is no choice", choice),
                   "set it to timed, every-block or on-stop, or unset it");
}

}  // namespace

Snapshots::Snapshots(Worker worker, Journal& journal, NamedStores stores, Range features,
                     std::function<Index()> spare_bytes, Log& log)
    : worker_(worker),
      all_(worker.cluster.whole()),
      journal_(journal),
      stores_(std::move(stores)),
      features_(features),
      spare_bytes_(std::move(spare_bytes)),
      log_(log),
      work_per_cost_(all_.agreed(wanted_work_per_cost)),
      latest_block_(journal.earlier().snapshot ? journal.earlier().snapshot->block : 0) {
  for (const auto& [name, store] : stores_)
    bytes_ += count_tokens(store->batches()) * features.size() * Index{sizeof(float)};
  cost_ =
      kGuessedLatency + static_cast<double>(all_.max({bytes_}).front()) / kGuessedBytesPerSecond;
}

void Snapshots::restore() {
  std::vector<SnapshotFile> files;
  for (const auto& [name, features] : journal_.earlier().snapshot.value().features)
    files.push_back({journal_folder(journal_.places().output) / name, features});
  worker_.device.shed_idle_memory();
  all_.together([&] { read_snapshot(worker_.device, files, features_, stores_); });
  worker_.device.shed_idle_memory();
  since_last_ = {};
}

bool Snapshots::is_due(Index next_block, bool is_stopping) const {
  if (stores_.empty() || next_block <= latest_block_) return false;
  const bool is_late = all_.is_root() && since_last_.seconds() > work_per_cost_ * cost_;
  return is_stopping || all_.max({is_late ? 1 : 0}).front() != 0;
}

void Snapshots::save(Index next_block) {
  const Stopwatch watch;
  const std::string problem = take(next_block);
  seconds_ += watch.seconds();
  since_last_ = {};
  if (problem.empty()) {
    cost_ = watch.seconds();
    latest_block_ = next_block;
    ++count_;
    log_.record(fmt::format("saved the activations before block {}", next_block + 1));
  } else if (!std::exchange(has_warned_, true)) {
    log_.warn("could not save the activations, so a resumed run would replay more blocks: " +
              problem);
  }
}

std::string Snapshots::take(Index next_block) {
  const Index bytes = all_.sum({bytes_}).front();
  std::string lack = all_.from_root(all_.agreed([&] {
    const Index spare = all_.is_root() ? std::max<Index>(spare_bytes_(), 0) : bytes;
    return spare >= bytes ? std::string()
                          : fmt::format("they need {}, and the output's disk can spare {}",
                                        format_bytes(bytes), format_bytes(spare));
  }));
  if (!lack.empty()) return lack;

  const auto name_of = [&](Index rank) {
    return fmt::format("{}{}-{}-{}.h5", kPrefix, journal_.run(), next_block, rank);
  };
  const Path path = journal_.places().temp_folder / name_of(all_.rank());
  FileRecords own;
  std::string problem;
  worker_.device.shed_idle_memory();
  all_.together([&] {
    try {
      own[name_of(all_.rank())] = write_snapshot(worker_.device, stores_, {path, features_});
    } catch (const UnwrittenSnapshot& error) {
      problem = split_message(error.what()).cause;
    }
  });
  worker_.device.shed_idle_memory();
  for (const std::string& each : all_.gather_text(problem)) {
    if (each.empty()) continue;
    std::error_code ignored;
    for (const Path& file : {path, incomplete_path(path)}) std::filesystem::remove(file, ignored);
    return each;
  }

  SnapshotRecord record{next_block, gather_records(all_, own)};
  const std::vector<Range> features = all_.concatenate(std::vector{features_});
  for (int rank = 0; rank < all_.size(); ++rank) record.features[name_of(rank)] = features[rank];
  journal_.add(record);
  all_.together([&] {
    if (all_.is_root()) remove_all_but(record.files);
  });
  return {};
}

void Snapshots::remove_all_but(const FileRecords& files) const {
  for (const auto& entry :
       std::filesystem::directory_iterator(journal_folder(journal_.places().output))) {
    const std::string name = entry.path().filename();
    std::error_code ignored;
    if (name.starts_with(kPrefix) && !files.contains(name)) std::filesystem::remove(entry, ignored);
  }
}

}  // namespace shardpress
