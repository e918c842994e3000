#include "base/log.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <ctime>

#include "base/error.h"
#include "base/progress_bar.h"
#include "base/strings.h"

namespace shardpress {
namespace {

constexpr double kSecondsBetweenReports = 2;

std::string stamped(const std::string& line) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 16> clock{};
  std::strftime(clock.data(), clock.size(), "%T", &local);
  return fmt::format("[{}] {}\n", clock.data(), printable(line));
}

}  // namespace

void Log::info(const std::string& line) {
  if (const std::shared_ptr<ProgressBar> bar = bar_.lock()) {
    bar->print_above(stamped(line));
  } else if (speaks_) {
    std::fputs(stamped(line).c_str(), stderr);
  }
  record(line);
}

void Log::warn(const std::string& line) {
  warnings_.push_back(line);
  info("warning: " + line);
}

void Log::record(const std::string& line) {
  if (!speaks_) return;
  unwritten_ += stamped(line);
  flush();
}

void Log::record_last_words(const std::string& line) {
  const std::scoped_lock lock(path_mutex_);
  const Descriptor file(::open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  const std::string text = stamped(line);
  [[maybe_unused]] const ssize_t put = ::write(file.get(), text.data(), text.size());
}

void Log::recall_warning(const std::string& line) {
  if (std::ranges::count(warnings_, line) == 0) warnings_.push_back(line);
}

void Log::keep_in(const Path& path) {
  {
    const std::scoped_lock lock(path_mutex_);
    path_ = path;
  }
  if (!speaks_) return;
  file_ = Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (file_.get() < 0) {
    throw RunError(path, "cannot create: " + describe_errno(errno),
                   "choose an output folder that can be written");
  }
  flush();
}

std::shared_ptr<ProgressBar> Log::progress_bar() {
  std::shared_ptr<ProgressBar> bar = bar_.lock();
  if (!bar && speaks_ && ProgressBar::is_wanted()) bar_ = bar = std::make_shared<ProgressBar>();
  return bar;
}

void Log::flush() {
  if (file_.get() < 0) return;
  // A full disk must not hide the error being logged, so what does not fit waits for the next line.
  const ssize_t put = ::write(file_.get(), unwritten_.data(), unwritten_.size());
  if (put > 0) unwritten_.erase(0, put);
}

void Progress::step_begins(const std::string& what) {
  if (bar_) bar_->set_step(what);
}

void Progress::phase_begins(std::string_view phase) {
  if (bar_) bar_->set_phase(std::string(phase));
}

void Progress::step_done(const std::string& what) {
  ++done_;
  const double elapsed = watch_.seconds();
  const double left = elapsed * static_cast<double>(steps_ - done_) / static_cast<double>(done_);
  const std::string line =
      fmt::format("{}: {} elapsed, {} left", what, format_duration(elapsed), format_duration(left));
  step_begins(what);
  if (bar_) bar_->advance(static_cast<double>(done_) / static_cast<double>(steps_), left);
  const bool is_due = done_ == 1 || elapsed - last_report_ >= kSecondsBetweenReports;
  if (done_ == steps_ || (is_due && !bar_)) {
    last_report_ = elapsed;
    log_.info(line);
  } else {
    log_.record(line);
  }
}

}  // namespace shardpress
