#include "fuzz/fuzz.h"

#include <fstream>
#include <limits>

#include "base/error.h"
#include "support/temporary_folder.h"

namespace shardpress {
namespace {

std::vector<std::string> split(std::string_view text, std::string_view separator,
                               std::size_t most) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const std::size_t end = parts.size() + 1 == most ? text.npos : text.find(separator);
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(end == text.npos ? text.size() : end + separator.size());
  }
  return parts;
}

}  // namespace

std::string try_input(std::string_view input) {
  for (const auto& entry : std::filesystem::directory_iterator(input_folder())) {
    std::filesystem::remove_all(entry);
  }
  try {
    fuzz(input);
    return {};
  } catch (const InputError& error) {
    return error.what();
  }
}

void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(std::string("it does not hold that ") + property);
}

std::vector<std::string> sections_of(std::string_view input, std::size_t count) {
  std::vector<std::string> sections = split(input, "\n---\n", count);
  sections.resize(count);
  return sections;
}

std::vector<std::string> lines_of(std::string_view text) {
  return split(text, "\n", std::numeric_limits<std::size_t>::max());
}

const Path& input_folder() {
  static const TemporaryFolder folder;
  return folder.path();
}

Path put_file(const std::string& name, std::string_view content) {
  // Not `write_file`, which would wait for the disk.
  Path path = input_folder() / name;
  std::ofstream file(path, std::ios::binary);
  require(!(file << content << std::flush).fail(), "the temporary folder can be written");
  return path;
}

}  // namespace shardpress
