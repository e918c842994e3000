#include "base/progress_bar.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>

#include "base/file.h"
#include "base/strings.h"

namespace shardpress {
namespace {

constexpr int kUsualColumns = 80;
constexpr const char* kEraseRest = "\x1B[K";

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::optional<int> columns_of(int descriptor) {
  winsize size{};
  if (::ioctl(descriptor, TIOCGWINSZ, &size) != 0) return std::nullopt;
  return size.ws_col > 0 ? size.ws_col : kUsualColumns;
}

// mpirun gives a rank a pipe, and copies that to its own standard error.
std::optional<int> terminal_columns() {
  std::error_code ignored;
  if (variable("OMPI_COMM_WORLD_SIZE").empty() ||
      !std::filesystem::is_fifo("/proc/self/fd/2", ignored))
    return columns_of(STDERR_FILENO);
  const Path outer = fmt::format("/proc/{}/fd/2", ::getppid());
  if (!std::filesystem::is_character_file(outer, ignored)) return std::nullopt;
  return columns_of(Descriptor(::open(outer.c_str(), O_WRONLY | O_NOCTTY | O_CLOEXEC)).get());
}

}  // namespace

bool ProgressBar::is_wanted() {
  const std::string_view asked = variable("SHARDPRESS_PROGRESS");
  if (asked == "bar" || asked == "lines") return asked == "bar";
  return variable("TERM") != "dumb" && terminal_columns();
}

ProgressBar::ProgressBar()
    : drawer_([this](const std::stop_token& stop) {
        std::condition_variable_any never;
        std::unique_lock lock(mutex_);
        while (!never.wait_for(lock, stop, std::chrono::milliseconds(200),
                               [&] { return stop.stop_requested(); }))
          draw();
      }) {}

ProgressBar::~ProgressBar() {
  drawer_.request_stop();
  drawer_.join();
  erase();
}

void ProgressBar::advance(double done, std::optional<double> seconds_left) {
  const std::scoped_lock lock(mutex_);
  done_ = std::clamp(done, 0.0, 1.0);
  if (seconds_left) end_ = std::chrono::steady_clock::now() + Seconds(*seconds_left);
}

void ProgressBar::set_step(std::string step) {
  const std::scoped_lock lock(mutex_);
  step_ = std::move(step);
}

void ProgressBar::set_phase(std::string phase) {
  const std::scoped_lock lock(mutex_);
  phase_ = std::move(phase);
}

void ProgressBar::print_above(const std::string& lines) {
  const std::scoped_lock lock(mutex_);
  erase();
  std::fputs(lines.c_str(), stderr);
}

void ProgressBar::draw() {
  constexpr int kCells = 20;
  std::string line =
      fmt::format("[{:-<{}}] {:3.0f}%", std::string(static_cast<int>(done_ * kCells), '#'), kCells,
                  100 * done_);
  if (!step_.empty()) line += "  " + step_;
  if (!phase_.empty()) line += ", " + phase_;
  if (end_) {
    const double left = Seconds(*end_ - std::chrono::steady_clock::now()).count();
    line += fmt::format("  {} left", format_duration(std::max(left, 0.0)));
  }
  // A line that wraps could not be drawn over.
  line = line.substr(0, terminal_columns().value_or(kUsualColumns) - 1);
  if (line == drawn_) return;
  drawn_ = line;
  std::fputs(fmt::format("\r{}{}", line, kEraseRest).c_str(), stderr);
}

void ProgressBar::erase() {
  if (!std::exchange(drawn_, {}).empty())
    std::fputs(fmt::format("\r{}", kEraseRest).c_str(), stderr);
}

}  // namespace shardpress
