#include "selftest/selftest.h"

#include <fmt/format.h>

#include <cerrno>
#include <cstdlib>

#include "base/strings.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

// What the later checks rely on comes first, so the first failure is the nearest to the cause.
Checks list_checks(bool quick) {
  Checks checks;
  for (const auto list :
       {copy_checks,    activation_checks,     statistics_checks, rounding_checks,
        packing_checks, block_checks,          gptq_checks,       matrix_checks,
        expert_checks,  solver_checks,         pruning_checks,    scan_input_checks,
        chunk_checks,   indexer_kernel_checks, stream_checks,     generation_checks,
        library_checks, attention_checks,      scan_checks,       collective_checks,
        indexer_checks, partition_checks,      job_checks}) {
    for (const Check& check : list()) {
      if (!quick || !check.name.ends_with(", large")) checks.push_back(check);
    }
  }
  // A fault in a collective ends the self-test, so those come last.
  std::ranges::stable_partition(checks, std::not_fn(&Check::collective));
  return checks;
}

// Splits an error into cause and remedy, and replaces a remedy that is to run the self-test.
Complaint split(const Error& error) {
  Complaint complaint = split_message(error.what());
  if (complaint.remedy.empty() ||
      complaint.remedy.find("shardpress selftest") != std::string::npos) {
    complaint.remedy =
        "try another node, to tell a bad card or link from a fault in shardpress; for details "
        "run with --quick under compute-sanitizer, or with NCCL_DEBUG=WARN";
  }
  return complaint;
}

std::string in_one_line(const Error& error) {
  const auto [cause, remedy] = split(error);
  return cause + "; " + remedy;
}

constexpr const char* kRemedy = "give --scratch a folder that all ranks share and can write to";

std::string create_in(const std::optional<Path>& chosen) {
  const char* temporary = std::getenv("TMPDIR");
  const Path parent = chosen.value_or(temporary != nullptr && *temporary != 0 ? temporary : "/tmp");
  std::string name = std::filesystem::absolute(parent / "shardpress-selftest-XXXXXX");
  if (::mkdtemp(name.data()) != nullptr) return name;
  throw InputError(parent, "cannot hold the self-test's files: " + describe_errno(errno), kRemedy);
}

/// A new folder that all ranks see, and that is removed with this object.
class ScratchFolder {
 public:
  /// Collective. Without a `parent`, it lies in the system's temporary folder.
  ScratchFolder(const Cluster& cluster, const std::optional<Path>& parent)
      : is_root_(cluster.is_root()) {
    const std::string own = cluster.agreed([&] { return is_root_ ? create_in(parent) : ""; });
    path_ = cluster.gather_text(own).front();
    try {
      cluster.together([&] {
        std::error_code unreadable;
        if (std::filesystem::exists(path_, unreadable)) return;
        throw InputError(path_.parent_path(), "is not the folder that rank 0 sees", kRemedy);
      });
    } catch (const AgreedError&) {
      if (is_root_) remove();
      throw;
    }
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  // A rank that leaves with an error may end the job before rank 0 gets here.
  ~ScratchFolder() {
    if (is_root_ || std::uncaught_exceptions() > 0) remove();
  }

  [[nodiscard]] const Path& path() const { return path_; }

 private:
  void remove() const noexcept {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  bool is_root_;
  Path path_;
};

class Runner {
 public:
  Runner(Worker worker, const Options& options, Log& log)
      : worker_(worker), options_(options), log_(log), folder_(worker.cluster, options.scratch) {}

  Results run_all() && {
    for (const Check& check : list_checks(options_.quick)) {
      if (check.name.starts_with(options_.only)) results_.checks.push_back(run(check));
    }
    for (const Gauge& gauge : gauges()) measure(gauge);
    return std::move(results_);
  }

 private:
  // Logs each step before it runs, so that a hang or a crash can be located.
  void announce(const Check& check) {
    const std::string step =
        check.collective ? check.name : check.name.substr(0, check.name.find('/'));
    if (step != std::exchange(step_, step)) log_.info("checking " + step);
  }

  [[noreturn]] void stop(const Check& check) const {
    auto [cause, remedy] = split(current_error());
    const std::vector<std::string> earlier = results_.failures();
    if (!earlier.empty()) cause += "; these had failed before: " + join(earlier, ", ");
    throw Fault(fmt::format("check '{}'", check.name), cause, remedy);
  }

  void attempt(const Check& check, Trial& trial) const {
    try {
      check.run(trial);
      worker_.device.mark()->wait();  // So that no fault is blamed on the next check.
    } catch (const Fault&) {
      stop(check);
    } catch (const AgreedError& error) {
      trial.fail(in_one_line(error));
    } catch (const std::exception&) {
      if (check.collective && worker_.cluster.size() > 1) stop(check);
      trial.fail(in_one_line(current_error()));
    }
  }

  Outcome run(const Check& check) {
    const Cluster& cluster = worker_.cluster;
    announce(check);
    const Stopwatch watch;
    Trial trial(worker_, options_.quick, folder_.path());
    attempt(check, trial);

    const bool failed = !trial.failure().empty();
    const std::vector<int> failed_ranks =
        cluster.concatenate(std::vector(failed ? 1 : 0, cluster.rank()));
    const std::vector<std::string> details = cluster.gather_text(
        failed ? cluster.describe_rank() + ": " + trial.failure() : trial.summary());
    if (failed_ranks.empty()) return {check.name, true, details.front(), watch.seconds()};
    std::string detail = details[failed_ranks.front()];
    if (failed_ranks.size() > 1) {
      detail += fmt::format("; {} failed too", counted(std::ssize(failed_ranks) - 1, "other rank"));
    }
    log_.warn(check.name + " failed on " + detail);
    return {check.name, false, detail, watch.seconds(), failed_ranks};
  }

  void measure(const Gauge& gauge) {
    std::optional<Reading> reading;
    const Check check{std::string("rate/") + gauge.key,
                      [&](Trial& trial) { reading = gauge.measure(trial); }, true};
    if (!check.name.starts_with(options_.only)) return;
    Rate& rate = results_.rates.emplace_back(Rate{gauge.key, gauge.label, gauge.unit});
    if (Outcome outcome = run(check); !outcome.passed) {
      results_.checks.push_back(std::move(outcome));
    } else if (reading) {
      rate.by_rank = worker_.cluster.concatenate(std::vector{reading->per_second});
      const auto slowest = std::ranges::min_element(rate.by_rank) - rate.by_rank.begin();
      rate.shape = worker_.cluster.gather_text(reading->shape)[slowest];
    }
  }

  Worker worker_;
  const Options& options_;
  Log& log_;
  ScratchFolder folder_;
  Results results_;
  std::string step_;
};

}  // namespace

std::vector<std::string> Results::failures() const {
  std::vector<std::string> names;
  for (const Outcome& check : checks) {
    if (!check.passed) names.push_back(check.name);
  }
  return names;
}

Results run(Worker worker, const Options& options, Log& log) {
  const Cluster& cluster = worker.cluster;
  cluster.require_equal(
      (options.quick ? "quick " : "full ") + options.only,
      {"the command line", "differs between the ranks", "give every rank the same command"});
  if (!cluster.all_equal(worker.device.describe())) {
    log.warn("the ranks differ in processor or BLAS, so the bytes may depend on the rank count");
  }
  return Runner(worker, options, log).run_all();
}

}  // namespace shardpress::selftest
