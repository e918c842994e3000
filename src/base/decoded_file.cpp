#include "base/decoded_file.h"

#include <fmt/core.h>
#include <iconv.h>
#include <zlib.h>

#include <algorithm>

#include "base/error.h"

namespace shardpress {
namespace {

using namespace std::string_view_literals;

constexpr Index kBlockBytes = Index{256} << 10;
constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";
constexpr const char* kSaveAsUtf8 = "save it again as UTF-8";

const char* wide_encoding_of(std::string_view start) {
  if (start.starts_with("\xFF\xFE\0\0"sv) || start.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32";
  return start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF") ? "UTF-16" : nullptr;
}

}  // namespace

class DecodedFile::Unpacker {
 public:
  Unpacker() {
    constexpr int kGzipOnly = 16;
    if (inflateInit2(&stream_, MAX_WBITS + kGzipOnly) != Z_OK) throw std::bad_alloc();
  }
  Unpacker(const Unpacker&) = delete;
  Unpacker& operator=(const Unpacker&) = delete;
  ~Unpacker() { inflateEnd(&stream_); }

  std::string unpack_block(DecodedFile& source) {
    std::string block(kBlockBytes, '\0');
    stream_.next_out = reinterpret_cast<Bytef*>(block.data());
    stream_.avail_out = block.size();
    while (stream_.avail_out > 0) {
      if (stream_.avail_in == 0) {
        packed_ = source.read_block();
        stream_.next_in = reinterpret_cast<Bytef*>(packed_.data());
        stream_.avail_in = packed_.size();
      }
      // Files that were joined by `cat` hold several streams.
      if (status_ == Z_STREAM_END && packed_.empty()) break;
      if (status_ == Z_STREAM_END) inflateReset(&stream_);
      status_ = inflate(&stream_, Z_NO_FLUSH);
      if (status_ == Z_OK || status_ == Z_STREAM_END) continue;
      throw InputError(source.file_.path(),
                       status_ == Z_BUF_ERROR ? "is a gzip file that is cut short"
                                              : "is a gzip file that is damaged",
                       "copy or download it again");
    }
    block.resize(block.size() - stream_.avail_out);
    return block;
  }

 private:
  z_stream stream_{};
  std::string packed_;
  int status_ = Z_OK;
};

class DecodedFile::Recoder {
 public:
  Recoder(const char* encoding, Path file)
      : encoding_(encoding), file_(std::move(file)), converter_(iconv_open("UTF-8", encoding)) {
    if (reinterpret_cast<std::intptr_t>(converter_) != -1) return;
    throw InputError(file_, fmt::format("is {}, which this system cannot recode", encoding),
                     kSaveAsUtf8);
  }
  Recoder(const Recoder&) = delete;
  Recoder& operator=(const Recoder&) = delete;
  ~Recoder() { iconv_close(converter_); }

  /// An empty block marks the end.
  std::string recode(const std::string& block) {
    pending_ += block;
    std::string text(2 * pending_.size(), '\0');
    char* from = pending_.data();
    char* to = text.data();
    std::size_t left = pending_.size();
    std::size_t room = text.size();
    iconv(converter_, &from, &left, &to, &room);
    text.resize(text.size() - room);
    line_ += std::ranges::count(text, '\n');
    constexpr std::size_t kLongestCharacter = 4;
    if (left >= kLongestCharacter || (left > 0 && text.empty()))
      throw InputError(file_, fmt::format("line {} is not valid {}", line_, encoding_),
                       kSaveAsUtf8);
    pending_.erase(0, pending_.size() - left);
    return text;
  }

 private:
  const char* encoding_;
  Path file_;
  iconv_t converter_;
  std::string pending_;
  Index line_ = 1;
};

DecodedFile::DecodedFile(const InputFile& file) : file_(file) {
  if (file.first_bytes().starts_with("\x1F\x8B")) unpacker_ = std::make_unique<Unpacker>();
}

DecodedFile::~DecodedFile() = default;

std::string DecodedFile::read_block() {
  std::string block(std::min(kBlockBytes, file_.size() - offset_), '\0');
  file_.read(offset_, std::as_writable_bytes(std::span(block)));
  offset_ += std::ssize(block);
  return block;
}

std::string DecodedFile::next_block() {
  std::string block = unpacker_ ? unpacker_->unpack_block(*this) : read_block();
  if (!std::exchange(has_begun_, true)) {
    if (const char* encoding = wide_encoding_of(block))
      recoder_ = std::make_unique<Recoder>(encoding, file_.path());
    if (block.starts_with(kUtf8Mark)) block.erase(0, kUtf8Mark.size());
  }
  return recoder_ ? recoder_->recode(block) : block;
}

}  // namespace shardpress
