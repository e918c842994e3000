#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace shardpress {

/// The last line of the terminal, which a thread redraws for as long as the object lives.
class ProgressBar {
 public:
  /// Whether standard error leads to a terminal, or SHARDPRESS_PROGRESS asks for a bar.
  [[nodiscard]] static bool is_wanted();

  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  /// `done` is from 0 to 1. The seconds that are left count down until the next call.
  void advance(double done, std::optional<double> seconds_left);
  void set_step(std::string step);
  void set_phase(std::string phase);
  /// Prints whole lines where the bar was. It comes back below them.
  void print_above(const std::string& lines);

 private:
  using Seconds = std::chrono::duration<double>;

  void draw();
  void erase();

  std::mutex mutex_;
  std::string step_;
  std::string phase_;
  double done_ = 0;
  std::optional<std::chrono::time_point<std::chrono::steady_clock, Seconds>> end_;
  /// What the terminal shows.
  std::string drawn_;
  std::jthread drawer_;
};

}  // namespace shardpress
