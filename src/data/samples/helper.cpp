#include "data/samples/helper.h"

#include <fmt/format.h>

#include <cstdlib>

#include "base/error.h"

namespace shardpress {
namespace {

std::string python() {
  const char* named = std::getenv("SHARDPRESS_PYTHON");
  return named != nullptr && *named != 0 ? named : "python3";
}

}  // namespace

void DataHelper::refuse(const std::string& problem) const {
  throw InputError(
      file_, fmt::format("needs Python {}, and {}", task_, problem),
      "with Python 3.10 or later, run `python3 -m venv ~/.venvs/shardpress && . "
      "~/.venvs/shardpress/bin/activate && pip install transformers jinja2 datasets sentencepiece "
      "protobuf`");
}

void DataHelper::start() {
  if (std::error_code ignored; !std::filesystem::exists(request_.helper, ignored)) {
    throw InputError(file_, fmt::format("needs shardpress-ids {}, and that is missing", task_),
                     "install shardpress again, with that script in its folder bin");
  }
  try {
    process_ =
        std::make_unique<Coprocess>(std::vector<std::string>{python(), request_.helper, "--serve"});
  } catch (const std::system_error& error) {
    refuse(fmt::format("{} cannot be started: {}", python(), error.code().message()));
  }
}

void DataHelper::ask(const Path& file, const std::vector<std::string>& request) {
  file_ = file;
  if (!process_) start();
  for (const std::string& part : request) process_->send(part);
}

std::string DataHelper::answer() {
  std::optional<std::string> message = process_->receive();
  if (!message) refuse(fmt::format("{} ended before shardpress-ids had answered", python()));
  if (message->starts_with('!')) throw Error(ExitCode::kBadInput, message->substr(1));
  return std::move(*message);
}

void DataHelper::open_table(const Path& file) { ask(file, {"table", file}); }

std::optional<DataHelper::Row> DataHelper::next_row() {
  std::string place = answer();
  if (place.empty()) return std::nullopt;
  return Row{std::move(place), answer()};
}

std::string DataHelper::encode_chat(const Path& file, const std::string& place,
                                    std::string_view row) {
  ask(file, {"chat", request_.model, file, place, std::string(row)});
  return answer();
}

}  // namespace shardpress
