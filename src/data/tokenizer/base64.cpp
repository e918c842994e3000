#include "data/tokenizer/base64.h"

#include <resolv.h>

namespace shardpress {

std::optional<std::string> token_from_base64(const std::string& text) {
  // The C library would take a NUL for the end.
  if (text.find('\0') != std::string::npos) return std::nullopt;
  std::string bytes(text.size(), '\0');
  const int size =
      b64_pton(text.c_str(), reinterpret_cast<unsigned char*>(bytes.data()), bytes.size());
  if (size <= 0) return std::nullopt;
  return bytes.substr(0, size);
}

}  // namespace shardpress
