#include "base/private_names.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace shardpress {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kNowhere = std::string_view::npos;
constexpr std::string_view kSpaces = " \t\r\n";

struct OriginKey {
  std::string_view quoted;
  /// If false, the path becomes null, and the loader takes the file from the model's folder.
  bool keeps_base_name;
};
constexpr std::array kOriginKeys{OriginKey{R"("_name_or_path")", true},
                                 OriginKey{R"("name_or_path")", true},
                                 OriginKey{R"("base_model_name_or_path")", true},
                                 OriginKey{R"("tokenizer_file")", false},
                                 OriginKey{R"("vocab_file")", false},
                                 OriginKey{R"("merges_file")", false},
                                 OriginKey{R"("special_tokens_map_file")", false},
                                 OriginKey{R"("cache_dir")", false}};

Path without_final_slash(const Path& path) {
  return path.has_filename() ? path : path.parent_path();
}

// The content of the JSON string that is the value of the key that ends at `from`.
std::optional<Range> string_value(std::string_view text, std::size_t from) {
  for (const char expected : {':', '"'}) {
    from = text.find_first_not_of(kSpaces, from);
    if (from == kNowhere || text[from] != expected) return std::nullopt;
    ++from;
  }
  for (std::size_t end = from; end < text.size(); end += text[end] == '\\' ? 2 : 1) {
    if (text[end] == '"') return Range{static_cast<Index>(from), static_cast<Index>(end)};
  }
  return std::nullopt;
}

// A hub name has at most one slash, and starts with a letter or a digit.
bool is_local_path(std::string_view value) {
  return value.find_first_of("/~.") == 0 || value.find(R"(\\)") != kNowhere ||
         std::ranges::count(value, '/') > 1;
}

// The last part of a Unix or Windows path, as JSON spells it.
std::string last_part_of(std::string_view value) {
  std::size_t begin = 0;
  std::string_view last;
  for (std::size_t i = 0; i <= value.size(); ++i) {
    const bool is_backslash = value.substr(i).starts_with(R"(\\)");
    if (i < value.size() && value[i] != '/' && !is_backslash) continue;
    if (i > begin) last = value.substr(begin, i - begin);
    i += is_backslash ? 1 : 0;
    begin = i + 1;
  }
  // What is left of an escaped slash.
  if (last.ends_with('\\')) last.remove_suffix(1);
  return std::string(last);
}

bool is_in_word(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_' || letter == '-';
}

bool starts_path(std::string_view text, std::size_t at) {
  const std::string_view rest = text.substr(at);
  return (rest.starts_with('/') || rest.starts_with("~/")) &&
         (at == 0 || std::string_view(" \n'\"`(=[").find(text[at - 1]) != kNowhere);
}

// Whether the text ends as "rank 3 on " does, so that a host name comes next.
bool follows_rank(std::string_view text) {
  constexpr std::string_view kOn = " on ";
  if (!text.ends_with(kOn)) return false;
  text.remove_suffix(kOn.size());
  return text.substr(0, text.find_last_not_of("0123456789") + 1).ends_with("rank ");
}

}  // namespace

std::string base_name(const Path& path) {
  if (path.empty()) return {};
  return without_final_slash(fs::absolute(path).lexically_normal()).filename();
}

std::string public_model_name(const std::string& model) {
  std::error_code error;
  return fs::exists(model, error) || is_local_path(model) ? base_name(model) : model;
}

std::string without_origin_paths(std::string text) {
  for (const auto& [key, keeps_base_name] : kOriginKeys) {
    for (std::size_t at = text.find(key); at != kNowhere; at = text.find(key, at + 1)) {
      const std::optional<Range> place = string_value(text, at + key.size());
      if (!place) continue;
      const std::string value = text.substr(place->begin, place->size());
      if (!is_local_path(value)) continue;
      text.replace(place->begin - 1, place->size() + 2,
                   keeps_base_name ? '"' + last_part_of(value) + '"' : "null");
    }
  }
  return text;
}

void PrivateNames::add_path(const Path& path, const std::string& stand_in) {
  if (path.empty()) return;
  std::error_code ignored;
  const Path absolute = fs::absolute(path);
  for (const Path& form :
       {path, absolute, absolute.lexically_normal(), fs::weakly_canonical(absolute, ignored)}) {
    const Path name = without_final_slash(form);
    if (name.has_parent_path() && name.has_filename()) stand_ins_.try_emplace(name, stand_in);
  }
}

void PrivateNames::add_host(const std::string& host) {
  if (host.empty() || stand_ins_.contains(host)) return;
  stand_ins_[host] = "#" + std::to_string(++hosts_);
}

std::string PrivateNames::conceal(std::string_view text) const {
  std::string result;
  for (std::size_t at = 0; at < text.size();) {
    const std::string_view rest = text.substr(at);
    const auto is_here = [&](const auto& entry) {
      const std::size_t size = entry.first.size();
      return rest.starts_with(entry.first) && (size == rest.size() || !is_in_word(rest[size]));
    };
    // Of two names that both start here, the longer sorts later.
    const auto known = at > 0 && is_in_word(text[at - 1])
                           ? stand_ins_.rend()
                           : std::find_if(stand_ins_.rbegin(), stand_ins_.rend(), is_here);
    if (known != stand_ins_.rend()) {
      result += known->second;
      at += known->first.size();
    } else if (starts_path(text, at)) {
      const std::string_view path = rest.substr(0, rest.find_first_of(" \n'\"`"));
      result += path.size() == 1 ? std::string(path) : last_part_of(path);
      at += path.size();
    } else if (follows_rank(text.substr(0, at)) && is_in_word(text[at])) {
      result += "#?";
      at = std::min(text.find_first_of(" :,;\n", at), text.size());
    } else {
      result += text[at++];
    }
  }
  return result;
}

// Names and their stand-ins take turns, and each ends in a zero byte, which no path holds.
void PrivateNames::merge_with(const Path& file) {
  const std::string earlier = fs::exists(file) ? read_file(file) : "";
  for (std::size_t name = 0; name < earlier.size();) {
    const std::size_t stand_in = earlier.find('\0', name) + 1;
    const std::size_t next = stand_in == 0 ? 0 : earlier.find('\0', stand_in) + 1;
    if (next == 0) break;
    if (earlier[name] != '\0') stand_ins_.try_emplace(&earlier[name], &earlier[stand_in]);
    name = next;
  }
  std::string all;
  for (const auto& [name, stand_in] : stand_ins_) (((all += name) += '\0') += stand_in) += '\0';
  write_file(file, all);
}

}  // namespace shardpress
