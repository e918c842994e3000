#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/file.h"

namespace shardpress {

class ProgressBar;

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Time-stamped lines on standard error and, on request, in a file. Every rank logs the same lines
/// and only one rank prints them, so that each appears once.
class Log {
 public:
  explicit Log(bool speaks) : speaks_(speaks) {}

  void info(const std::string& line);
  void warn(const std::string& line);
  /// Adds a line to the log file, but not to standard error.
  void record(const std::string& line);

  /// Adds a line to the log file from any thread of any rank that is about to end the job.
  void record_last_words(const std::string& line);
  /// Counts a warning that an earlier run has given.
  void recall_warning(const std::string& line);

  /// Makes `path` the log file, for the lines so far and all later ones. Every rank calls it.
  void keep_in(const Path& path);

  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

  /// The terminal's bar, which lasts while anyone holds it. Null if this rank shows none.
  [[nodiscard]] std::shared_ptr<ProgressBar> progress_bar();

 private:
  void flush();

  bool speaks_;
  std::weak_ptr<ProgressBar> bar_;
  std::mutex path_mutex_;
  Path path_;
  Descriptor file_;
  std::string unwritten_;
  std::vector<std::string> warnings_;
};

/// Logs the steps of a task of known length, with the time left. A terminal gets a bar instead.
class Progress {
 public:
  Progress(Log& log, Index steps) : log_(log), steps_(steps), bar_(log.progress_bar()) {}

  /// Name what is under way on the bar, which otherwise names the last step that was done.
  void step_begins(const std::string& what);
  void phase_begins(std::string_view phase);
  void step_done(const std::string& what);

 private:
  Log& log_;
  Index steps_;
  std::shared_ptr<ProgressBar> bar_;
  Index done_ = 0;
  Stopwatch watch_;
  double last_report_ = 0;
};

}  // namespace shardpress
